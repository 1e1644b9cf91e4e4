// Masked distances between clips, as Measures (see clip_sums.h). S is the type that is stored.
#pragma once

#include "kernels/drivers/flow/thread_group.h"
#include "kernels/math/flow/steps.h"

namespace lf::inline LF_TARGET {

// What the sums of the accessor's clips are divided by; NaN for a length out of range.
template <class At>
LF_DEVICE_FN auto points_at(const At& at, const Clips& clips, int64_t point_size) {
  const int64_t whole_points = clips.frame_size / max(point_size, 1);
  const auto frame_points = static_cast<double>(whole_points);
  using N = decltype(at.load(&frame_points));
  if (!clips.lengths)
    return N(point_size > 0 ? frame_points * static_cast<double>(clips.frames) : 1);
  const N frames = at.map_index([&](int64_t clip) { return valid_frames(clips, clip); });
  return where(frames <= N(0), N(NAN), point_size > 0 ? frames * frame_points : N(1));
}

// A piece is a run of steps, which share the loads of their states; the last piece is the chord.
// The sums are in double: where the speed changes, float would invent turns of 3e-4 rad.
template <class T, class S, int Run>
struct MeasureSteps {
  static constexpr int kTerms = 3 * Run;
  static constexpr int kWidth = 1;
  PathSteps path;
  T* out;

  LF_FN int64_t pieces() const { return ceil_div(path.count - 1, Run) + 1; }

  // Step k of a piece leads from its state k + 1 to its state k + 2.
  LF_FN const S* state(int64_t clip, int64_t piece, int k) const {
    if constexpr (Run == 1) {
      return sample_at<S>(k == 0 ? path.before : k == 1 ? path.from : path.to, clip);
    } else {
      const int64_t last = path.count - 1;
      const int64_t index = piece == pieces() - 1 ? (k < 2 ? 0 : last) : piece * Run + k - 1;
      return sample_at<S>(path.states, clip, min(max(index, 0), last));
    }
  }

  LF_DEVICE_FN auto terms(int64_t clip, int64_t piece) const {
    Terms<const S*, Run + 2> window;
    LF_UNROLL
    for (int k = 0; k < Run + 2; ++k) window.term[k] = state(clip, piece, k);
    return [window](const auto& at) {
      using N = decltype(at.load(window[0]));
      Terms<N, kTerms> terms;
      N from = at.load(window[1]);
      N a = from - at.load(window[0]);
      LF_UNROLL
      for (int k = 0; k < Run; ++k) {
        at.prefetch(window[k + 2]);
        const N to = at.load(window[k + 2]);
        const N b = to - from;
        const N d = b - a;
        terms.term[k] = b * b;
        terms.term[Run + k] = d * d;
        terms.term[2 * Run + k] = b * d;
        from = to;
        a = b;
      }
      return terms;
    };
  }

  template <class At, class N>
  LF_DEVICE_FN void write(const At& at, int64_t piece, const Terms<N, kTerms>& sums) const {
    const bool chord = piece == pieces() - 1;
    const int64_t first = chord ? path.count - 1 : piece * Run;
    const int64_t steps = chord ? 1 : path.count - 1 - first;
    const N points = points_at(at, path.clips, path.point_size);
    LF_UNROLL
    for (int k = 0; k < Run; ++k) {
      const auto store = [&](StepMeasure which, const N& value) {
        at.store(value, out + (which * path.count + first + k) * path.clips.batch);
      };
      if (k >= steps) continue;
      store(kLength, sqrt(sums[k] / points));
      store(kTurn, turn_angle(sums[k], sums[Run + k], sums[2 * Run + k]) + 0 * points);
      store(kAcceleration, sqrt(sums[Run + k] / points));
    }
  }
};

// A sum of squares runs over elements, and a mean of distances over points.
template <class T, class S, bool Mean>
struct MeasureDistance {
  static constexpr int kTerms = 1;
  static constexpr int kWidth = Mean ? 3 : 1;
  ClipDistance problem;
  T* out;

  struct Gaps {
    const S* a;
    const S* b;

    template <class At>
    LF_DEVICE_FN auto at_elements(const At& at) const {
      at.prefetch(a);
      at.prefetch(b);
      return at.load(a) - at.load(b);
    }
    template <class At>
    LF_DEVICE_FN auto at_points(const At& at) const {
      return Terms<decltype(at.load(a)), 3>{
          {at_elements(at.part(0)), at_elements(at.part(1)), at_elements(at.part(2))}};
    }
    template <class At, class N>
    static LF_DEVICE_FN N length(const At& at, const Terms<N, 3>& gap) {
      return sqrt(at.join({{gap[0] * gap[0], gap[1] * gap[1], gap[2] * gap[2]}}));
    }
    template <class At>
    LF_DEVICE_FN auto operator()(const At& at) const {
      using N = decltype(at.load(a));
      if constexpr (Mean) {
        return Terms<N, 1>{{length(at, at_points(at))}};
      } else {
        const N gap = at_elements(at);
        return Terms<N, 1>{{gap * gap}};
      }
    }
  };

  static LF_FN int64_t pieces() { return 1; }
  LF_FN Gaps terms(int64_t clip, int64_t /*piece*/) const {
    return {sample_at<S>(problem.a, clip), sample_at<S>(problem.b, clip)};
  }

  template <class At, class N>
  LF_DEVICE_FN N value(const At& at, const Terms<N, 1>& sums) const {
    const N mean = sums[0] / points_at(at, problem.clips, problem.point_size);
    return Mean ? mean : sqrt(mean);
  }
  template <class At, class N>
  LF_DEVICE_FN void write(const At& at, int64_t /*piece*/, const Terms<N, 1>& sums) const {
    at.store(value(at, sums), out);
  }
};

// The mean's gradient takes no sum, so a clip may be cut into pieces.
template <class T, class S, bool Mean>
struct DistanceBackward {
  MeasureDistance<T, S, Mean> measure;
  const T* grad_output;
  S* grad_a;
  S* grad_b;
  int64_t piece_size;  // in elements

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t clip, int64_t piece) const {
    using N = typename Group::template Number<double>;
    const Clips& clips = measure.problem.clips;
    const int64_t clip_size = clips.frames * clips.frame_size;
    const int64_t first = piece * piece_size;
    const int64_t size = min(piece_size, clip_size - first);
    const int64_t valid = max(0, min(size, valid_size(clips, clip) - first));
    auto gaps = measure.terms(clip, 0);
    gaps.a += first;
    gaps.b += first;
    const auto store = [&](const auto& at, const N& value, int64_t skipped = 0) {
      if (grad_a) at.store(value, grad_a + clip * clip_size + first + skipped);
      if (grad_b) at.store(-value, grad_b + clip * clip_size + first + skipped);
    };

    const Element<double> own{clip};
    const double points = points_at(own, clips, measure.problem.point_size);
    const auto weight = [share = grad_output[clip] / points]<class M>(const M& norm) {
      return where(norm <= M(0), M(0), M(share) / norm);
    };
    if constexpr (Mean) {
      group.template each<double>(valid / 3, [&](const auto& at) {
        const Terms<N, 3> gap = gaps.at_points(at);
        const Terms<N, 3> weights = at.spread(weight(gaps.length(at, gap)));
        LF_UNROLL
        for (int k = 0; k < 3; ++k) store(at.part(k), weights[k] * gap[k]);
      });
    } else {
      const N factor(weight(measure.value(own, group.template sum<1>(valid, gaps))));
      group.template each<double>(
          valid, [&](const auto& at) { store(at, factor * gaps.at_elements(at)); });
    }
    group.template each<double>(size - valid,
                                [&](const auto& at) { store(at, N(0 * points), valid); });
  }
};

}  // namespace lf::inline LF_TARGET

// Guidance, the rescale and the Euler update, and their gradients. Z, V and R are the types in
// which the state, the velocities and the result are stored.
#pragma once

#include "kernels/drivers/flow/thread_group.h"
#include "kernels/math/flow/steps.h"
#include "kernels/math/scalar/dual.h"

namespace lf::inline LF_TARGET {

struct Moments {
  double mean = 0;
  double spread = 0;

  // From the sums of x − shift and of its square.
  static LF_FN Moments of(double shift, double sum, double squares, int64_t count) {
    const double offset = sum / static_cast<double>(count);
    return {shift + offset, squares - offset * sum};
  }
};

// A piece of one sample. A functor that needs sums over the sample takes it whole.
template <class T, class V>
struct GuidedPiece {
  int64_t offset;  // in the sample
  int64_t first;   // in a contiguous result
  int64_t count;
  const V* cond;
  const V* uncond;
  T guidance;
  Moments cond_moments;
  Moments guided_moments;

  LF_FN GuidedPiece(const GuidedStep<T>& step, int64_t piece_size, int64_t sample, int64_t piece)
      : offset(piece * piece_size),
        first(sample * step.size + offset),
        count(min(piece_size, step.size - offset)),
        cond(sample_at<V>(step.cond, sample) + offset),
        uncond(sample_at<V>(step.uncond, sample) + offset),
        guidance(value_at(step.guidance, 0, sample)) {}

  template <class At>
  LF_DEVICE_FN auto velocity(const At& at) const {
    using N = decltype(at.load(cond));
    at.prefetch(cond);
    at.prefetch(uncond);
    return guided(at.load(cond), at.load(uncond), N(guidance));
  }

  // Shifting by the first element keeps one pass accurate, and a constant's spread exactly 0.
  template <class Group>
  LF_DEVICE_FN void measure(const Group& group) {
    using N = typename Group::template Number<double>;
    const double cond_shift = group.first(cond);
    const double uncond_shift = group.first(uncond);
    const auto sums = group.template sum<4>(count, [&](const auto& at) {
      at.prefetch(cond);
      at.prefetch(uncond);
      const N c = at.load(cond) - cond_shift;
      const N v = guided<N>(c, at.load(uncond) - uncond_shift, N(guidance));
      return Terms<N, 4>{{c, c * c, v, v * v}};
    });
    cond_moments = Moments::of(cond_shift, sums[0], sums[1], count);
    guided_moments =
        Moments::of(guided<double>(cond_shift, uncond_shift, guidance), sums[2], sums[3], count);
  }
};

// Without `Measures` a functor needs few registers, so a GPU runs more of them at once.
template <class T, class Z, class V, class R, bool Measures>
struct GuidedForward {
  GuidedStep<T> step;
  R* out;
  int64_t piece_size = 0;

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t sample, int64_t index) const {
    GuidedPiece<T, V> piece(step, piece_size, sample, index);
    T factor = value_at(step.dt, 0, sample);
    if constexpr (Measures) {
      piece.measure(group);
      factor = static_cast<T>(step_factor<double>(
          factor, value_at(step.rescale), piece.cond_moments.spread, piece.guided_moments.spread));
    }
    const Z* z = sample_at<Z>(step.z, sample) + piece.offset;
    R* next = out + piece.first;
    group.template each<T>(piece.count, [&](const auto& at) {
      at.prefetch(z);
      at.store(at.load(z) + factor * piece.velocity(at), next);
    });
  }
};

template <class T, class Z, class V, class R, bool Measures>
struct GuidedBackward {
  GuidedStep<T> step;
  GuidedGradients<T> grads;
  int64_t piece_size = 0;

  enum Variable { kDt, kRescale, kCondSpread, kGuidedSpread, kVariables };
  using Factor = Dual<double, kVariables>;

  static LF_FN Factor variable(Variable which, double value) {
    return Factor::make(value, [which](int k) { return k == which ? 1.0 : 0.0; });
  }

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t sample, int64_t index) const {
    using N = typename Group::template Number<double>;
    GuidedPiece<T, V> piece(step, piece_size, sample, index);
    const R* grad_output = sample_at<R>(grads.grad_output, sample) + piece.offset;
    Factor factor = variable(kDt, value_at(step.dt, 0, sample));
    if constexpr (Measures) {
      piece.measure(group);
      factor = step_factor(factor, variable(kRescale, value_at(step.rescale)),
                           variable(kCondSpread, piece.cond_moments.spread),
                           variable(kGuidedSpread, piece.guided_moments.spread));
    }

    double grad_factor = 0;
    if (Measures || grads.dt) {
      grad_factor = group.template sum<1>(piece.count, [&](const auto& at) {
        return Terms<N, 1>{{at.load(grad_output) * piece.velocity(at)}};
      })[0];
    }
    const auto direct = static_cast<T>(factor.value);
    const auto cond_slope = static_cast<T>(2 * grad_factor * factor.partial[kCondSpread]);
    const auto guided_slope = static_cast<T>(2 * grad_factor * factor.partial[kGuidedSpread]);
    const auto cond_mean = static_cast<T>(piece.cond_moments.mean);
    const auto guided_mean = static_cast<T>(piece.guided_moments.mean);
    const auto grad_velocity = [&](const auto& at) {
      const auto plain = direct * at.load(grad_output);
      return Measures ? plain + guided_slope * (piece.velocity(at) - guided_mean) : plain;
    };

    group.template each<T>(piece.count, [&](const auto& at) {
      at.prefetch(grad_output);
      const auto given = at.load(grad_output);
      const auto grad_guided = grad_velocity(at);
      auto grad_cond = piece.guidance * grad_guided;
      if (Measures) grad_cond = grad_cond + cond_slope * (at.load(piece.cond) - cond_mean);
      if (grads.z) at.store(given, static_cast<Z*>(grads.z) + piece.first);
      if (grads.cond) at.store(grad_cond, static_cast<V*>(grads.cond) + piece.first);
      if (grads.uncond)
        at.store((1 - piece.guidance) * grad_guided, static_cast<V*>(grads.uncond) + piece.first);
    });
    if (grads.guidance) {
      const double grad_guidance = group.template sum<1>(piece.count, [&](const auto& at) {
        return Terms<N, 1>{{grad_velocity(at) * (at.load(piece.cond) - at.load(piece.uncond))}};
      })[0];
      if (group.leads()) grads.guidance[sample] = static_cast<T>(grad_guidance);
    }
    if (!group.leads()) return;
    if (grads.dt) grads.dt[sample] = static_cast<T>(grad_factor * factor.partial[kDt]);
    if (grads.rescale)
      grads.rescale[sample] = static_cast<T>(grad_factor * factor.partial[kRescale]);
  }
};

}  // namespace lf::inline LF_TARGET

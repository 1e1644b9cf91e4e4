// Sums over each clip's elements, in double. A Measure has
//   kTerms, pieces()          each piece of a clip takes kTerms sums
//   kWidth                    the elements that one index of an accessor covers
//   terms(clip, piece)        maps an accessor on the clip to its Terms; zeros give zeros
//   write(at, piece, totals)  the results, where `at` is an accessor on clips
// so an engine is free to finish many short clips at once, and to share out a long one.
#pragma once

#include "kernels/drivers/flow/thread_group.h"

namespace lf::inline LF_TARGET {

struct ClipRange {
  int64_t first;
  int64_t count;
};

// A long clip is cut into chunks. Run as a functor, this adds up their sums and writes the results.
template <class Measure>
struct ClipSums {
  static constexpr int kTerms = Measure::kTerms;
  Measure measure;
  Clips clips;
  int64_t chunk_size;
  int64_t chunks;
  double* partial = nullptr;  // (pieces, chunks, kTerms, batch), if there are several chunks

  LF_FN ClipRange span(int64_t clip, int64_t chunk) const {
    const int64_t first = chunk * chunk_size;
    return {first, max(0, min(chunk_size, valid_size(clips, clip) / Measure::kWidth - first))};
  }

  template <class At, class N>
  LF_DEVICE_FN void write(const At& at, int64_t piece, int64_t chunk,
                          const Terms<N, kTerms>& totals) const {
    if (chunks == 1) return measure.write(at, piece, totals);
    LF_UNROLL
    for (int k = 0; k < kTerms; ++k) at.store(totals[k], plane(piece, chunk, k));
  }

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t piece, int64_t /*inner*/) const {
    group.template each<double>(clips.batch, [&](const auto& at) {
      Terms<typename Group::template Number<double>, kTerms> totals{};
      LF_KEEP_LOOP
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        LF_UNROLL
        for (int k = 0; k < kTerms; ++k)
          totals.term[k] = totals[k] + at.load(plane(piece, chunk, k));
      }
      measure.write(at, piece, totals);
    });
  }

  LF_FN double* plane(int64_t piece, int64_t chunk, int k) const {
    return partial + ((piece * chunks + chunk) * kTerms + k) * clips.batch;
  }
};

}  // namespace lf::inline LF_TARGET

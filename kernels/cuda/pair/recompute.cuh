// From a thread's product to its gap or angle on the GPU, recomputed where it has cancelled.
#pragma once

#include "kernels/cuda/common/halves.cuh"
#include "kernels/cuda/pair/operands.cuh"
#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

// Up to this width a thread recomputes its own entry; beyond it the warp shares the work.
inline constexpr int kSoloRecomputeDim = 16;

// An entry's gap, with the interface of AngleTerms.
template <class T>
struct GapTerms {
  T radial;
  T gap;

  GapTerms() = default;
  __device__ GapTerms(const Polar<T>& x, const Polar<T>& y, T angular)
      : radial(PairTerms<T>(x, y).radial), gap(radial + angular) {}
  __device__ bool cancelled(T scale, T threshold) const { return gap < threshold * scale; }
  __device__ bool flipped() const { return false; }
  __device__ void recompute(T angular) { gap = radial + angular; }
};

// The angular term of each lane's entry that is `needed`, from its chord. The whole warp calls
// this, with entries of one row. A lane loads `Items` components before it waits for any.
template <class T, int Items = 32 / sizeof(T)>
__device__ __forceinline__ T exact_angular(const PairOperands<T>& operands, int64_t batch,
                                           int64_t row, int64_t column, bool needed,
                                           bool flipped = false) {
  const Side<T>& x = operands.x.side;
  const Side<T>& y = operands.y.side;
  const int64_t x_id = batch * x.count + row;
  const int64_t y_id = batch * y.count + column;
  needed = needed && (flipped || !same_row(x.polar(x_id), y.polar(y_id)));
  const unsigned lanes = __ballot_sync(kAllLanes, needed);
  if (lanes == 0) return 0;

  const Chord<T> chord(x.norm[x_id], needed ? y.norm[y_id] : 1, positive_value(operands.curv),
                       flipped);
  const T* const x_row = row_at(x.source, batch, row);
  T squares = 0;
  if (operands.dim <= kSoloRecomputeDim) {
    LF_KEEP_LOOP
    for (int at = 0; needed && at < operands.dim; ++at) {
      const T element = chord.element(x_row[at], row_at(y.source, batch, column)[at]);
      squares = fma(element, element, squares);
    }
    return chord.angular(squares);
  }
  for_each_bit(lanes, [&](int owner) {
    const T* const y_row = row_at(y.source, batch, from_lane(column, owner));
    const T high = from_lane(chord.high, owner);
    const T low = from_lane(chord.low, owner);
    T sum = 0;
    LF_KEEP_LOOP
    for (int first = lane_index(); first < operands.dim; first += Items * kWarp) {
      T xs[Items];
      T ys[Items];
      LF_UNROLL
      for (int k = 0; k < Items; ++k) {
        const bool inside = first + k * kWarp < operands.dim;
        xs[k] = inside ? x_row[first + k * kWarp] : T(0);
        ys[k] = inside ? y_row[first + k * kWarp] : T(0);
      }
      LF_UNROLL
      for (int k = 0; k < Items; ++k) {
        const T element = chord_element(high, low, xs[k], ys[k]);
        sum = fma(element, element, sum);
      }
    }
    sum = sum_across(sum);
    if (owner == lane_index()) squares = sum;
  });
  return chord.angular(squares);
}

}  // namespace lf::inline LF_TARGET

// The slow path of the pair engine on the GPU: an entry's angular term, from its chord.
#pragma once

#include "kernels/cuda/pair/operands.cuh"

namespace lf::inline LF_TARGET {

// Up to this width a thread recomputes its own entry; beyond it the warp shares the work.
inline constexpr int kSoloRecomputeDim = 16;

// For each lane's entry that is `needed`. The whole warp calls this.
template <class T>
__device__ __forceinline__ T exact_angular(const PairOperands<T>& operands, int64_t batch,
                                           int64_t row, int64_t column, bool needed, bool flipped) {
  const Side<T>& x = operands.x.side;
  const Side<T>& y = operands.y.side;
  const int64_t x_id = batch * x.count + row;
  const int64_t y_id = batch * y.count + column;
  needed = needed && (flipped || !same_row(x.polar(x_id), y.polar(y_id)));
  const unsigned lanes = __ballot_sync(kAllLanes, needed);
  if (lanes == 0) return 0;

  const Chord<T> chord(needed ? x.norm[x_id] : 1, needed ? y.norm[y_id] : 1,
                       positive_value(operands.curv), flipped);
  const int64_t x_offset = row * x.source.inner_stride;
  const int64_t y_offset = column * y.source.inner_stride;
  const T* const x_rows = row_at(x.source, batch, 0);
  const T* const y_rows = row_at(y.source, batch, 0);
  T squares = 0;
  if (operands.dim <= kSoloRecomputeDim) {
    LF_KEEP_LOOP
    for (int at = 0; needed && at < operands.dim; ++at) {
      const T element = chord.element(x_rows[x_offset + at], y_rows[y_offset + at]);
      squares = fma(element, element, squares);
    }
    return chord.angular(squares);
  }
  for_each_bit(lanes, [&](int owner) {
    const T* const x_row = x_rows + from_lane(x_offset, owner);
    const T* const y_row = y_rows + from_lane(y_offset, owner);
    const T high = from_lane(chord.high, owner);
    const T low = from_lane(chord.low, owner);
    T sum = 0;
    LF_UNROLL_BY(8)
    for (int at = lane_index(); at < operands.dim; at += kWarp) {
      const T element = chord_element(high, low, x_row[at], y_row[at]);
      sum = fma(element, element, sum);
    }
    sum = sum_across(sum);
    if (owner == lane_index()) squares = sum;
  });
  return chord.angular(squares);
}

}  // namespace lf::inline LF_TARGET

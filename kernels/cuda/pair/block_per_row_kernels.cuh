// The kernels of BlockPerRowEngine: a block owns a whole row of the N×M matrix, or a whole column.
#pragma once

#include "kernels/cuda/pair/recompute.cuh"
#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

inline constexpr int kPerRowThreads = 512;

template <class T>
struct GapMatrix {
  PairOperands<T> operands;
  T threshold;
  T* gaps;            // (batch, n, m)
  bool has_products;  // `gaps` holds them at first

  __device__ int64_t columns() const { return operands.y.side.count; }
  __device__ Curvature<T> curvature() const { return Curvature<T>(positive_value(operands.curv)); }

  // Writes this block's row of gaps, with the `forced` column recomputed, and waits for the block.
  __device__ __forceinline__ T* find_gaps(int64_t forced) const {
    const int64_t row_id = blockIdx.x;
    const int64_t batch = row_id / operands.x.side.count;
    T* const own = gaps + row_id * columns();
    // A warp recomputes its entries in turn, so without products each gets an equal share.
    const int place = has_products
                          ? thread_index()
                          : lane_index() * (kPerRowThreads / kWarp) + thread_index() / kWarp;
    const int64_t row = row_id - batch * operands.x.side.count;
    const Polar<T> x = operands.x.side.polar(row_id);
    for (int64_t first = 0; first < columns(); first += kPerRowThreads) {
      const int64_t column = first + place;
      const bool valid = column < columns();
      const Polar<T> y = operands.y.side.polar(batch * columns() + (valid ? column : 0));
      const T scale = PairTerms<T>(x, y).scale;
      GapTerms<T> terms(x, y, scale - (has_products && valid ? own[column] : T(0)));
      const bool recomputed =
          valid && (!has_products || column == forced || terms.cancelled(scale, threshold));
      const T angular = exact_angular<T, 64 / sizeof(T)>(operands, batch, row, column, recomputed);
      if (recomputed) terms.recompute(angular);
      if (valid) own[column] = terms.gap;
    }
    __syncthreads();
    return own;
  }
};

template <class T, class Finalize>
__global__ void __launch_bounds__(kPerRowThreads, 1)
    fold_softmax(GapMatrix<T> matrix, SoftminEpilogue<T> epilogue, Finalize finalize) {
  const int64_t row_id = blockIdx.x;
  const int64_t target = target_of(epilogue.options, row_id, row_id % matrix.operands.x.side.count);
  const T* gaps = matrix.find_gaps(target);
  if (thread_index() >= kWarp) return;

  const Curvature<T> curv = matrix.curvature();
  const T sharpness = curv.inverse_root / positive_value(epilogue.options.temperature);
  const auto expm1_dist_at = [&](int64_t j) {
    return j == target ? T(kSkipped) : curv.expm1_dist(gaps[j]);
  };
  Softmin<T> state{T(kSkipped), 0, 0, 0};
  for (int64_t j = lane_index(); j < matrix.columns(); j += kWarp) {
    state.nearest = minimum(state.nearest, expm1_dist_at(j));
  }
  state.nearest = min_across(state.nearest);
  const T base = log1p(state.nearest);
  for (int64_t j = lane_index(); j < matrix.columns(); j += kWarp) {
    const T expm1_dist = expm1_dist_at(j);
    state.add(expm1_dist, excess_over(state.nearest, expm1_dist), base, sharpness);
  }
  state = sum_across(state);
  if (lane_index() != 0) return;
  epilogue.rows.set(row_id, state);
  if (target >= 0 && target < matrix.columns())
    epilogue.target_expm1_dist[row_id] = curv.expm1_dist(gaps[target]);
  finalize(Element<T>{row_id});
}

struct RowGradSums {
  double radial;
  double log_curv;

  friend __device__ RowGradSums operator+(const RowGradSums& a, const RowGradSums& b) {
    return {a.radial + b.radial, a.log_curv + b.log_curv};
  }
};

// The first `x_blocks` blocks take the rows of x, and the rest those of y. Every entry's gradient
// comes from its chord, so nothing cancels. `grad_curv_sums` gets one sum for each row of x.
template <class T, class Weights>
__global__ void __launch_bounds__(kPerRowThreads, 1)
    backward_row(GapMatrix<T> matrix, Weights weights, PairGradients<T> grads, int64_t x_blocks,
                 double* grad_curv_sums) {
  __shared__ T entry_grads[kMaxPerRowSide];
  __shared__ T highs[kMaxPerRowSide];
  __shared__ T lows[kMaxPerRowSide];
  __shared__ double radial;
  const bool is_x = blockIdx.x < x_blocks;
  const Side<T> own = is_x ? matrix.operands.x.side : matrix.operands.y.side;
  const Side<T> other = is_x ? matrix.operands.y.side : matrix.operands.x.side;
  const int64_t row_id = blockIdx.x - (is_x ? 0 : x_blocks);
  const int64_t batch = row_id / own.count;
  const int64_t index = row_id - batch * own.count;
  const int partners = static_cast<int>(other.count);
  const Curvature<T> curv = matrix.curvature();

  // The slope is odd and the rest even, so a column sums them with the sides swapped.
  RowGradSums sums{0, 0};
  for (int k = thread_index(); k < partners; k += kPerRowThreads) {
    const int64_t row = is_x ? index : k;
    const int64_t column = is_x ? k : index;
    const T gap =
        matrix.gaps[(batch * matrix.operands.x.side.count + row) * matrix.columns() + column];
    const T sinh_length = curv.sinh_length(gap);
    const Element<T> accessor{column};
    const T weight =
        weights.row(batch, row, curv)
            .weight(accessor, weights.column(batch, accessor), curv.expm1_dist(gap, sinh_length));
    const EntryGrad<T> entry =
        distance_grad<true>(curv, own.polar(row_id), other.polar(batch * partners + k), gap,
                            sinh_length, curv.distance(gap, sinh_length), weight);
    sums = sums + RowGradSums{entry.radial_x, entry.log_curv};
    const Chord<T> chord(other.norm[batch * partners + k], own.norm[row_id], curv.value);
    entry_grads[k] = entry.angular;
    highs[k] = chord.high;
    lows[k] = chord.low;
  }
  sums = sum_block<kPerRowThreads>(sums);
  if (thread_index() == 0) {
    radial = sums.radial;
    if (is_x && grad_curv_sums) grad_curv_sums[row_id] = sums.log_curv;
  }
  __syncthreads();

  T* out = is_x ? grads.x : grads.y;
  if (!out) return;
  const int64_t dim = matrix.operands.dim;
  const int time_column = !grads.space_only;
  out += row_id * (dim + time_column) + time_column;
  if (time_column > 0 && thread_index() == 0) out[-1] = 0;
  const RowGradient gradient(own.norm[row_id], curv.value, 0, radial);
  for (int64_t at = thread_index(); at < dim; at += kPerRowThreads) {
    const T element = row_at(own.source, batch, index)[at];
    const T* across = row_at(other.source, batch, 0) + at;
    T sum = 0;
    for (int k = 0; k < partners; ++k, across += other.source.inner_stride) {
      const T chord = chord_element(highs[k], lows[k], *across, element);
      const T grad = entry_grads[k];
      // A row whose entries have no gradient may hold NaN.
      sum = grad == 0 ? sum : fma(grad, chord, sum);
    }
    out[at] = gradient.element<T>(element, 0, sum);
  }
}

}  // namespace lf::inline LF_TARGET

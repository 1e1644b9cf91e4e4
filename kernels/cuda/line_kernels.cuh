// The line engine's kernels: a block owns a whole row of the N×M matrix, or a whole column.
#pragma once

#include "kernels/cuda/pair_entries.cuh"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

inline constexpr int kLineThreads = 512;

template <class T>
struct Lines {
  PairOperands<T> operands;
  T threshold;
  T* gaps;            // (batch, n, m)
  bool has_products;  // `gaps` holds them at first

  __device__ int64_t columns() const { return operands.y.side.count; }
  __device__ Curvature<T> curvature() const { return Curvature<T>(positive_value(operands.curv)); }

  // Writes this block's row of gaps, with the `forced` column redone, and waits for the block.
  __device__ __forceinline__ T* find_gaps(int64_t forced) const {
    const int64_t line = blockIdx.x;
    const int64_t batch = line / operands.x.side.count;
    T* const own = gaps + line * columns();
    // A warp redoes its entries one after another, so without products each gets an equal share.
    const int place = has_products ? thread_index()
                                   : lane_index() * (kLineThreads / kWarp) + thread_index() / kWarp;
    const int64_t row = line - batch * operands.x.side.count;
    const Polar<T> x = operands.x.side.polar(line);
    for (int64_t first = 0; first < columns(); first += kLineThreads) {
      const int64_t column = first + place;
      const bool valid = column < columns();
      const Polar<T> y = operands.y.side.polar(batch * columns() + (valid ? column : 0));
      const T scale = PairTerms<T>(x, y).scale;
      GapTerms<T> terms(x, y, scale - (has_products && valid ? own[column] : T(0)));
      const bool redone =
          valid && (!has_products || column == forced || terms.cancelled(scale, threshold));
      const T angular = exact_angular<T, 64 / sizeof(T)>(operands, batch, row, column, redone);
      if (redone) terms.redo(angular);
      if (valid) own[column] = terms.gap;
    }
    __syncthreads();
    return own;
  }
};

template <class T, class Close>
__global__ void __launch_bounds__(kLineThreads, 1)
    fold_line(Lines<T> lines, SoftminJob<T> job, Close close) {
  const int64_t line = blockIdx.x;
  const int64_t target = target_of(job.contrast, line, line % lines.operands.x.side.count);
  const T* gaps = lines.find_gaps(target);
  if (thread_index() >= kWarp) return;

  const Curvature<T> curv = lines.curvature();
  const T sharpness = curv.inverse_root / positive_value(job.contrast.temperature);
  const auto growth_at = [&](int64_t j) {
    return j == target ? T(kSkipped) : curv.growth(gaps[j]);
  };
  Softmin<T> state{T(kSkipped), 0, 0, 0};
  for (int64_t j = lane_index(); j < lines.columns(); j += kWarp) {
    state.nearest = smaller(state.nearest, growth_at(j));
  }
  state.nearest = least_across(state.nearest);
  const T base = log1p(state.nearest);
  for (int64_t j = lane_index(); j < lines.columns(); j += kWarp) {
    const T growth = growth_at(j);
    state.add(growth, excess_over(state.nearest, growth), base, sharpness);
  }
  state = sum_across(state);
  if (lane_index() != 0) return;
  job.rows.set(line, state);
  if (target >= 0 && target < lines.columns()) job.target_growth[line] = curv.growth(gaps[target]);
  close(Element<T>{line});
}

struct LinePull {
  double radial;
  double bend;

  friend __device__ LinePull operator+(const LinePull& a, const LinePull& b) {
    return {a.radial + b.radial, a.bend + b.bend};
  }
};

// The first `x_blocks` blocks take the rows of x, and the rest those of y. Every entry pulls along
// its chord, so nothing cancels. `bends` gets one sum for each row of x.
template <class T, class Weights>
__global__ void __launch_bounds__(kLineThreads, 1)
    pull_line(Lines<T> lines, Weights weights, PairGradients<T> grads, int64_t x_blocks,
              double* bends) {
  __shared__ T pulls[kMaxLineSide];
  __shared__ T highs[kMaxLineSide];
  __shared__ T lows[kMaxLineSide];
  __shared__ double radial;
  const bool is_x = blockIdx.x < x_blocks;
  const Side<T> own = is_x ? lines.operands.x.side : lines.operands.y.side;
  const Side<T> other = is_x ? lines.operands.y.side : lines.operands.x.side;
  const int64_t line = blockIdx.x - (is_x ? 0 : x_blocks);
  const int64_t batch = line / own.count;
  const int64_t index = line - batch * own.count;
  const int partners = static_cast<int>(other.count);
  const Curvature<T> curv = lines.curvature();

  // The slope is odd and the rest even, so a column sums them with the sides swapped.
  LinePull sums{0, 0};
  for (int k = thread_index(); k < partners; k += kLineThreads) {
    const int64_t row = is_x ? index : k;
    const int64_t column = is_x ? k : index;
    const T gap =
        lines.gaps[(batch * lines.operands.x.side.count + row) * lines.columns() + column];
    const T sinh_length = curv.sinh_length(gap);
    const ColumnCursor<T> cursor{column};
    const T weight =
        weights.row(batch, row, curv)
            .weight(cursor, weights.column(batch, cursor), curv.growth(gap, sinh_length));
    const Pull<T> pull =
        pull_of<Weights::kValue>(curv, own.polar(line), other.polar(batch * partners + k), gap,
                                 sinh_length, curv.distance(gap, sinh_length), weight);
    sums = sums + LinePull{pull.radial_x, pull.bend};
    const Chord<T> chord(other.norm[batch * partners + k], own.norm[line], curv.value);
    pulls[k] = pull.pull;
    highs[k] = chord.high;
    lows[k] = chord.low;
  }
  sums = sum_block<kLineThreads>(sums);
  if (thread_index() == 0) {
    radial = sums.radial;
    if (is_x && bends) bends[line] = sums.bend;
  }
  __syncthreads();

  T* out = is_x ? grads.x : grads.y;
  if (!out) return;
  const int64_t dim = lines.operands.dim;
  const int time_column = !grads.space_only;
  out += line * (dim + time_column) + time_column;
  if (time_column > 0 && thread_index() == 0) out[-1] = 0;
  const RowGradient gradient(own.norm[line], curv.value, 0, radial);
  for (int64_t at = thread_index(); at < dim; at += kLineThreads) {
    const T element = row_at(own.source, batch, index)[at];
    const T* across = row_at(other.source, batch, 0) + at;
    T sum = 0;
    for (int k = 0; k < partners; ++k, across += other.source.inner_stride) {
      const T chord = chord_element(highs[k], lows[k], *across, element);
      const T pull = pulls[k];
      // A row that nothing pulls on may hold NaN.
      sum = pull == 0 ? sum : fma(pull, chord, sum);
    }
    out[at] = gradient.element<T>(element, 0, sum);
  }
}

}  // namespace lf::inline LF_TARGET

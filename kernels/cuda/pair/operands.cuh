// The pair engine's passes over whole rows on the GPU, a warp to a row: preparing them, and
// finishing gradients.
#pragma once

#include "kernels/cuda/pair/mma.cuh"
#include "kernels/drivers/pair/side.h"

namespace lf::inline LF_TARGET {

// A value as the sum of two bfloat16, in two planes. That is 16 bits over the whole range of float,
// so weights of any size need no scaling.
struct HighLowPlanes {
  __nv_bfloat16* high = nullptr;
  __nv_bfloat16* low = nullptr;

  // The conversion of a pair is four times as fast as that of one.
  template <class Index>
  __device__ void set(Index index, float value, bool needed = true) const {
    const float rounded = __high2float(__floats2bfloat162_rn(0, value));
    const __nv_bfloat162 parts = __floats2bfloat162_rn(rounded, value - rounded);
    if (needed) high[index] = parts.x;
    if (needed) low[index] = parts.y;
  }
};

// z in the forms that the chosen path needs; the others are null.
template <class T>
struct Operand {
  Side<T> side;
  T* z = nullptr;            // (rows, stride)
  float* unscale = nullptr;  // the power of two that each row of `halves` was divided by
  HighLowPlanes planes{};    // (rows, stride), for the backward products
};

template <class T>
struct PairOperands {
  Operand<T> x;
  Operand<T> y;
  int dim;
  int stride;
  Scalar<T> curv;
  double* centres;      // (batch, dim); null for no centring
  double* key_weights;  // (dim,), beside the centres
  HighLowRows halves;   // x's rows, then y's

  __device__ double centre(int64_t batch, int at) const {
    return centres ? __ldg(centres + batch * dim + at) : 0.0;
  }
};

// The part of the problem that one launch covers: whole batch entries, or a rectangle of one.
template <class T>
struct Panel {
  int64_t batches = 0;
  int rows = 0;
  int columns = 0;
  int stride = 0;         // of buffers shaped (batches, rows, stride)
  T* products = nullptr;  // that tiles read; or, if they form their own, where they leave them
  // Last, because nvcc 13.0 can drop the names from a designated initialiser that skips a member.
  int64_t first_batch = 0;
  int64_t first_row = 0;
  int64_t first_column = 0;
};

inline constexpr int kCentreThreads = 1024;

template <class T>
__global__ void __launch_bounds__(kCentreThreads, 1) find_centres(PairOperands<T> operands) {
  __shared__ double inverse_norms[kCentreSample];
  const Side<T>& y = operands.y.side;
  const int64_t batch = blockIdx.x;
  const int sample = static_cast<int>(min(kCentreSample, y.count));
  const int64_t spacing = y.count / sample;

  for (int k = thread_index() / kWarp; k < sample; k += kCentreThreads / kWarp) {
    const T* row = row_at(y.source, batch, k * spacing);
    double squares = 0;
    LF_UNROLL_BY(16)
    for (int at = lane_index(); at < operands.dim; at += kWarp) {
      squares += double(row[at]) * row[at];
    }
    squares = sum_across(squares);
    const bool counts = usable_row<T>(squares) && squares > 0;
    if (lane_index() == 0) inverse_norms[k] = counts ? 1 / sqrt(squares) : 0;
  }
  __syncthreads();

  for (int at = thread_index(); at < operands.dim; at += kCentreThreads) {
    double sum = 0;
    int used = 0;
    LF_UNROLL_BY(16)
    for (int k = 0; k < sample; ++k) {
      const double inverse = inverse_norms[k];
      const double element = row_at(y.source, batch, k * spacing)[at];
      sum += inverse > 0 ? inverse * element : 0;
      used += inverse > 0;
    }
    operands.centres[batch * operands.dim + at] = used > 0 ? sum / used : 0;
    if (batch == 0) operands.key_weights[at] = key_weight(at);
  }
}

// store(at, load(at)) for this lane's share of a row. The compiler would not move a load above a
// store, so several are issued first.
template <class Load, class Store>
__device__ __forceinline__ void for_each_batched(int count, const Load& load, const Store& store) {
  constexpr int kItems = 4;
  for (int first = lane_index(); first < count; first += kItems * kWarp) {
    decltype(load(0)) items[kItems];
    LF_UNROLL
    for (int k = 0; k < kItems; ++k) items[k] = load(min(first + k * kWarp, count - 1));
    LF_UNROLL
    for (int k = 0; k < kItems; ++k) {
      if (first + k * kWarp < count) store(first + k * kWarp, items[k]);
    }
  }
}

template <class T>
__device__ void prepare_row(const PairOperands<T>& operands, const Operand<T>& operand,
                            int64_t row_id) {
  const Side<T>& side = operand.side;
  const int dim = operands.dim;
  const int stride = operands.stride;
  const int64_t batch = row_id / side.count;
  const T* row = row_at(side.source, batch, row_id - batch * side.count);

  double squares = 0;
  double key = 0;
  LF_UNROLL_BY(4)
  for (int at = lane_index(); at < dim; at += kWarp) {
    const double element = row[at];
    squares += element * element;
    if (operands.centres) key += element * operands.key_weights[at];
  }
  squares = sum_across(squares);
  // A problem too small to centre is too small to gain from keys.
  key = operands.centres ? sum_across(key) : NAN;
  const bool usable = usable_row<T>(squares);
  const double norm = row_norm<T>(squares);
  const auto z_at = [&](int at) {
    return norm > 0 && at < dim ? row[at] - norm * operands.centre(batch, at) : 0.0;
  };

  double squared_z = squares;
  if (operand.z || operand.unscale) {
    squared_z = 0;
    LF_UNROLL_BY(4)
    for (int at = lane_index(); at < dim; at += kWarp) squared_z += z_at(at) * z_at(at);
    squared_z = sum_across(squared_z);
  }
  if (lane_index() == 0) {
    side.set(row_id, make_polar<T>(usable, norm, squared_z, key, positive_value(operands.curv)),
             []<class U>(double value, U* at) { *at = U(value); });
  }
  if (!operand.z && !operand.unscale) return;

  // A norm just under 2^14 keeps the high part finite and the low part clear of underflow.
  const int exponent = (ilogb(fmax(squared_z, 1e-60)) >> 1) - 13;
  const auto power_of_two = [](int power) { return __int_as_float((127 + power) << 23); };
  const float scale = power_of_two(-exponent);
  if (lane_index() == 0 && operand.unscale) operand.unscale[row_id] = power_of_two(exponent);
  for_each_batched((dim + kStageDepth - 1) / kStageDepth * kStageDepth,
                   [&](int at) { return T(z_at(at)); },
                   [&](int at, T element) {
                     if (operand.unscale)
                       operands.halves.set(warp_in_grid(), at, float(element) * scale);
                     if (at >= stride) return;
                     if (operand.z) operand.z[row_id * stride + at] = element;
                     if (operand.planes.high)
                       operand.planes.set(row_id * stride + at, float(element));
                   });
}

// The rows of x are in memory already.
struct GivenRows {
  __device__ void operator()() const {}
};

// `write_x()` has each warp write its row of x first.
template <class T, class WriteX>
__global__ void __launch_bounds__(kBlock, 1)
    prepare_rows(PairOperands<T> operands, WriteX write_x) {
  const int64_t row_id = warp_in_grid();
  const int64_t x_rows = operands.x.side.total_rows;
  if (row_id < x_rows) {
    write_x();
    prepare_row(operands, operands.x, row_id);
  } else if (row_id - x_rows < operands.y.side.total_rows) {
    prepare_row(operands, operands.y, row_id - x_rows);
  }
}

// Finishes `count` rows from `first_id` on, whose Σ g·z_other are the rows of `products`.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    write_gradients(PairOperands<T> operands, Side<T> side, SplitSums<T> sums, const T* products,
                    int64_t first_id, int64_t count, T* out, int time_column) {
  const int64_t index = warp_in_grid();
  if (index >= count) return;
  const int64_t row_id = first_id + index;
  const int64_t batch = row_id / side.count;
  const T* row = row_at(side.source, batch, row_id - batch * side.count);
  const RowGradient gradient =
      sums.gradient(side, row_id, positive_value(operands.curv), lane_index(), kWarp,
                    [](double sum) { return sum_across(sum); });
  products += index * operands.stride;
  out += row_id * (operands.dim + time_column) + time_column;
  if (time_column > 0 && lane_index() == 0) out[-1] = 0;
  for_each_batched(
      operands.dim,
      [&](int at) {
        return T(gradient.element<double>(row[at], operands.centre(batch, at), products[at]));
      },
      [&](int at, T element) { out[at] = element; });
}

}  // namespace lf::inline LF_TARGET

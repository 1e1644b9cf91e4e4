// The pair engine's passes over whole rows on the GPU, a warp to a row: preparing them, and
// finishing gradients.
#pragma once

#include "kernels/cuda/collectives.cuh"
#include "kernels/pair/side.h"

namespace lf::inline LF_TARGET {

// Tensor cores truncate as they accumulate, so their error grows with the length of a sum. One
// call covers at most this many components; calls are added up with proper rounding.
inline constexpr int64_t kTensorRun = 1024;

// Components that the tile kernel stages at a time, which is also the length of a run of its sums.
template <class T>
inline constexpr int kStageDepth = kSingle<T> ? 32 : 8;

// A value as the sum of two bfloat16, in two planes. That is 16 bits over the whole range of float,
// so weights of any size need no scaling.
struct SplitPlanes {
  __nv_bfloat16* high = nullptr;
  __nv_bfloat16* low = nullptr;

  __device__ void set(int64_t index, float value) const {
    const __nv_bfloat16 rounded = __float2bfloat16_rn(value);
    high[index] = rounded;
    low[index] = __float2bfloat16_rn(value - __bfloat162float(rounded));
  }
};

// z in the forms that the chosen path needs; the others are null.
template <class T>
struct Operand {
  Side<T> side;
  T* z = nullptr;  // (lines, stride)
  // (lines, 3·stride). Each run holds x's [low, high, high] or y's [high, low, high], so one
  // product gives the three terms that matter, the small ones first.
  __half* tripled = nullptr;
  float* unscale = nullptr;  // the power of two that `tripled` was divided by
  SplitPlanes planes{};      // (lines, stride), for the backward products

  // What a product from cuBLAS is multiplied by.
  __device__ T scale_of(int64_t line) const { return unscale ? unscale[line] : 1; }
};

template <class T>
struct PairOperands {
  Operand<T> x;
  Operand<T> y;
  int64_t dim;
  int64_t stride;
  Scalar<T> curv;
  double* centres;  // (batch, dim); null for no centring

  __device__ double centre(int64_t batch, int64_t at) const {
    return centres ? centres[batch * dim + at] : 0.0;
  }
};

// The part of the problem that one launch covers: whole batch entries, or a rectangle of one.
template <class T>
struct Panel {
  int64_t first_batch;
  int64_t batches;
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
  int64_t stride;  // of buffers shaped (batches, rows, stride)
  T* products;     // from cuBLAS; null if the tiles form their own
};

inline constexpr int kCentreThreads = 512;

template <class T>
__global__ void __launch_bounds__(kCentreThreads) find_centres(PairOperands<T> operands) {
  __shared__ double inverse_norms[kCentreSample];
  const Side<T>& y = operands.y.side;
  const int64_t batch = blockIdx.x;
  const int sample = static_cast<int>(least(kCentreSample, y.count));
  const int64_t spacing = y.count / sample;

  for (int k = thread_index() / kWarp; k < sample; k += kCentreThreads / kWarp) {
    const T* row = row_at(y.source, batch, k * spacing);
    double squares = 0;
    for (int64_t at = lane_index(); at < operands.dim; at += kWarp) {
      squares += double(row[at]) * row[at];
    }
    squares = sum_across(squares);
    const bool counts = usable_row<T>(squares) && squares > 0;
    if (lane_index() == 0) inverse_norms[k] = counts ? 1 / sqrt(squares) : 0;
  }
  __syncthreads();

  for (int64_t at = thread_index(); at < operands.dim; at += kCentreThreads) {
    double sum = 0;
    int used = 0;
    for (int k = 0; k < sample; ++k) {
      const double inverse = inverse_norms[k];
      const double element = row_at(y.source, batch, k * spacing)[at];
      sum += inverse > 0 ? inverse * element : 0;
      used += inverse > 0;
    }
    operands.centres[batch * operands.dim + at] = used > 0 ? sum / used : 0;
  }
}

template <class T>
__device__ void prepare_line(const PairOperands<T>& operands, const Operand<T>& operand,
                             int64_t line, bool is_x) {
  const Side<T>& side = operand.side;
  const int64_t dim = operands.dim;
  const int64_t stride = operands.stride;
  const int64_t batch = line / side.count;
  const T* row = row_at(side.source, batch, line - batch * side.count);

  double squares = 0;
  double key = 0;
  for (int64_t at = lane_index(); at < dim; at += kWarp) {
    const double element = row[at];
    squares += element * element;
    if (operands.centres) key += element * key_weight(at);
  }
  squares = sum_across(squares);
  // A problem too small to centre is too small to gain from keys.
  key = operands.centres ? sum_across(key) : NAN;
  const bool usable = usable_row<T>(squares);
  const double norm = row_norm<T>(squares);
  const auto z_at = [&](int64_t at) {
    return norm > 0 && at < dim ? row[at] - norm * operands.centre(batch, at) : 0.0;
  };

  double squared_z = squares;
  if (operand.z || operand.tripled) {
    squared_z = 0;
    for (int64_t at = lane_index(); at < stride; at += kWarp) {
      const double element = z_at(at);
      squared_z += element * element;
      if (operand.z) operand.z[line * stride + at] = T(element);
      if (operand.planes.high) operand.planes.set(line * stride + at, float(element));
    }
    squared_z = sum_across(squared_z);
  }
  if (lane_index() == 0) {
    side.set(line, make_polar<T>(usable, norm, squared_z, key, positive_value(operands.curv)),
             []<class U>(double value, U* at) { *at = U(value); });
  }
  if (!operand.tripled) return;

  // A norm just under 2^14 keeps the high part finite and the low part clear of underflow.
  const double unscale = ldexp(1.0, ilogb(fmax(sqrt(squared_z), 1e-30)) - 13);
  const double scale = 1 / unscale;
  if (lane_index() == 0) operand.unscale[line] = float(unscale);
  for (int64_t at = lane_index(); at < stride; at += kWarp) {
    const float element = float(z_at(at) * scale);
    const __half high = __float2half_rn(element);
    const __half low = __float2half_rn(element - __half2float(high));
    const int64_t first = at / kTensorRun * kTensorRun;
    const int64_t run = least(kTensorRun, stride - first);
    __half* out = operand.tripled + 3 * (line * stride + first) + (at - first);
    out[0] = is_x ? low : high;
    out[run] = is_x ? high : low;
    out[2 * run] = high;
  }
}

// The rows of x are in memory already.
struct GivenRows {
  __device__ void operator()() const {}
};

// `write_x()` has each warp write its row of x first.
template <class T, class WriteX>
__global__ void __launch_bounds__(kBlock, 1)
    prepare_lines(PairOperands<T> operands, WriteX write_x) {
  const int64_t line = warp_in_grid();
  const int64_t x_lines = operands.x.side.lines;
  if (line < x_lines) {
    write_x();
    prepare_line(operands, operands.x, line, true);
  } else if (line - x_lines < operands.y.side.lines) {
    prepare_line(operands, operands.y, line - x_lines, false);
  }
}

// Finishes `count` lines from `first_line` on, whose Σ pull·z_other are the rows of `products`.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    write_gradients(PairOperands<T> operands, Side<T> side, LineSums<T> sums, const T* products,
                    int64_t first_line, int64_t count, T* out, int time_column) {
  const int64_t index = warp_in_grid();
  if (index >= count) return;
  const int64_t line = first_line + index;
  const int64_t batch = line / side.count;
  const T* row = row_at(side.source, batch, line - batch * side.count);
  const RowGradient gradient = sums.gradient(side, line, positive_value(operands.curv));
  products += index * operands.stride;
  out += line * (operands.dim + time_column) + time_column;
  if (time_column > 0 && lane_index() == 0) out[-1] = 0;
  for (int64_t at = lane_index(); at < operands.dim; at += kWarp) {
    out[at] = T(gradient.element<double>(row[at], operands.centre(batch, at), products[at]));
  }
}

}  // namespace lf::inline LF_TARGET

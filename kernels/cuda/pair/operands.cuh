// The pair engine's passes over whole rows on the GPU, a warp to a row: preparing them, and
// finishing gradients.
#pragma once

#include "kernels/cuda/pair/centres.cuh"
#include "kernels/cuda/pair/mma.cuh"
#include "kernels/drivers/pair/side.h"

namespace lf::inline LF_TARGET {

// A value as the sum of two bfloat16, in two planes. That is 16 bits over the whole range of float,
// so weights of any size need no scaling.
struct HighLowPlanes {
  __nv_bfloat16* high = nullptr;
  __nv_bfloat16* low = nullptr;

  // The conversion of a pair is four times as fast as that of one.
  __device__ void set(int64_t index, float value) const {
    const float rounded = __high2float(__floats2bfloat162_rn(0, value));
    const __nv_bfloat162 parts = __floats2bfloat162_rn(rounded, value - rounded);
    high[index] = parts.x;
    low[index] = parts.y;
  }
  // `index` is a multiple of 4.
  __device__ void set(int index, const float (&values)[4]) const {
    const __nv_bfloat162 first = __floats2bfloat162_rn(values[0], values[1]);
    const __nv_bfloat162 second = __floats2bfloat162_rn(values[2], values[3]);
    const auto bits = [](const __nv_bfloat162& pair) {
      return reinterpret_cast<const unsigned&>(pair);
    };
    const auto rest = [&](const float* pair, const __nv_bfloat162& rounded) {
      return bits(
          __floats2bfloat162_rn(pair[0] - __low2float(rounded), pair[1] - __high2float(rounded)));
    };
    reinterpret_cast<uint2&>(high[index]) = {bits(first), bits(second)};
    reinterpret_cast<uint2&>(low[index]) = {rest(values, first), rest(values + 2, second)};
  }
};

// z in the forms that the chosen path needs; the others are null. For a backward pass a row goes on
// with a column for each centre, and has ρ in its own, so that the products also give Σ g·ρ.
template <class T>
struct Operand {
  Side<T> side;
  T* z = nullptr;            // (rows, stride)
  float* unscale = nullptr;  // the power of two that each row of `halves` was divided by
  HighLowPlanes planes{};    // (rows, stride), for the backward products
  Memberships<T> memberships{};
};

template <class T>
struct PairOperands {
  Operand<T> x;
  Operand<T> y;
  int dim;
  int stride;
  Scalar<T> curv;
  T threshold;  // see recompute_threshold
  CentreTable centres;
  HighLowRows halves;  // x's rows, then y's
};

// The part of the problem that one launch covers: whole batch entries, or a rectangle of one.
template <class T>
struct Panel {
  int64_t batches = 0;
  int rows = 0;
  int columns = 0;
  int stride = 0;       // of buffers shaped (batches, rows, stride)
  T* values = nullptr;  // cuBLAS's products, or gaps that wait for the backward pass
  bool keeps_gaps = false;
  bool has_gaps = false;
  // Last, because nvcc 13.0 can drop the names from a designated initialiser that skips a member.
  int64_t first_batch = 0;
  int64_t first_row = 0;
  int64_t first_column = 0;
};

// The compiler would not move a load above a store, so a lane issues this many first.
inline constexpr int kBatchedItems = 4;

// store(at, load(at)) for this lane's share of a row.
template <class Load, class Store>
__device__ __forceinline__ void for_each_batched(int count, const Load& load, const Store& store) {
  for (int first = lane_index(); first < count; first += kBatchedItems * kWarp) {
    decltype(load(0)) items[kBatchedItems];
    LF_UNROLL
    for (int k = 0; k < kBatchedItems; ++k) items[k] = load(min(first + k * kWarp, count - 1));
    LF_UNROLL
    for (int k = 0; k < kBatchedItems; ++k) {
      if (first + k * kWarp < count) store(first + k * kWarp, items[k]);
    }
  }
}

// Gives a row its nearest centre. Returns that, and sets the row's ‖z‖² about it.
template <class T>
__device__ int assign_centre(const CentreTable& centres, const Memberships<T>& memberships,
                             int64_t batch, int64_t row_id, const T* row, double norm,
                             double& squared_z) {
  constexpr int kTogether = 4;
  const int count = centres.count(batch);
  const auto dim = static_cast<int>(centres.dim);
  double squares = INFINITY;  // each lane keeps one centre's
  for (int first = 0; first < count; first += kTogether) {
    double sums[kTogether] = {};
    const double* const group = centres.at(batch, first);
    LF_KEEP_LOOP
    for (int at = lane_index(); at < dim; at += kWarp) {
      const double element = row[at];
      LF_UNROLL
      for (int k = 0; k < kTogether; ++k) {
        const double z =
            element - norm * __ldg(group + min(k, count - 1 - first) * centres.dim + at);
        sums[k] += z * z;
      }
    }
    // Each quarter of the warp finishes one of the sums.
    const bool upper = lane_index() >= kWarp / 2;
    const bool odd = lane_index() / (kWarp / 4) % 2 != 0;
    const auto exchange = [](bool keeps_second, double a, double b, int step) {
      return (keeps_second ? b : a) + __shfl_xor_sync(kAllLanes, keeps_second ? a : b, step);
    };
    const double even_part = exchange(upper, sums[0], sums[2], kWarp / 2);
    const double odd_part = exchange(upper, sums[1], sums[3], kWarp / 2);
    const double sum = sum_across(exchange(odd, even_part, odd_part, kWarp / 4), kWarp / 4);
    const double found = from_lane(sum, lane_index() % kTogether * (kWarp / 4));
    if (lane_index() >= first && lane_index() < count) squares = norm > 0 ? found : 0;
  }
  squared_z = min_across(squares);
  const int own = __ffs(static_cast<int>(__ballot_sync(kAllLanes, squares == squared_z))) - 1;
  if (lane_index() == own && on_centre<T>(norm, squares)) squares = 0;
  if (lane_index() == 0) memberships.centre[row_id] = T(own);
  if (lane_index() < count) {
    memberships.half(row_id, lane_index()) =
        T(cross_half(norm, squares, centres.separation(batch, own, lane_index())));
  }
  return own;
}

template <class T>
__device__ void prepare_row(const PairOperands<T>& operands, const Operand<T>& operand,
                            int64_t row_id) {
  const Side<T>& side = operand.side;
  const CentreTable& centres = operands.centres;
  const int dim = operands.dim;
  const int stride = operands.stride;
  const int64_t batch = row_id / side.count;
  const T* row = row_at(side.source, batch, row_id - batch * side.count);
  const int centre_count = centres.count(batch);

  double squares = 0;
  double key = 0;
  LF_UNROLL_BY(4)
  for (int at = lane_index(); at < dim; at += kWarp) {
    const double element = row[at];
    squares += element * element;
    if (centre_count > 0) key += element * centres.key_weights[at];
  }
  squares = sum_across(squares);
  // A problem too small to centre is too small to gain from keys.
  key = centre_count > 0 ? sum_across(key) : NAN;
  const bool usable = usable_row<T>(squares);
  const double norm = row_norm<T>(squares);

  int own = 0;
  double squared_z = squares;
  if (centre_count > 1)
    own = assign_centre(centres, operand.memberships, batch, row_id, row, norm, squared_z);
  const double* const centre = centre_count > 0 ? centres.at(batch, own) : nullptr;
  if (centre_count == 1) {
    squared_z = 0;
    LF_UNROLL_BY(4)
    for (int at = lane_index(); at < dim; at += kWarp) {
      const double z = row[at] - norm * __ldg(centre + at);
      squared_z += z * z;
    }
    squared_z = sum_across(squared_z);
  }
  if (norm == 0 || on_centre<T>(norm, squared_z)) squared_z = 0;
  if (lane_index() == 0) {
    side.set(row_id, make_polar<T>(usable, norm, squared_z, key, positive_value(operands.curv)),
             []<class U>(double value, U* at) { *at = U(value); });
  }

  // A norm just under 2^14 keeps the high part finite and the low part clear of underflow.
  const int exponent = (ilogb(fmax(squared_z, 1e-60)) >> 1) - 13;
  const auto power_of_two = [](int power) { return __int_as_float((127 + power) << 23); };
  const float scale = power_of_two(-exponent);
  if (lane_index() == 0 && operand.unscale) operand.unscale[row_id] = power_of_two(exponent);
  const int staged = operand.unscale ? (dim + kStageDepth - 1) / kStageDepth * kStageDepth : 0;
  const auto z_at = [&](int at) {
    if (at >= dim || squared_z == 0) return T(0);
    return T(row[at] - (centre ? norm * __ldg(centre + at) : 0));
  };
  for_each_batched(max(staged, stride), z_at, [&](int at, T element) {
    if (at < staged) operands.halves.set(warp_in_grid(), at, float(element) * scale);
    if (at >= stride) return;
    if (at == dim + own) element = T(norm);
    if (operand.z) operand.z[row_id * stride + at] = element;
    if (operand.planes.high) operand.planes.set(row_id * stride + at, float(element));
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

// Finishes `count` rows from `first_id` on, whose Σ g·z are the rows of `products`.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    write_gradients(PairOperands<T> operands, Side<T> side, SplitSums<T> radial, const T* products,
                    int64_t first_id, int64_t count, T* out, int time_column) {
  const int64_t index = warp_in_grid();
  if (index >= count) return;
  const int64_t row_id = first_id + index;
  const int64_t batch = row_id / side.count;
  const T* row = row_at(side.source, batch, row_id - batch * side.count);
  products += index * operands.stride;
  const T* const by_centre = products + operands.dim;
  const int centre_count = operands.centres.count(batch);
  double angular = 0;
  LF_KEEP_LOOP
  for (int k = 0; k < max(1, centre_count); ++k) angular += by_centre[k];
  const RowGradient gradient(side.norm[row_id], positive_value(operands.curv), angular,
                             sum_across(radial.sum(row_id, lane_index(), kWarp)));
  out += row_id * (operands.dim + time_column) + time_column;
  if (time_column > 0 && lane_index() == 0) out[-1] = 0;
  for (int first = lane_index(); first < operands.dim; first += kBatchedItems * kWarp) {
    int places[kBatchedItems];
    T elements[kBatchedItems];
    double others[kBatchedItems];
    LF_UNROLL
    for (int k = 0; k < kBatchedItems; ++k) {
      places[k] = min(first + k * kWarp, operands.dim - 1);
      elements[k] = row[places[k]];
      others[k] = products[places[k]];
    }
    const double* centre = centre_count > 0 ? operands.centres.at(batch, 0) : nullptr;
    LF_KEEP_LOOP
    for (int next = 0; next < centre_count; ++next, centre += operands.dim) {
      LF_UNROLL
      for (int k = 0; k < kBatchedItems; ++k)
        others[k] += by_centre[next] * __ldg(centre + places[k]);
    }
    LF_UNROLL
    for (int k = 0; k < kBatchedItems; ++k) {
      if (first + k * kWarp < operands.dim)
        out[first + k * kWarp] = T(gradient.element<double>(elements[k], others[k]));
    }
  }
}

}  // namespace lf::inline LF_TARGET

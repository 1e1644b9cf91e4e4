// Sums across threads, always in the same order.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "kernels/api/indexing.h"
#include "kernels/cuda/common/platform.cuh"
#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;
inline constexpr int kWarpsPerBlock = kBlock / kWarp;
// No thread leaves a warp before its last shuffle, so every mask is full.
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// The mask tells the compiler that dividing this needs no correction for a sign.
__device__ inline int thread_index() { return static_cast<int>(threadIdx.x & 1023); }
__device__ inline int lane_index() { return thread_index() % kWarp; }
__device__ inline int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * kWarpsPerBlock + thread_index() / kWarp;
}
inline dim3 blocks_for(int64_t count, int64_t per_block) {
  const int64_t blocks = ceil_div(count, per_block);
  if (blocks > INT32_MAX) throw std::runtime_error("lorentzflow: too many rows for one GPU launch");
  return {static_cast<unsigned>(blocks)};
}

// Every lane of each aligned group of `width` gets the group's sum. CUB's WarpReduce fixes the
// width at compile time and leaves the sum in one lane.
template <class T>
__device__ T sum_across(T value, int width = kWarp) {
  LF_UNROLL
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < width) value += __shfl_xor_sync(kAllLanes, value, step);
  }
  return value;
}

template <class T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// From the lowest up.
template <class F>
__device__ __forceinline__ void for_each_bit(unsigned bits, const F& body) {
  for (; bits != 0; bits &= bits - 1) body(__ffs(static_cast<int>(bits)) - 1);
}

template <class T>
__device__ T min_across(T value, int width = kWarp) {
  LF_UNROLL
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < width) value = minimum(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The block's sum, in thread 0. A barrier must come between two calls.
template <int Threads, class T>
__device__ T sum_block(const T& value) {
  using Reduce = cub::BlockReduce<T, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  return Reduce(storage).Sum(value);
}

}  // namespace lf::inline LF_TARGET

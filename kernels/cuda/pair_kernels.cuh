// What each forward job of the pair engine does with a tile on the GPU, and the kernel that walks a
// panel.
//
// Blocks that share a line keep its partial results in separate slots. A block's x index picks its
// slot for the rows, and its y index that for the columns; a slot may have one part for each half.
#pragma once

#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/pair_pulls.cuh"
#include "kernels/cursor.h"

namespace lf::inline LF_TARGET {

// Leaves the products in the panel, and does nothing with them.
struct ProductsJob {};

template <class Tile>
__device__ void finish_tile(const Tile& /*tile*/, const ProductsJob& /*job*/) {}

// Writes value(entries, k) for each entry to the N×M matrix.
template <class Terms, class T, Products From, class F>
__device__ __forceinline__ void store_entries(const Tile<T, From>& tile, const Destination& out,
                                              const F& value) {
  const int64_t size = bytes_of<T>(out.format);
  const int64_t stride = tile.operands.y.side.count * size;
  char* to = static_cast<char*>(out.data) + tile.x_line(tile.half() * tile.kHalfSide) * stride +
             tile.column(tile.own()) * size;
  tile.template for_each_batch<Terms>([&](const auto& entries) {
    T values[kBatch];
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) values[k] = T(value(entries, k));
    with_format<T, true>(out.data, out.format, [&]<class U>(U* /*type*/) {
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k, to += stride) {
        if (entries.valid[k]) store_rounded(values[k], reinterpret_cast<U*>(to));
      }
    });
  });
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile, const StoreJob<T>& job) {
  const Curvature<T> curv = tile.curvature();
  store_entries<GapTerms<T>>(tile, job.out, [&](const auto& entries, int k) {
    const Fast<T> gap = entries.terms[k].gap;
    return choose(job.value == PairValue::kDistance, curv.distance(gap), curv.inner(gap));
  });
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile, const AngleJob<T>& job) {
  store_entries<AngleTerms<T>>(tile, job.out, [&](const auto& entries, int k) {
    return job.entry(entries.x[k], entries.y, entries.terms[k]);
  });
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile, const SelectJob<T>& job) {
  const Curvature<T> curv = tile.curvature();
  tile.template for_each_batch<GapTerms<T>>([&](const auto& entries) {
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      // No bound admits a NaN.
      const T key = T(job.key(curv.distance(Fast<T>(entries.terms[k].gap))));
      tile.at(entries.i + k, entries.j) = entries.valid[k] ? key : T(NAN);
    }
  });
  __syncthreads();

  const int i = thread_index();
  if (i >= tile.rows) return;
  const Heap<T> heap = job.heap(blockIdx.x, tile.x_line(i));
  T bound = heap.bound();
  for (int j = 0; j < tile.columns; j += kWarp) {
    // Candidates are found first, so that the lanes of a warp offer theirs at the same time.
    T keys[kWarp];
    tile.read_row(i, j, keys);
    unsigned candidates = 0;
    LF_UNROLL
    for (int k = 0; k < kWarp; ++k) candidates |= keys[k] <= bound ? 1U << k : 0;
    for_each_bit(candidates, [&](int k) {
      heap.offer({tile.at(i, j + k), tile.column(j + k)});
      bound = heap.bound();
    });
  }
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile, const SoftminJob<T>& job) {
  using N = Fast<T>;
  const Curvature<T> curv = tile.curvature();
  const auto& targets = tile.per_row([&](int i) {
    const int64_t j = target_of(job.contrast, tile.x_line(i), tile.row(i)) - tile.column(0);
    return j >= 0 && j < tile.columns ? static_cast<int>(j) : -1;
  });
  tile.template for_each_batch<GapTerms<T>>([&](const auto& entries) {
    T growths[kBatch];
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const bool counts = entries.valid[k] & (targets[entries.i + k] != entries.j);
      growths[k] = T(choose(counts, curv.growth(N(entries.terms[k].gap)), N(kSkipped)));
    }
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) tile.at(entries.i + k, entries.j) = growths[k];
  });
  __syncthreads();

  const N sharpness = curv.inverse_root / positive_value(job.contrast.temperature);
  const int first = tile.half() * tile.kHalfSide;
  const auto fold = [&](const Planes<Softmin, T>& states, int64_t slot, int64_t line, int count,
                        const auto& read) {
    const int64_t index = (2 * slot + tile.half()) * tile.operands.x.side.lines + line;
    Softmin<N> state = states.get(index, [](const T* at) { return N(*at); });
    LF_KEEP_LOOP
    for (int at = first; at < min(count, first + tile.kHalfSide); at += kWarp) {
      T growths[kWarp];
      read(at, growths);
      state.template add_all<kWarp>(kWarp, sharpness, [&](int k) { return N(growths[k]); });
    }
    states.set(index, state, [](N value, T* at) { *at = T(value); });
  };
  const int own = tile.own();
  if (own < tile.rows) {
    fold(job.rows, blockIdx.x, tile.x_line(own), tile.columns,
         [&](int j, T(&growths)[kWarp]) { tile.read_row(own, j, growths); });
  }
  if (own < tile.columns && job.contrast.symmetric) {
    fold(job.columns, blockIdx.y, tile.y_line(own), tile.rows, [&](int i, T(&growths)[kWarp]) {
      LF_UNROLL
      for (int k = 0; k < kWarp; ++k) {
        growths[k] = choose(i + k < tile.rows, tile.at(i + k, own), T(kSkipped));
      }
    });
  }
}

// A warp merges a line's slots of `swept` into `job`, adds the target's own entry, and closes it.
template <class T, class Close>
__global__ void __launch_bounds__(kBlock, 1)
    close_lines(PairOperands<T> operands, SoftminJob<T> swept, SoftminJob<T> job, int64_t first,
                int64_t count, Close close) {
  if (warp_in_grid() >= count) return;
  const int64_t line = first + warp_in_grid();
  const Side<T>& x = operands.x.side;
  const Side<T>& y = operands.y.side;
  const Curvature<T> curv(positive_value(operands.curv));
  const T sharpness = curv.inverse_root / positive_value(job.contrast.temperature);
  const auto merge = [&](const Planes<Softmin, T>& slots, const Planes<Softmin, T>& merged) {
    Softmin<T> state{};
    for (int64_t at = lane_index() * x.lines + line; at < slots.size; at += kWarp * x.lines) {
      state.merge(slots.get(at), sharpness);
    }
    state.lower(least_across(state.sum == 0 ? T(kSkipped) : state.nearest), sharpness);
    state = sum_across(state);
    if (lane_index() == 0) merged.set(line, state);
  };
  merge(swept.rows, job.rows);
  if (job.contrast.symmetric) merge(swept.columns, job.columns);

  const int64_t batch = line / x.count;
  const int64_t row = line - batch * x.count;
  const int64_t target = target_of(job.contrast, line, row);
  const bool has_target = lane_index() == 0 && target >= 0 && target < y.count;
  const T angular = exact_angular(operands, batch, row, target, has_target);
  if (has_target) {
    const GapTerms<T> terms(x.polar(line), y.polar(batch * y.count + target), angular);
    job.target_growth[line] = curv.growth(terms.gap);
  }
  if (lane_index() == 0) close(Element<T>{line});
}

// As many blocks to a multiprocessor as fit without spilling registers.
template <class T, class Job, Products From>
constexpr int resident_tiles() {
  if (From == Products::kTensorCores || !kSingle<T>) return 2;
  return std::is_same_v<Job, PullJob<T, SoftmaxWeights<T, false>>> ? 4 : 3;
}

template <class T, class Job, Products From>
__global__ void __launch_bounds__(Tile<T, From>::kThreads, resident_tiles<T, Job, From>())
    walk_panel(PairOperands<T> operands, Panel<T> panel, T threshold, Job job) {
  constexpr int kSide = tile_side(From);
  for (int top = kSide * blockIdx.y; top < panel.rows; top += kSide * gridDim.y) {
    for (int left = kSide * blockIdx.x; left < panel.columns; left += kSide * gridDim.x) {
      finish_tile(Tile<T, From>(operands, panel, threshold, top, left), job);
      __syncthreads();
    }
  }
}

}  // namespace lf::inline LF_TARGET

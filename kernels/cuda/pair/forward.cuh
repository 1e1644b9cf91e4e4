// What each forward epilogue of the pair engine does with a tile on the GPU, and the kernel that
// walks a panel.
//
// Blocks that share a row keep its partial results in separate splits. A block's x index picks its
// split for the rows, and its y index that for the columns; a split may have two halves.
#pragma once

#include "kernels/cuda/common/halves.cuh"
#include "kernels/cuda/pair/backward.cuh"
#include "kernels/drivers/accessor.h"

namespace lf::inline LF_TARGET {

// Leaves the products in the panel, and does nothing with them.
struct NoEpilogue {};

template <class Tile>
__device__ void finish_tile(const Tile& /*tile*/, const NoEpilogue& /*epilogue*/) {}

// Writes value(entries, k) for each entry to the N×M matrix.
template <class Terms, class T, Products From, class F>
__device__ __forceinline__ void store_entries(const Tile<T, From>& tile, const Destination& out,
                                              const F& value) {
  const int64_t size = bytes_of<T>(out.format);
  const int64_t stride = tile.operands.y.side.count * size;
  char* to = static_cast<char*>(out.data) + tile.x_id(tile.half() * tile.kHalfSide) * stride +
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
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const StoreEpilogue<T>& epilogue) {
  const Curvature<T> curv = tile.curvature();
  store_entries<GapTerms<T>>(tile, epilogue.out, [&](const auto& entries, int k) {
    const Fast<T> gap = entries.terms[k].gap;
    return where(epilogue.value == PairValue::kDistance, curv.distance(gap), curv.inner(gap));
  });
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const ScoreEpilogue<T>& epilogue) {
  store_entries<AngleTerms<T>>(tile, epilogue.out, [&](const auto& entries, int k) {
    return epilogue.entry(entries.x[k], entries.y, entries.terms[k]);
  });
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const TopKEpilogue<T>& epilogue) {
  const Curvature<T> curv = tile.curvature();
  tile.template for_each_batch<GapTerms<T>>([&](const auto& entries) {
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      // No bound admits a NaN.
      const T key = T(epilogue.key(curv.distance(Fast<T>(entries.terms[k].gap))));
      tile.at(entries.i + k, entries.j) = entries.valid[k] ? key : T(NAN);
    }
  });
  __syncthreads();

  const int i = thread_index();
  if (i >= tile.rows) return;
  const Heap<T> heap = epilogue.heap(blockIdx.x, tile.x_id(i));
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
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const SoftminEpilogue<T>& epilogue) {
  using N = Fast<T>;
  const Curvature<T> curv = tile.curvature();
  const auto& targets = tile.per_row([&](int i) {
    const int64_t j = target_of(epilogue.options, tile.x_id(i), tile.row(i)) - tile.column(0);
    return j >= 0 && j < tile.columns ? static_cast<int>(j) : -1;
  });
  tile.template for_each_batch<GapTerms<T>>([&](const auto& entries) {
    T expm1_dists[kBatch];
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      const bool counts = entries.valid[k] & (targets[entries.i + k] != entries.j);
      expm1_dists[k] = T(where(counts, curv.expm1_dist(N(entries.terms[k].gap)), N(kSkipped)));
    }
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) tile.at(entries.i + k, entries.j) = expm1_dists[k];
  });
  __syncthreads();

  const N sharpness = curv.inverse_root / positive_value(epilogue.options.temperature);
  const int first = tile.half() * tile.kHalfSide;
  const auto fold = [&](const Planes<Softmin, T>& states, int64_t split, int64_t row_id, int count,
                        const auto& read) {
    const int64_t index = (2 * split + tile.half()) * tile.operands.x.side.total_rows + row_id;
    Softmin<N> state = states.get(index, [](const T* at) { return N(*at); });
    LF_KEEP_LOOP
    for (int at = first; at < min(count, first + tile.kHalfSide); at += kWarp) {
      T expm1_dists[kWarp];
      read(at, expm1_dists);
      state.template add_all<kWarp>(kWarp, sharpness, [&](int k) { return N(expm1_dists[k]); });
    }
    states.set(index, state, [](N value, T* at) { *at = T(value); });
  };
  const int own = tile.own();
  if (own < tile.rows) {
    fold(epilogue.rows, blockIdx.x, tile.x_id(own), tile.columns,
         [&](int j, T(&expm1_dists)[kWarp]) { tile.read_row(own, j, expm1_dists); });
  }
  if (own < tile.columns && epilogue.options.symmetric) {
    fold(epilogue.columns, blockIdx.y, tile.y_id(own), tile.rows,
         [&](int i, T(&expm1_dists)[kWarp]) {
           LF_UNROLL
           for (int k = 0; k < kWarp; ++k) {
             expm1_dists[k] = where(i + k < tile.rows, tile.at(i + k, own), T(kSkipped));
           }
         });
  }
}

// A warp merges a row's splits in `split_states` into `epilogue`, adds the target's own entry, and
// finalizes it.
template <class T, class Finalize>
__global__ void __launch_bounds__(kBlock, 1)
    finalize_softmaxes(PairOperands<T> operands, SoftminEpilogue<T> split_states,
                       SoftminEpilogue<T> epilogue, int64_t first, int64_t count,
                       Finalize finalize) {
  if (warp_in_grid() >= count) return;
  const int64_t row_id = first + warp_in_grid();
  const Side<T>& x = operands.x.side;
  const Side<T>& y = operands.y.side;
  const Curvature<T> curv(positive_value(operands.curv));
  const T sharpness = curv.inverse_root / positive_value(epilogue.options.temperature);
  const auto merge = [&](const Planes<Softmin, T>& splits, const Planes<Softmin, T>& merged) {
    Softmin<T> state{};
    for (int64_t at = lane_index() * x.total_rows + row_id; at < splits.size;
         at += kWarp * x.total_rows) {
      state.merge(splits.get(at), sharpness);
    }
    state.lower(min_across(state.sum == 0 ? T(kSkipped) : state.nearest), sharpness);
    state = sum_across(state);
    if (lane_index() == 0) merged.set(row_id, state);
  };
  merge(split_states.rows, epilogue.rows);
  if (epilogue.options.symmetric) merge(split_states.columns, epilogue.columns);

  const int64_t batch = row_id / x.count;
  const int64_t row = row_id - batch * x.count;
  const int64_t target = target_of(epilogue.options, row_id, row);
  const bool has_target = lane_index() == 0 && target >= 0 && target < y.count;
  const T angular = exact_angular(operands, batch, row, target, has_target);
  if (has_target) {
    const GapTerms<T> terms(x.polar(row_id), y.polar(batch * y.count + target), angular);
    epilogue.target_expm1_dist[row_id] = curv.expm1_dist(terms.gap);
  }
  if (lane_index() == 0) finalize(Element<T>{row_id});
}

// As many blocks to a multiprocessor as fit without spilling registers.
template <class T, class Epilogue, Products From>
constexpr int resident_tiles() {
  if (From == Products::kTensorCores || !kSingle<T>) return 2;
  return std::is_same_v<Epilogue, BackwardEpilogue<T, SoftmaxWeights<T, false>>> ? 4 : 3;
}

template <class T, class Epilogue, Products From>
__global__ void __launch_bounds__(Tile<T, From>::kThreads, resident_tiles<T, Epilogue, From>())
    walk_panel(PairOperands<T> operands, Panel<T> panel, T threshold, Epilogue epilogue) {
  constexpr int kSide = tile_side(From);
  for (int top = kSide * blockIdx.y; top < panel.rows; top += kSide * gridDim.y) {
    for (int left = kSide * blockIdx.x; left < panel.columns; left += kSide * gridDim.x) {
      finish_tile(Tile<T, From>(operands, panel, threshold, top, left), epilogue);
      __syncthreads();
    }
  }
}

}  // namespace lf::inline LF_TARGET

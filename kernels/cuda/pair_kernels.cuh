// What each forward job of the pair engine does with a tile on the GPU, and the kernel that walks a
// panel.
//
// A block's x index is its slot in the rows' partial results, and its y index in the columns'.
#pragma once

#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/pair_pulls.cuh"

namespace lf::inline LF_TARGET {

struct Nothing {
  __device__ void operator()(int /*line*/) const {}
};

template <class T>
__device__ __forceinline__ void store_entry(T value, const Destination& out, int64_t at) {
  with_format<T, true>(out.data, out.format, [&](auto* data) { store_rounded(value, data + at); });
}

template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const StoreJob<T>& job, double&) {
  tile.for_each_entry(NoColumn{}, [&](const TileEntry<T>& entry) {
    if (!entry.valid) return;
    const T value = job.value == PairValue::kDistance ? tile.curv.distance(entry.gap)
                                                      : tile.curv.inner(entry.gap);
    store_entry(value, job.out, tile.in_matrix(entry.i, entry.j));
  });
}

template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const AngleJob<T>& job, double&) {
  tile.for_each_product([&](TileEntry<T>& entry, const PairTerms<T>& pair, T product) {
    const AngleTerms<T> terms = tile.entries().angle_terms(entry, pair, product);
    if (!entry.valid) return;
    store_entry(job.entry(entry.x, entry.y, terms), job.out, tile.in_matrix(entry.i, entry.j));
  });
}

template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const SelectJob<T>& job, double&) {
  tile.for_each_entry(NoColumn{}, [&](const TileEntry<T>& entry) {
    if (entry.valid) tile.set(entry.i, entry.j, job.key(tile.curv.distance(entry.gap)));
  });
  tile.for_each_line(
      [&](int i) {
        const Heap<T> heap = job.heap(blockIdx.x, tile.x_line(i));
        T bound = heap.bound();
        for (int j = 0; j < tile.columns; ++j) {
          if (tile.get(i, j) > bound) continue;
          heap.offer({tile.get(i, j), tile.column(j)});
          bound = heap.bound();
        }
      },
      Nothing{});
}

template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const SoftminJob<T>& job,
                                            double&) {
  const auto& targets =
      tile.per_row([&](int i) { return target_of(job.contrast, tile.x_line(i), tile.row(i)); });
  const auto target = [&](int i) { return targets[i]; };
  tile.for_each_entry(target, [&](const TileEntry<T>& entry) {
    if (!entry.valid) return;
    const T growth = tile.curv.growth(entry.gap);
    const bool is_target = entry.redone && target(entry.i) == entry.column;
    if (is_target) job.target_growth[tile.x_line(entry.i)] = growth;
    tile.set(entry.i, entry.j, is_target ? T(kSkipped) : growth);
  });

  const T sharpness = tile.curv.inverse_root / positive_value(job.contrast.temperature);
  const int64_t lines = tile.operands.x.side.lines;
  const auto fold = [&](const Planes<Softmin, T>& states, int64_t at, int count, const auto& read) {
    Softmin<T> state = states.get(at);
    state.add_all(count, sharpness, read);
    states.set(at, state);
  };
  tile.for_each_line(
      [&](int i) {
        fold(job.rows, blockIdx.x * lines + tile.x_line(i), tile.columns,
             [&](int j) { return tile.get(i, j); });
      },
      [&](int j) {
        if (!job.contrast.symmetric) return;
        fold(job.columns, blockIdx.y * lines + tile.y_line(j), tile.rows,
             [&](int i) { return tile.get(i, j); });
      });
}

// As many blocks to a multiprocessor as fit without spilling registers.
template <class T, class Job, bool FromPanel>
constexpr int resident_tiles() {
  constexpr bool kReadsMatrix = requires(Job job) { job.weights.upstream; };
  constexpr bool kPullsAngles = std::is_same_v<Job, PullJob<T, AngleWeights<T>>>;
  if (!kSingle<T>) return 1;
  return FromPanel ? 3 - kPullsAngles : 2 - kReadsMatrix;
}
template <class T, class Job, bool FromPanel>
inline constexpr int kResidentTiles = resident_tiles<T, Job, FromPanel>();

template <class T, class Job, bool FromPanel>
__global__ void __launch_bounds__(kBlock, kResidentTiles<T, Job, FromPanel>)
    walk_panel(PairOperands<T> operands, Panel<T> panel, T threshold, Job job) {
  __shared__ typename Tile<T>::Values values;
  __shared__ typename Tile<T>::Polars polars;
  Tile<T> tile{operands,
               panel,
               values,
               polars,
               Curvature<T>(positive_value(operands.curv)),
               threshold,
               panel.first_batch + blockIdx.z,
               0,
               0,
               0,
               0};
  double bend = 0;
  for (tile.top = int64_t{kTile} * blockIdx.y; tile.top < panel.rows;
       tile.top += int64_t{kTile} * gridDim.y) {
    tile.rows = static_cast<int>(least(kTile, panel.rows - tile.top));
    for (tile.left = int64_t{kTile} * blockIdx.x; tile.left < panel.columns;
         tile.left += int64_t{kTile} * gridDim.x) {
      tile.columns = static_cast<int>(least(kTile, panel.columns - tile.left));
      tile.template load<FromPanel>();
      finish_tile(tile, job, bend);
      __syncthreads();
    }
  }
  if constexpr (requires { job.bends; }) {
    if (!job.bends) return;
    bend = sum_block<kBlock>(bend);
    const int64_t block = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    if (thread_index() == 0) job.bends[block] += bend;
  }
}

}  // namespace lf::inline LF_TARGET

// What each job of the pair engine does with a tile on the GPU, and the kernel that walks a panel.
//
// A block's x index is its slot in the rows' partial results, and its y index in the columns'.
#pragma once

#include "kernels/cuda/pair_tile.cuh"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

struct NoColumn {
  __device__ int64_t operator()(int /*row*/) const { return -1; }
};

struct Nothing {
  __device__ void operator()(int /*line*/) const {}
};

template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const StoreJob<T>& job, double&) {
  tile.for_each_entry(NoColumn{}, [&](const TileEntry<T>& entry) {
    if (!entry.valid) return;
    job.out[tile.in_matrix(entry.i, entry.j)] = job.value == PairValue::kDistance
                                                    ? tile.curv.distance(entry.gap)
                                                    : tile.curv.inner(entry.gap);
  });
}

template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const AngleJob<T>& job, double&) {
  tile.for_each_product([&](TileEntry<T>& entry, const PairTerms<T>& pair, T product) {
    AngleTerms<T> terms(entry.x, entry.y, pair.scale - product);
    entry.redone = entry.valid && terms.cancelled(pair.scale, tile.threshold);
    const T exact = tile.entries().exact_angular(entry, terms.flipped());
    if (entry.redone) terms.redo(exact);
    if (entry.valid) job.out[tile.in_matrix(entry.i, entry.j)] = terms.angle(entry.x, entry.y);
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
  const auto target = [&](int i) { return targets.get(i); };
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

// A panel's pulls. Redone entries would cancel in the matrix products, so they are 0 there and are
// kept in `close`, marked by one 64-bit word for each line of each tile.
template <class T>
struct PullPanel {
  T* pulls = nullptr;  // or `planes`, on the tensor-core path
  SplitPlanes planes{};
  T* close = nullptr;
  std::uint64_t* row_marks = nullptr;     // (batches, rows, tiles across)
  std::uint64_t* column_marks = nullptr;  // (batches, columns, tiles down)
};

template <class T, class Weights>
struct PullJob {
  Weights weights;
  PullPanel<T> out;
  LineSums<T> x;
  LineSums<T> y;
  double* bends;  // one per block; null if curvature needs no gradient
};

template <class T, class Weights>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const PullJob<T, Weights>& job,
                                            double& bend) {
  __shared__ SharedArray<unsigned, 2 * kTile> marks;
  const auto& weights =
      tile.per_row([&](int i) { return job.weights.row(tile.batch, tile.row(i), tile.curv); });
  T tile_bend = 0;
  tile.for_each_entry(NoColumn{}, [&](const TileEntry<T>& entry) {
    const unsigned redone = __ballot_sync(kAllLanes, entry.redone);
    if (lane_index() == 0) marks.set(2 * entry.i + entry.j / kWarp, redone);
    if (!entry.valid) return;
    const T sinh_length = tile.curv.sinh_length(entry.gap);
    const T distance = job.bends ? tile.curv.distance(entry.gap, sinh_length) : T(0);
    const T weight = weights.get(entry.i).weight(ColumnCursor<T>{entry.column},
                                                 tile.curv.growth(entry.gap, sinh_length));
    const Pull<T> pull = pull_of<Weights::kValue>(tile.curv, entry.x, entry.y, entry.gap,
                                                  sinh_length, distance, weight);
    tile_bend += pull.bend;
    tile.set(entry.i, entry.j, pull.pull);
    const int64_t at = tile.in_panel(entry.i, entry.j);
    const T far = entry.redone ? T(0) : pull.pull;
    if (entry.redone) job.out.close[at] = pull.pull;
    if (job.out.pulls) {
      job.out.pulls[at] = far;
    } else {
      job.out.planes.set(at, float(far));
    }
  });
  bend += tile_bend;

  // The slope is odd, so a column sums it with the sides swapped.
  const auto sum_line = [&](const LineSums<T>& sums, int64_t at, const Polar<T>& polar, int count,
                            std::uint64_t redone, const auto& read, const auto& other) {
    T angular = 0;
    T radial = 0;
    for (int k = 0; k < count; ++k) {
      const T pull = read(k);
      const Polar<T> across = other(k);
      angular += (redone >> k & 1) != 0 ? T(0) : pull * across[kNorm];
      radial += pull == 0 ? T(0) : pull * PairTerms<T>(polar, across).slope;
    }
    sums.angular[at] += angular;
    sums.radial[at] += radial;
  };
  const Panel<T>& panel = tile.panel;
  const Side<T>& x = tile.operands.x.side;
  const Side<T>& y = tile.operands.y.side;
  const int64_t batch = tile.batch - panel.first_batch;
  tile.for_each_line(
      [&](int i) {
        if (!job.x.angular) return;
        const std::uint64_t redone = marks.get(2 * i) | std::uint64_t{marks.get(2 * i + 1)}
                                                            << kWarp;
        job.out.row_marks[(batch * panel.rows + tile.top + i) * ceil_div(panel.columns, kTile) +
                          tile.left / kTile] = redone;
        sum_line(
            job.x, blockIdx.x * x.lines + tile.x_line(i), tile.x_polar(i), tile.columns, redone,
            [&](int j) { return tile.get(i, j); }, [&](int j) { return tile.y_polar(j); });
      },
      [&](int j) {
        if (!job.y.angular) return;
        std::uint64_t redone = 0;
        for (int i = 0; i < tile.rows; ++i) {
          redone |= std::uint64_t{marks.get(2 * i + j / kWarp) >> (j % kWarp) & 1U} << i;
        }
        job.out.column_marks[(batch * panel.columns + tile.left + j) * ceil_div(panel.rows, kTile) +
                             tile.top / kTile] = redone;
        sum_line(
            job.y, blockIdx.y * y.lines + tile.y_line(j), tile.y_polar(j), tile.rows, redone,
            [&](int i) { return tile.get(i, j); }, [&](int i) { return tile.x_polar(i); });
      });
}

// As many blocks to a multiprocessor as fit without spilling registers.
template <class T, class Job, bool FromPanel>
constexpr int resident_tiles() {
  constexpr bool kReadsMatrix = requires(Job job) { job.weights.upstream; };
  if (!kSingle<T>) return 1;
  return FromPanel ? 3 : 2 - kReadsMatrix;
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

// Adds the pulls of a panel's redone entries along their chords. A warp owns a row of x, or of y.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    pull_along_chords(PairOperands<T> operands, Panel<T> panel, PullPanel<T> pulls, T* x_products,
                      T* y_products) {
  const int64_t x_warps = x_products ? panel.batches * panel.rows : 0;
  const int64_t y_warps = y_products ? panel.batches * panel.columns : 0;
  const bool is_x = warp_in_grid() < x_warps;
  const int64_t index = warp_in_grid() - (is_x ? 0 : x_warps);
  if (!is_x && index >= y_warps) return;

  const int64_t count = is_x ? panel.rows : panel.columns;
  const int64_t words = ceil_div(is_x ? panel.columns : panel.rows, kTile);
  const std::uint64_t* marks = (is_x ? pulls.row_marks : pulls.column_marks) + index * words;
  T* const products = (is_x ? x_products : y_products) + index * operands.stride;
  const int64_t local_batch = index / count;
  const int64_t own = index - local_batch * count;
  const int64_t batch = panel.first_batch + local_batch;
  const Side<T>& x = operands.x.side;
  const Side<T>& y = operands.y.side;

  const auto pull_towards = [&](int64_t other) {
    const int64_t i = is_x ? own : other;
    const int64_t j = is_x ? other : own;
    const T pull = pulls.close[(local_batch * panel.rows + i) * panel.stride + j];
    if (pull == 0) return;
    const int64_t row = panel.first_row + i;
    const int64_t column = panel.first_column + j;
    const Chord<T> chord(x.norm[batch * x.count + row], y.norm[batch * y.count + column],
                         positive_value(operands.curv));
    const T scale = is_x ? -pull * chord.inverse : pull;
    const T* x_row = row_at(x.source, batch, row);
    const T* y_row = row_at(y.source, batch, column);
    for (int64_t at = lane_index(); at < operands.dim; at += kWarp) {
      products[at] = fma(scale, chord.element(x_row[at], y_row[at]), products[at]);
    }
  };
  for (int64_t first = 0; first < words; first += kWarp) {
    const bool marked = first + lane_index() < words && marks[first + lane_index()] != 0;
    for (unsigned busy = __ballot_sync(kAllLanes, marked); busy != 0; busy &= busy - 1) {
      const int64_t word = first + __ffs(static_cast<int>(busy)) - 1;
      for (std::uint64_t bits = marks[word]; bits != 0; bits &= bits - 1) {
        pull_towards(word * kTile + __ffsll(static_cast<long long>(bits)) - 1);
      }
    }
  }
}

}  // namespace lf::inline LF_TARGET

// What the backward pass of the pair engine does with a tile on the GPU.
#pragma once

#include "kernels/cuda/pair_tile.cuh"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

// A panel's pulls. Redone entries would cancel in the matrix products, so they are 0 there and are
// kept in `close`, marked by one 64-bit word for each line of each tile.
template <class T>
struct PullPanel {
  T* pulls = nullptr;  // or `planes`, on the tensor-core path
  SplitPlanes planes{};
  T* close = nullptr;
  bool* flipped = nullptr;  // beside `close`, for angles: whether the chord turns y round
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

// A tile's pulls on their way to the panel and to the lines' sums.
template <class T, class Weights>
struct TilePulls {
  using Marks = unsigned[2 * kTile];  // a word for each half of a row
  const Tile<T>& tile;
  const PullJob<T, Weights>& job;
  Marks& marks;

  // By the whole warp.
  __device__ __forceinline__ void mark(const TileEntry<T>& entry) const {
    const unsigned redone = __ballot_sync(kAllLanes, entry.redone);
    if (lane_index() == 0) marks[2 * entry.i + entry.j / kWarp] = redone;
  }

  __device__ __forceinline__ void keep(const TileEntry<T>& entry, T pull) const {
    tile.set(entry.i, entry.j, pull);
    const int64_t at = tile.in_panel(entry.i, entry.j);
    const T far = entry.redone ? T(0) : pull;
    if (entry.redone) job.out.close[at] = pull;
    if (job.out.pulls) {
      job.out.pulls[at] = far;
    } else {
      job.out.planes.set(at, float(far));
    }
  }

  // A line's radial sum is known(whether it is a row, its index) plus each entry's
  // share(pull, the line's polar, the other line's).
  template <class Known, class Share>
  __device__ __forceinline__ void sum_lines(const Known& known, const Share& share) const {
    const auto sum_line = [&](const LineSums<T>& sums, int64_t at, const Polar<T>& polar, int count,
                              std::uint64_t redone, T radial, const auto& read, const auto& other) {
      T angular = 0;
      for (int k = 0; k < count; ++k) {
        const T pull = read(k);
        const Polar<T> across = other(k);
        angular += (redone >> k & 1) != 0 ? T(0) : pull * across[kNorm];
        radial += share(pull, polar, across);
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
          const std::uint64_t right = marks[2 * i + 1];
          const std::uint64_t redone = marks[2 * i] | right << kWarp;
          job.out.row_marks[(batch * panel.rows + tile.top + i) * ceil_div(panel.columns, kTile) +
                            tile.left / kTile] = redone;
          sum_line(
              job.x, blockIdx.x * x.lines + tile.x_line(i), tile.x_polar(i), tile.columns, redone,
              known(true, i), [&](int j) { return tile.get(i, j); },
              [&](int j) { return tile.y_polar(j); });
        },
        [&](int j) {
          if (!job.y.angular) return;
          std::uint64_t redone = 0;
          for (int i = 0; i < tile.rows; ++i) {
            redone |= std::uint64_t{marks[2 * i + j / kWarp] >> (j % kWarp) & 1U} << i;
          }
          job.out
              .column_marks[(batch * panel.columns + tile.left + j) * ceil_div(panel.rows, kTile) +
                            tile.top / kTile] = redone;
          sum_line(
              job.y, blockIdx.y * y.lines + tile.y_line(j), tile.y_polar(j), tile.rows, redone,
              known(false, j), [&](int i) { return tile.get(i, j); },
              [&](int i) { return tile.x_polar(i); });
        });
  }
};

template <class T, class Weights>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile, const PullJob<T, Weights>& job,
                                            double& bend) {
  __shared__ typename TilePulls<T, Weights>::Marks marks;
  const TilePulls<T, Weights> pulls{tile, job, marks};
  const auto& weights =
      tile.per_row([&](int i) { return job.weights.row(tile.batch, tile.row(i), tile.curv); });
  T tile_bend = 0;
  tile.for_each_entry(NoColumn{}, [&](const TileEntry<T>& entry) {
    pulls.mark(entry);
    if (!entry.valid) return;
    const T sinh_length = tile.curv.sinh_length(entry.gap);
    const T distance = job.bends ? tile.curv.distance(entry.gap, sinh_length) : T(0);
    const T weight = weights[entry.i].weight(ColumnCursor<T>{entry.column},
                                             tile.curv.growth(entry.gap, sinh_length));
    const Pull<T> pull = pull_of<Weights::kValue>(tile.curv, entry.x, entry.y, entry.gap,
                                                  sinh_length, distance, weight);
    tile_bend += pull.bend;
    pulls.keep(entry, pull.pull);
  });
  bend += tile_bend;
  // The slope is odd, so a column sums it with the sides swapped.
  pulls.sum_lines([](bool /*is_row*/, int /*line*/) { return T(0); },
                  [](T pull, const Polar<T>& own, const Polar<T>& other) {
                    return pull == 0 ? T(0) : pull * PairTerms<T>(own, other).slope;
                  });
}

// An angle's radial parts do not follow from its pull, so they are summed as they are found: a warp
// has half a row, and a thread a quarter of a column.
template <class T>
__device__ __forceinline__ void finish_tile(const Tile<T>& tile,
                                            const PullJob<T, AngleWeights<T>>& job, double& bend) {
  constexpr int kQuarters = kBlock / kTile;
  __shared__ typename TilePulls<T, AngleWeights<T>>::Marks marks;
  __shared__ T of_rows[2 * kTile];
  __shared__ T of_columns[kBlock];
  const TilePulls<T, AngleWeights<T>> pulls{tile, job, marks};
  T of_column = 0;
  T tile_bend = 0;
  tile.for_each_product([&](TileEntry<T>& entry, const PairTerms<T>& pair, T product) {
    const T weight = entry.valid ? ColumnCursor<T>{entry.column}.load(
                                       stored_row<T>(job.weights.upstream, tile.batch, entry.row))
                                 : T(0);
    const AngleTerms<T> terms = tile.entries().angle_terms(entry, pair, product);
    const bool flipped = entry.redone && terms.flipped();
    const Pull<T> pull = job.weights.pull(tile.curv, entry.x, entry.y, terms, flipped, weight);
    pulls.mark(entry);
    const T of_row = sum_across(pull.radial_x);
    if (lane_index() == 0) of_rows[2 * entry.i + entry.j / kWarp] = of_row;
    of_column += pull.radial_y;
    tile_bend += pull.bend;
    if (entry.valid) pulls.keep(entry, pull.pull);
    if (entry.redone) job.out.flipped[tile.in_panel(entry.i, entry.j)] = flipped;
  });
  of_columns[thread_index()] = of_column;
  bend += tile_bend;
  pulls.sum_lines(
      [&](bool is_row, int line) {
        if (is_row) return of_rows[2 * line] + of_rows[2 * line + 1];
        T sum = 0;
        for (int k = 0; k < kQuarters; ++k) sum += of_columns[k * kTile + line];
        return sum;
      },
      [](T /*pull*/, const Polar<T>& /*own*/, const Polar<T>& /*other*/) { return T(0); });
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
    const int64_t entry = (local_batch * panel.rows + i) * panel.stride + j;
    const T pull = pulls.close[entry];
    if (pull == 0) return;
    const int64_t row = panel.first_row + i;
    const int64_t column = panel.first_column + j;
    const Chord<T> chord(x.norm[batch * x.count + row], y.norm[batch * y.count + column],
                         positive_value(operands.curv), pulls.flipped && pulls.flipped[entry]);
    const T scale = -pull * (is_x ? chord.of_x() : chord.of_y());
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

// What the backward pass of the pair engine does with a tile on the GPU.
#pragma once

#include "kernels/cuda/pair_tile.cuh"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

// A bit for each entry of a panel, in words along its rows or along its columns.
struct Marks {
  unsigned* data = nullptr;  // (batches, lines, words)
  int lines = 0;
  int words = 0;

  __device__ unsigned* of(int64_t batch, int line) const {
    return data + (batch * lines + line) * words;
  }
};

// A panel's pulls. Redone entries would cancel in the matrix products, so they are 0 there, and are
// marked and kept in `close`.
template <class T>
struct PullPanel {
  T* pulls = nullptr;  // or `planes`, on the tensor-core path
  SplitPlanes planes{};
  T* close = nullptr;
  bool* flipped = nullptr;  // beside `close`, for angles: whether the chord turns y round
  Marks rows{};
  Marks columns{};
};

template <class T, class Weights>
struct PullJob {
  Weights weights;
  PullPanel<T> out;
  LineSums<T> x;
  LineSums<T> y;  // two slots for each row of blocks
  double* bends;  // one per block; null if curvature needs no gradient
};

template <class T, Products From, class Terms>
__device__ __forceinline__ void keep_close(const Tile<T, From>& tile, const PullPanel<T>& out,
                                           const EntryBatch<T, Terms>& entries,
                                           const Pull<T> (&pulls)[kBatch]) {
  const int row = tile.top + entries.i;
  const int column = tile.left + entries.j;
  unsigned own = 0;
  LF_UNROLL
  for (int k = 0; k < kBatch; ++k) {
    const unsigned lanes = __ballot_sync(kAllLanes, entries.redone[k]);
    if (lanes != 0 && lane_index() == 0) out.rows.of(blockIdx.z, row + k)[column / kWarp] = lanes;
    if (!entries.redone[k]) continue;
    own |= 1U << k;
    const int64_t at = tile.in_panel(entries.i + k, entries.j);
    out.close[at] = pulls[k].pull;
    if (out.flipped) out.flipped[at] = entries.terms[k].flipped();
  }
  if (own != 0) out.columns.of(blockIdx.z, column)[row / kWarp] |= own << row % kWarp;
}

// Sends pull_at(entries, k) of each entry to the panel and to the lines' sums.
template <class Terms, bool Bends, class T, Products From, class Weights, class F>
__device__ __forceinline__ void pull_tile(const Tile<T, From>& tile, const PullJob<T, Weights>& job,
                                          const F& pull_at) {
  T column_angular = 0;
  T column_radial = 0;
  T bend = 0;
  auto at = static_cast<int>(tile.in_panel(tile.half() * tile.kHalfSide, tile.own()));
  tile.template for_each_batch<Terms>([&](const EntryBatch<T, Terms>& entries) {
    Pull<T> pulls[kBatch];
    T far[kBatch];
    T of_rows[2 * kBatch];
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      pulls[k] = pull_at(entries, k);
      far[k] = entries.redone[k] ? T(0) : pulls[k].pull;
      of_rows[2 * k] = far[k] * entries.y[kNorm];
      of_rows[2 * k + 1] = pulls[k].radial_x;
      column_angular = fma(far[k], entries.x[k][kNorm], column_angular);
      column_radial += pulls[k].radial_y;
      if constexpr (Bends) bend += pulls[k].bend;
    }
    if (entries.any_redone) keep_close(tile, job.out, entries, pulls);
    if (!kSingle<T> || (From == Products::kPanel && job.out.pulls)) {
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (entries.valid[k]) job.out.pulls[at + k * tile.panel.stride] = far[k];
      }
    } else {
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        job.out.planes.set(at + k * tile.panel.stride, float(far[k]), entries.valid[k]);
      }
    }
    at += kBatch * tile.panel.stride;

    // The warp leaves its part of each row's two sums where the row's products were.
    const T sum = sum_each_across(of_rows);
    const int which = lane_index() / (kWarp / (2 * kBatch));
    __syncwarp();
    if (lane_index() % (kWarp / (2 * kBatch)) == 0) {
      tile.at(entries.i + which / 2, entries.j - lane_index() + which % 2) = sum;
    }
  });
  __syncthreads();

  const int own = tile.own();
  if (job.y.angular && own < tile.columns) {
    const int64_t slot = 2 * blockIdx.y + tile.half();
    job.y.add(slot * tile.operands.y.side.lines + tile.y_line(own), column_angular, column_radial);
  }
  if (job.x.angular && thread_index() < tile.rows) {
    T angular = 0;
    T radial = 0;
    for (int j = 0; j < tile.columns; j += kWarp) {
      angular += tile.at(own, j);
      radial += tile.at(own, j + 1);
    }
    job.x.add(blockIdx.x * tile.operands.x.side.lines + tile.x_line(own), angular, radial);
  }
  if (!Bends || !job.bends) return;
  const double total = sum_block<Tile<T, From>::kThreads>(double{bend});
  const int64_t block = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (thread_index() == 0) job.bends[block] += total;
}

template <class T, Products From, class Weights>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const PullJob<T, Weights>& job) {
  const Curvature<T> curv = tile.curvature();
  const auto& rows =
      tile.per_row([&](int i) { return job.weights.row(tile.batch, tile.row(i), curv); });
  const ColumnCursor<T> cursor{tile.column(min(tile.own(), tile.columns - 1))};
  const auto column = job.weights.column(tile.batch, cursor);
  const auto pull_in = [&]<class N>(N /*type*/) {
    return [&](const auto& entries, int k) {
      const Fast<T> growth = curv.growth(Fast<T>(entries.terms[k].gap));
      const Fast<T> weight = rows[entries.i + k].weight(cursor, column, growth);
      const N gap = entries.terms[k].gap;
      const N sinh_length = curv.sinh_length(gap);
      const Pull<N> found = pull_of<Weights::kValue>(
          curv, entries.x[k].template as<N>(), entries.y.template as<N>(), gap, sinh_length,
          curv.distance(gap, sinh_length), N(choose(entries.valid[k], T(weight), T(0))));
      return Pull<T>{T(found.pull), T(found.radial_x), T(found.radial_y), T(found.bend)};
    };
  };
  // The terms of the curvature's gradient can cancel, so they get correctly rounded functions.
  if (job.bends) {
    pull_tile<GapTerms<T>, true>(tile, job, pull_in(T()));
  } else {
    pull_tile<GapTerms<T>, false>(tile, job, pull_in(Fast<T>()));
  }
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const PullJob<T, AngleWeights<T>>& job) {
  const Curvature<T> curv = tile.curvature();
  const ColumnCursor<T> cursor{tile.column(tile.own())};
  pull_tile<AngleTerms<T>, true>(tile, job, [&](const auto& entries, int k) {
    const StoredRow row = stored_row<T>(job.weights.upstream, tile.batch, tile.row(entries.i + k));
    return job.weights.pull(curv, entries.x[k], entries.y, entries.terms[k],
                            entries.redone[k] && entries.terms[k].flipped(),
                            entries.valid[k] ? cursor.load(row) : T(0));
  });
}

// The components that a lane of pull_along_chords holds at a time.
inline constexpr int kChordItems = 8;

// Adds the pulls of a panel's redone entries along their chords, and clears their marks. A warp
// owns a row of x, or of y.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    pull_along_chords(PairOperands<T> operands, Panel<T> panel, PullPanel<T> pulls, T* x_products,
                      T* y_products) {
  const int64_t x_warps = x_products ? panel.batches * panel.rows : 0;
  const int64_t y_warps = y_products ? panel.batches * panel.columns : 0;
  const bool is_x = warp_in_grid() < x_warps;
  const int64_t index = warp_in_grid() - (is_x ? 0 : x_warps);
  if (!is_x && index >= y_warps) return;

  const Side<T> own = is_x ? operands.x.side : operands.y.side;
  const Side<T> other = is_x ? operands.y.side : operands.x.side;
  const Marks marks = is_x ? pulls.rows : pulls.columns;
  const int count = is_x ? panel.rows : panel.columns;
  const int local_batch = static_cast<int>(index) / count;
  const int line = static_cast<int>(index) % count;
  const int64_t batch = panel.first_batch + local_batch;
  const int64_t row = (is_x ? panel.first_row : panel.first_column) + line;
  const int64_t first_partner = is_x ? panel.first_column : panel.first_row;
  T* const products = (is_x ? x_products : y_products) + index * operands.stride;

  // Each lane prepares the chord of one marked entry of a word, and then the warp takes them in
  // turn.
  const auto pull_word = [&](int word, unsigned bits, int first) {
    const int partner = word * kWarp + lane_index();
    const int64_t entry =
        (int64_t{local_batch} * panel.rows + (is_x ? line : partner)) * panel.stride +
        (is_x ? partner : line);
    const T pull = (bits >> lane_index() & 1) != 0 ? pulls.close[entry] : T(0);
    const Chord<T> chord(pull != 0 ? other.norm[batch * other.count + first_partner + partner] : 1,
                         own.norm[batch * own.count + row], positive_value(operands.curv),
                         pull != 0 && pulls.flipped && pulls.flipped[entry]);
    const auto read = [&](const T* from, T(&to)[kChordItems]) {
      LF_UNROLL
      for (int k = 0; k < kChordItems; ++k) {
        to[k] = first + k * kWarp < operands.dim ? from[first + k * kWarp] : T(0);
      }
    };
    T elements[kChordItems];
    T sums[kChordItems];
    read(row_at(own.source, batch, row), elements);
    read(products, sums);
    for_each_bit(__ballot_sync(kAllLanes, pull != 0), [&](int lane) {
      T across[kChordItems];
      read(row_at(other.source, batch, first_partner + word * kWarp + lane), across);
      const T scale = from_lane(-pull * chord.of_y(), lane);
      const T high = from_lane(chord.high, lane);
      const T low = from_lane(chord.low, lane);
      LF_UNROLL
      for (int k = 0; k < kChordItems; ++k) {
        sums[k] = fma(scale, chord_element(high, low, across[k], elements[k]), sums[k]);
      }
    });
    LF_UNROLL
    for (int k = 0; k < kChordItems; ++k) {
      if (first + k * kWarp < operands.dim) products[first + k * kWarp] = sums[k];
    }
  };
  for (int first_word = 0; first_word < marks.words; first_word += kWarp) {
    const int word = first_word + lane_index();
    const unsigned bits = word < marks.words ? marks.of(local_batch, line)[word] : 0;
    if (bits != 0) marks.of(local_batch, line)[word] = 0;
    for_each_bit(__ballot_sync(kAllLanes, bits != 0), [&](int lane) {
      for (int first = 0; first < operands.dim; first += kChordItems * kWarp) {
        pull_word(first_word + lane, from_lane(bits, lane), first + lane_index());
      }
    });
  }
}

}  // namespace lf::inline LF_TARGET

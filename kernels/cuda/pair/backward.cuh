// What the backward pass of the pair engine does with a tile on the GPU.
#pragma once

#include "kernels/cuda/pair/tile.cuh"
#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

// A bit for each entry of a panel, in words along its rows or along its columns.
struct Marks {
  unsigned* data = nullptr;  // (batches, rows, words)
  int total_rows = 0;
  int words = 0;

  __device__ unsigned* of(int64_t batch, int row_id) const {
    return data + (batch * total_rows + row_id) * words;
  }
};

// A panel's gradients. Recomputed entries would cancel in the matrix products, so they are 0 there,
// and are marked and kept in `recomputed`.
template <class T>
struct GradPanel {
  T* entry_grads = nullptr;  // or `planes`, on the tensor-core path
  HighLowPlanes planes{};
  T* recomputed = nullptr;
  bool* flipped = nullptr;  // beside `recomputed`, for angles: whether the chord turns y round
  Marks rows{};
  Marks columns{};
};

template <class T, class Weights>
struct BackwardEpilogue {
  Weights weights;
  GradPanel<T> out;
  SplitSums<T> x;
  SplitSums<T> y;          // two splits for each row of blocks
  double* grad_curv_sums;  // one per block; null if curvature needs no gradient
};

template <class T, Products From, class Terms>
__device__ __forceinline__ void keep_recomputed(const Tile<T, From>& tile, const GradPanel<T>& out,
                                                const EntryBatch<T, Terms>& entries,
                                                const EntryGrad<T> (&entry_grads)[kBatch]) {
  const int row = tile.top + entries.i;
  const int column = tile.left + entries.j;
  unsigned own = 0;
  LF_UNROLL
  for (int k = 0; k < kBatch; ++k) {
    const unsigned lanes = __ballot_sync(kAllLanes, entries.recomputed[k]);
    if (lanes != 0 && lane_index() == 0) out.rows.of(blockIdx.z, row + k)[column / kWarp] = lanes;
    if (!entries.recomputed[k]) continue;
    own |= 1U << k;
    const int64_t at = tile.in_panel(entries.i + k, entries.j);
    out.recomputed[at] = entry_grads[k].angular;
    if (out.flipped) out.flipped[at] = entries.terms[k].flipped();
  }
  if (own != 0) out.columns.of(blockIdx.z, column)[row / kWarp] |= own << row % kWarp;
}

// Sends grad_at(entries, k) of each entry to the panel and to the rows' sums.
template <class Terms, bool NeedsGradCurv, class T, Products From, class Weights, class F>
__device__ __forceinline__ void backward_tile(const Tile<T, From>& tile,
                                              const BackwardEpilogue<T, Weights>& epilogue,
                                              const F& grad_at) {
  T column_angular = 0;
  T column_radial = 0;
  T grad_curv = 0;
  auto at = static_cast<int>(tile.in_panel(tile.half() * tile.kHalfSide, tile.own()));
  tile.template for_each_batch<Terms>([&](const EntryBatch<T, Terms>& entries) {
    EntryGrad<T> entry_grads[kBatch];
    T far[kBatch];
    T row_sums[2 * kBatch];
    LF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      entry_grads[k] = grad_at(entries, k);
      far[k] = entries.recomputed[k] ? T(0) : entry_grads[k].angular;
      row_sums[2 * k] = far[k] * entries.y[kNorm];
      row_sums[2 * k + 1] = entry_grads[k].radial_x;
      column_angular = fma(far[k], entries.x[k][kNorm], column_angular);
      column_radial += entry_grads[k].radial_y;
      if constexpr (NeedsGradCurv) grad_curv += entry_grads[k].log_curv;
    }
    if (entries.any_recomputed) keep_recomputed(tile, epilogue.out, entries, entry_grads);
    if (!kSingle<T> || (From == Products::kPanel && epilogue.out.entry_grads)) {
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (entries.valid[k]) epilogue.out.entry_grads[at + k * tile.panel.stride] = far[k];
      }
    } else {
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        epilogue.out.planes.set(at + k * tile.panel.stride, float(far[k]), entries.valid[k]);
      }
    }
    at += kBatch * tile.panel.stride;

    // The warp leaves its part of each row's two sums where the row's products were.
    const T sum = sum_each_across(row_sums);
    const int which = lane_index() / (kWarp / (2 * kBatch));
    __syncwarp();
    if (lane_index() % (kWarp / (2 * kBatch)) == 0) {
      tile.at(entries.i + which / 2, entries.j - lane_index() + which % 2) = sum;
    }
  });
  __syncthreads();

  const int own = tile.own();
  if (epilogue.y.angular && own < tile.columns) {
    const int64_t split = 2 * blockIdx.y + tile.half();
    epilogue.y.add(split * tile.operands.y.side.total_rows + tile.y_id(own), column_angular,
                   column_radial);
  }
  if (epilogue.x.angular && thread_index() < tile.rows) {
    T angular = 0;
    T radial = 0;
    for (int j = 0; j < tile.columns; j += kWarp) {
      angular += tile.at(own, j);
      radial += tile.at(own, j + 1);
    }
    epilogue.x.add(blockIdx.x * tile.operands.x.side.total_rows + tile.x_id(own), angular, radial);
  }
  if (!NeedsGradCurv || !epilogue.grad_curv_sums) return;
  const double total = sum_block<Tile<T, From>::kThreads>(double{grad_curv});
  const int64_t block = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (thread_index() == 0) epilogue.grad_curv_sums[block] += total;
}

template <class T, Products From, class Weights>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const BackwardEpilogue<T, Weights>& epilogue) {
  const Curvature<T> curv = tile.curvature();
  const auto& rows =
      tile.per_row([&](int i) { return epilogue.weights.row(tile.batch, tile.row(i), curv); });
  const Element<T> accessor{tile.column(min(tile.own(), tile.columns - 1))};
  const auto column = epilogue.weights.column(tile.batch, accessor);
  const auto grad_in = [&]<class N>(N /*type*/) {
    return [&](const auto& entries, int k) {
      const Fast<T> expm1_dist = curv.expm1_dist(Fast<T>(entries.terms[k].gap));
      const Fast<T> weight = rows[entries.i + k].weight(accessor, column, expm1_dist);
      const N gap = entries.terms[k].gap;
      const N sinh_length = curv.sinh_length(gap);
      const EntryGrad<N> found = distance_grad<Weights::kValue == PairValue::kDistance>(
          curv, entries.x[k].template as<N>(), entries.y.template as<N>(), gap, sinh_length,
          curv.distance(gap, sinh_length), N(where(entries.valid[k], T(weight), T(0))));
      return EntryGrad<T>{T(found.angular), T(found.radial_x), T(found.radial_y),
                          T(found.log_curv)};
    };
  };
  // The terms of the curvature's gradient can cancel, so they get correctly rounded functions.
  if (epilogue.grad_curv_sums) {
    backward_tile<GapTerms<T>, true>(tile, epilogue, grad_in(T()));
  } else {
    backward_tile<GapTerms<T>, false>(tile, epilogue, grad_in(Fast<T>()));
  }
}

template <class T, Products From>
__device__ __forceinline__ void finish_tile(const Tile<T, From>& tile,
                                            const BackwardEpilogue<T, ScoreWeights<T>>& epilogue) {
  const Curvature<T> curv = tile.curvature();
  const Element<T> accessor{tile.column(tile.own())};
  backward_tile<AngleTerms<T>, true>(tile, epilogue, [&](const auto& entries, int k) {
    const auto row = epilogue.weights.row(tile.batch, tile.row(entries.i + k), curv);
    return epilogue.weights.entry_grad(curv, entries.x[k], entries.y, entries.terms[k],
                                       entries.recomputed[k] && entries.terms[k].flipped(),
                                       entries.valid[k] ? row.weight(accessor, {}, T(0)) : T(0));
  });
}

// The components that a lane of add_chord_grads holds at a time.
inline constexpr int kChordItems = 8;

// Adds the gradients of a panel's recomputed entries along their chords, and clears their marks. A
// warp owns a row of x, or of y.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    add_chord_grads(PairOperands<T> operands, Panel<T> panel, GradPanel<T> entry_grads,
                    T* x_products, T* y_products) {
  const int64_t x_warps = x_products ? panel.batches * panel.rows : 0;
  const int64_t y_warps = y_products ? panel.batches * panel.columns : 0;
  const bool is_x = warp_in_grid() < x_warps;
  const int64_t index = warp_in_grid() - (is_x ? 0 : x_warps);
  if (!is_x && index >= y_warps) return;

  const Side<T> own = is_x ? operands.x.side : operands.y.side;
  const Side<T> other = is_x ? operands.y.side : operands.x.side;
  const Marks marks = is_x ? entry_grads.rows : entry_grads.columns;
  const int count = is_x ? panel.rows : panel.columns;
  const int local_batch = static_cast<int>(index) / count;
  const int row_id = static_cast<int>(index) % count;
  const int64_t batch = panel.first_batch + local_batch;
  const int64_t row = (is_x ? panel.first_row : panel.first_column) + row_id;
  const int64_t first_partner = is_x ? panel.first_column : panel.first_row;
  T* const products = (is_x ? x_products : y_products) + index * operands.stride;

  // Each lane prepares the chord of one marked entry of a word, and the warp takes them in turn.
  const auto add_word = [&](int word, unsigned bits, int first) {
    const int partner = word * kWarp + lane_index();
    const int64_t entry =
        (int64_t{local_batch} * panel.rows + (is_x ? row_id : partner)) * panel.stride +
        (is_x ? partner : row_id);
    const T grad = (bits >> lane_index() & 1) != 0 ? entry_grads.recomputed[entry] : T(0);
    const Chord<T> chord(grad != 0 ? other.norm[batch * other.count + first_partner + partner] : 1,
                         own.norm[batch * own.count + row], positive_value(operands.curv),
                         grad != 0 && entry_grads.flipped && entry_grads.flipped[entry]);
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
    for_each_bit(__ballot_sync(kAllLanes, grad != 0), [&](int lane) {
      T across[kChordItems];
      read(row_at(other.source, batch, first_partner + word * kWarp + lane), across);
      const T scale = from_lane(-grad * chord.y_slope(), lane);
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
    const unsigned bits = word < marks.words ? marks.of(local_batch, row_id)[word] : 0;
    if (bits != 0) marks.of(local_batch, row_id)[word] = 0;
    for_each_bit(__ballot_sync(kAllLanes, bits != 0), [&](int lane) {
      for (int first = 0; first < operands.dim; first += kChordItems * kWarp) {
        add_word(first_word + lane, from_lane(bits, lane), first + lane_index());
      }
    });
  }
}

}  // namespace lf::inline LF_TARGET

// What the backward pass of the pair engine does with a tile of products, on the CPU.
#pragma once

#include "kernels/cpu/pair/tile.h"
#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

template <class T, class Weights, bool NeedsGradCurv>
struct BackwardEpilogue {
  Weights weights;
  GradAccumulator<T> x;
  GradAccumulator<T> y;
  double* grad_curv_sums;  // one per task
};

// A row's sums so far, and the columns'.
template <class T, bool NeedsGradCurv>
struct RowGradSums {
  using V = Vec<T>;
  T* column_radial;
  V radial = 0;
  V grad_curv = 0;

  void add(int64_t j, const EntryGrad<V>& entry) {
    (V::load(column_radial + j) + entry.radial_y).store(column_radial + j);
    radial = radial + entry.radial_x;
    if constexpr (NeedsGradCurv) grad_curv = grad_curv + entry.log_curv;
  }
};

// Row i of the tile's part of a grad_output matrix, filled out to whole vectors with zeros.
template <class T>
void read_grad_output(const Tile<T>& tile, int64_t i, const Source& matrix, T* to) {
  using V = Vec<T>;
  with_format<T, kConvertsHalves>(matrix.data, matrix.format, [&](const auto* data) {
    data += offset_of(matrix, tile.batch, tile.first_row + i) + tile.first_column;
    for_each_vector<V>(tile.columns,
                       [=, ahead = 2 * matrix.inner_stride](int64_t j, auto... lanes) {
                         // A tile's rows are too short for the hardware's prefetcher.
                         __builtin_prefetch(data + ahead + j);
                         load_stored<V>(data + j, lanes...).store(to + j);
                       });
  });
}

// Products to EntryGrad::angular, in place. Returns whether any entry had to be recomputed.
template <class T, bool NeedsGradCurv>
[[gnu::flatten]] bool to_entry_grads(Tile<T>& tile, int64_t i, const ScoreWeights<T>& weights,
                                     RowGradSums<T, NeedsGradCurv>& sums) {
  using V = Vec<T>;
  alignas(64) T grad_output[Tile<T>::kWidth];
  read_grad_output(tile, i, weights.grad_output, grad_output);
  const Polar<V> x = tile.x_polar(i);
  const auto y_polars = tile.y_polars();
  unsigned any_recomputed = 0;
  for (int64_t j = 0; j < tile.columns; j += V::kLanes) {
    const Polar<V> y = y_polars(j);
    const AngleTerms<V> terms = tile.angle_terms(i, j, x, y);
    const EntryGrad<V> entry = weights.entry_grad(
        tile.curv, x, y, terms, lanes_of<T>(tile.flipped[j / V::kLanes]), V::load(grad_output + j));
    entry.angular.store(tile.row(i) + j);
    sums.add(j, entry);
    any_recomputed |= tile.recomputed[j / V::kLanes];
  }
  return any_recomputed != 0;
}

template <class T, bool NeedsGradCurv, class Weights>
[[gnu::flatten]] bool to_entry_grads(Tile<T>& tile, int64_t i, const Weights& weights,
                                     RowGradSums<T, NeedsGradCurv>& sums) {
  using V = Vec<T>;
  alignas(64) T sinh_lengths[Tile<T>::kWidth];
  alignas(64) T distances[Tile<T>::kWidth];
  alignas(64) T entry_weights[Tile<T>::kWidth];
  T* const entries = tile.row(i);
  const int64_t columns = tile.columns;
  const Curvature<T> curv = tile.curv;
  constexpr bool kIsDistance = Weights::kValue == PairValue::kDistance;
  constexpr bool kNeedsDistance = kIsDistance && NeedsGradCurv;
  const auto distance_at = [&](int64_t j) {
    return kNeedsDistance ? V::load(distances + j) : V(0);
  };

  const auto sinh_length_at = [&](int64_t j) {
    return kIsDistance ? V::load(sinh_lengths + j) : V(0);
  };

  const bool any_recomputed = tile.to_gaps(i);
  if constexpr (kIsDistance) tile.to_sinh_lengths(entries, sinh_lengths);
  if constexpr (kNeedsDistance) {
    V(0).store(distances + (columns - 1) / V::kLanes * V::kLanes);
    tile.to_distances(entries, sinh_lengths, distances);
  }
  if constexpr (requires { weights.grad_output; }) {
    read_grad_output(tile, i, weights.grad_output, entry_weights);
  } else {
    const auto row = weights.row(tile.batch, tile.first_row + i, curv);
    const auto weigh = [&](const auto& at) {
      const int64_t j = at.index - tile.first_column;
      const V expm1_dist = curv.expm1_dist(V::load(entries + j), sinh_length_at(j));
      const V weight = row.weight(at, weights.column(tile.batch, at), expm1_dist);
      at.masked(weight, 0).store(entry_weights + j);
    };
    for_each_lanes<T>(columns, weigh, tile.first_column);
  }

  const Polar<V> x = tile.x_polar(i);
  const auto y = tile.y_polars();
  for (int64_t j = 0; j < columns; j += V::kLanes) {
    const EntryGrad<V> entry =
        distance_grad<kIsDistance>(curv, x, y(j), V::load(entries + j), sinh_length_at(j),
                                   distance_at(j), V::load(entry_weights + j));
    entry.angular.store(entries + j);
    sums.add(j, entry);
  }
  return any_recomputed;
}

// A tile's rows of one side's GradAccumulator.
template <class T>
struct TileProducts {
  T* data;  // null if the side needs no gradient
  int64_t stride;
};

// Adds the tile's EntryGrad::angular times the other side's z.
template <class T>
void add_products(const Tile<T>& tile, const TileProducts<T>& to, bool is_x) {
  const PairOperands<T>& operands = tile.operands;
  const int64_t vectors = ceil_div(operands.dim, Vec<T>::kLanes);
  multiply<T>({.a = tile.values,
               .a_row = is_x ? Tile<T>::kStride : 1,
               .a_step = is_x ? 1 : Tile<T>::kStride,
               .b = is_x ? tile.y_z(0) : tile.x_z(0),
               .b_vector = Vec<T>::kLanes,
               .b_step = (is_x ? operands.y_z : operands.x_z).inner_stride,
               .c = to.data,
               .c_row = to.stride,
               .overlap = vectors > 1 ? vectors * Vec<T>::kLanes - operands.dim : 0},
              is_x ? tile.rows : tile.columns, vectors, is_x ? tile.columns : tile.rows, true);
}

// A recomputed entry of row i would cancel in the products, so its gradient comes from its chord.
template <class T>
[[gnu::noinline]] void add_chord_grads(const Tile<T>& tile, int64_t i,
                                       const TileProducts<T>& grad_x,
                                       const TileProducts<T>& grad_y) {
  using ExactV = typename Tile<T>::ExactV;
  constexpr int kLanes = Vec<T>::kLanes;
  tile.for_each_recomputed([&](int64_t j) {
    const T grad = std::exchange(tile.row(i)[j], 0);
    if (grad == 0) return;
    const bool flipped = (tile.flipped[j / kLanes] >> j % kLanes & 1U) != 0;
    tile.along_chord(
        i, j, flipped, [&](const auto& chord, ExactV element, int64_t at, auto... lanes) {
          const auto add = [&](T* to, ExactV scale) {
            fma(scale, element, ExactV::load(to + at, lanes...)).store(to + at, lanes...);
          };
          if (grad_x.data) add(grad_x.data + i * grad_x.stride, -grad * chord.x_slope());
          if (grad_y.data) add(grad_y.data + j * grad_y.stride, -grad * chord.y_slope());
        });
  });
}

template <class T, class Weights, bool NeedsGradCurv>
void finish_tile(Tile<T>& tile, const BackwardEpilogue<T, Weights, NeedsGradCurv>& epilogue) {
  using V = Vec<T>;
  const PairOperands<T>& operands = tile.operands;
  const int64_t columns = tile.columns;
  const int64_t x_at = tile.row_split * operands.x.total_rows + tile.x_id(0);
  const int64_t y_at = tile.column_split * operands.y.total_rows + tile.y_id(0);
  const TileProducts<T> grad_x{
      epilogue.x.at(operands.x, tile.row_split, tile.batch, tile.first_row), epilogue.x.row_stride};
  const TileProducts<T> grad_y{
      epilogue.y.at(operands.y, tile.column_split, tile.batch, tile.first_column),
      epilogue.y.row_stride};
  const T* const y_norms = operands.y.fields + kNorm * operands.y.total_rows + tile.y_id(0);
  alignas(64) T column_angular[Tile<T>::kWidth] = {};
  alignas(64) T column_radial[Tile<T>::kWidth] = {};
  V grad_curv = 0;

  for (int64_t i = 0; i < tile.rows; ++i) {
    T* const entries = tile.row(i);
    RowGradSums<T, NeedsGradCurv> sums{column_radial};
    const bool any_recomputed = to_entry_grads(tile, i, epilogue.weights, sums);
    grad_curv = grad_curv + sums.grad_curv;
    if (any_recomputed) add_chord_grads(tile, i, grad_x, grad_y);

    const V x_norm = tile.x_polar(i)[kNorm];
    V angular = 0;
    for (int64_t j = 0; j < columns; j += V::kLanes) {
      const V grad = V::load(entries + j);
      angular = fma(grad, V::load(y_norms + j), angular);
      fma(grad, x_norm, V::load(column_angular + j)).store(column_angular + j);
    }
    if (grad_x.data) {
      epilogue.x.sums.angular[x_at + i] += sum_lanes(angular);
      epilogue.x.sums.radial[x_at + i] += sum_lanes(sums.radial);
    }
  }

  if constexpr (NeedsGradCurv) epilogue.grad_curv_sums[tile.task] += sum_lanes(grad_curv);
  if (grad_x.data) add_products(tile, grad_x, true);
  if (!grad_y.data) return;
  for (int64_t j = 0; j < columns; ++j) {
    epilogue.y.sums.angular[y_at + j] += column_angular[j];
    epilogue.y.sums.radial[y_at + j] += column_radial[j];
  }
  add_products(tile, grad_y, false);
}

}  // namespace lf::inline LF_TARGET

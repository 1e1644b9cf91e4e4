// What the backward pass of the pair engine does with a tile, on the CPU.
#pragma once

#include "kernels/cpu/pair/forward.h"

namespace lf::inline LF_TARGET {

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
  const int64_t vectors = ceil_div(operands.product_width, Vec<T>::kLanes);
  multiply<T>({.a = tile.values,
               .a_row = is_x ? Tile<T>::kStride : 1,
               .a_step = is_x ? 1 : Tile<T>::kStride,
               .b = is_x ? tile.y_z(0) : tile.x_z(0),
               .b_vector = Vec<T>::kLanes,
               .b_step = (is_x ? operands.y_z : operands.x_z).inner_stride,
               .c = to.data,
               .c_row = to.stride,
               .overlap = vectors > 1 ? vectors * Vec<T>::kLanes - operands.product_width : 0},
              is_x ? tile.rows : tile.columns, vectors, is_x ? tile.columns : tile.rows, true);
}

// A recomputed entry of row i would cancel in the products, so its gradient comes from its chord.
template <class Measure, class T>
[[gnu::noinline]] void add_chord_grads(const Tile<T>& tile, int64_t i,
                                       const TileProducts<T>& grad_x,
                                       const TileProducts<T>& grad_y) {
  using ExactV = typename Tile<T>::ExactV;
  tile.for_each_recomputed(i, [&](int64_t j) {
    const T grad = std::exchange(tile.row(i)[j], 0);
    if (grad == 0) return;
    const bool flipped = tile.template is_flipped<Measure>(i, j);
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
struct BackwardEpilogue {
  using Measure = MeasureOf<Weights::kValue>;
  using V = Vec<T>;

  Weights weights;
  GradAccumulator<T> x;
  GradAccumulator<T> y;
  double* grad_curv_sums;  // one per task

  void operator()(const EpilogueTile<T>& tile) const {
    if constexpr (requires { weights.mask(tile); }) weights.mask(tile);
    const PairOperands<T>& operands = tile.operands;
    const int64_t columns = tile.columns;
    const TileProducts<T> grad_x{x.at(operands.x, tile.row_split, tile.batch, tile.first_row),
                                 x.row_stride};
    const TileProducts<T> grad_y{y.at(operands.y, tile.column_split, tile.batch, tile.first_column),
                                 y.row_stride};
    const T* const y_norms = operands.y.fields + kNorm * operands.y.total_rows + tile.y_id(0);
    alignas(64) T column_angular[Tile<T>::kWidth] = {};
    alignas(64) T column_radial[Tile<T>::kWidth] = {};
    V grad_curv = 0;

    for (int64_t i = 0; i < tile.rows; ++i) {
      const T* const entries = tile.row(i);
      const EntryGrad<V> sums = to_entry_grads(tile, i, column_radial);
      grad_curv = grad_curv + sums.log_curv;
      if (tile.any_recomputed[i]) add_chord_grads<Measure>(tile, i, grad_x, grad_y);

      const V x_norm = tile.x_polar(i)[kNorm];
      V angular = 0;
      for (int64_t j = 0; j < columns; j += V::kLanes) {
        const V grad = V::load(entries + j);
        angular = fma(grad, V::load(y_norms + j), angular);
        fma(grad, x_norm, V::load(column_angular + j)).store(column_angular + j);
      }
      if (!grad_x.data) continue;
      x.angular.at(tile.row_split, tile.x_id(i)) += sum_lanes(angular);
      x.radial.at(tile.row_split, tile.x_id(i)) += sum_lanes(sums.radial_x);
    }

    if constexpr (NeedsGradCurv) grad_curv_sums[tile.task] += sum_lanes(grad_curv);
    if (grad_x.data) add_products(tile, grad_x, true);
    if (!grad_y.data) return;
    for (int64_t j = 0; j < columns; ++j) {
      y.angular.at(tile.column_split, tile.y_id(j)) += column_angular[j];
      y.radial.at(tile.column_split, tile.y_id(j)) += column_radial[j];
    }
    add_products(tile, grad_y, false);
  }

  // Row i becomes its EntryGrad::angular. Returns the terms of its radial_x and log_curv.
  [[gnu::flatten]] EntryGrad<V> to_entry_grads(const Tile<T>& tile, int64_t i,
                                               T* column_radial) const {
    constexpr bool kIsDistance = Weights::kValue == PairValue::kDistance;
    constexpr bool kNeedsDistance = kIsDistance && NeedsGradCurv;
    alignas(64) T sinh_lengths[Tile<T>::kWidth];
    alignas(64) T distances[Tile<T>::kWidth];
    alignas(64) T entry_weights[Tile<T>::kWidth];
    T* const values = tile.row(i);
    const int64_t columns = tile.columns;
    const int64_t first = tile.first_column;
    const Curvature<T> curv = tile.curv;
    const auto sinh_length_at = [&](int64_t j) {
      return kIsDistance ? V::load(sinh_lengths + j) : V(0);
    };

    for (int64_t j = 0; kIsDistance && j < columns; j += V::kLanes)
      curv.sinh_length(V::load(values + j)).store(sinh_lengths + j);
    for (int64_t j = 0; kNeedsDistance && j < columns; j += V::kLanes)
      curv.distance(V::load(values + j), sinh_length_at(j)).store(distances + j);
    const Weights local = weights;
    const auto keyed_entry_at = tile.entries(local, i);
    const auto stage = [&](const auto& at) {
      const int64_t j = at.index - first;
      const V value = V::load(values + j);
      return local.stage(keyed_entry_at(at, value), curv.expm1_dist(value, sinh_length_at(j)));
    };
    decltype(stage(Lanes<T, true>{})) staged[Tile<T>::kVectors];
    auto* next = staged;
    for_each_lanes<T>(
        columns, [&](const auto& at) { *next++ = stage(at); }, first);
    next = staged;
    const auto weigh = [&](const auto& at) {
      at.masked(local.weight(keyed_entry_at(at, V(0)), *next++), 0)
          .store(entry_weights + (at.index - first));
    };
    for_each_lanes<T>(columns, weigh, first);

    const auto entry_at = tile.entries(NoKeys{}, i);
    EntryGrad<V> sums{0, 0, 0, 0};
    for (int64_t j = 0; j < columns; j += V::kLanes) {
      const EntryGrad<V> grad = entry_grad<Weights::kValue>(
          curv, entry_at(Lanes<T, true>{first + j}, V::load(values + j)), sinh_length_at(j),
          kNeedsDistance ? V::load(distances + j) : V(0), V::load(entry_weights + j));
      grad.angular.store(values + j);
      (V::load(column_radial + j) + grad.radial_y).store(column_radial + j);
      sums.radial_x = sums.radial_x + grad.radial_x;
      if constexpr (NeedsGradCurv) sums.log_curv = sums.log_curv + grad.log_curv;
    }
    return sums;
  }
};

}  // namespace lf::inline LF_TARGET

// What the backward pass of the pair engine does with a tile of products, on the CPU.
#pragma once

#include <algorithm>

#include "kernels/cpu/pair_handed.h"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

template <class T, class Weights, bool WantsCurvature>
struct PullJob {
  Weights weights;
  Gathered<T> x;
  Gathered<T> y;
  HandedPulls<T> handed;  // if used, y has only its sums
  double* bends;          // one per task
};

// A row's sums so far, and the columns'.
template <class T, bool WantsCurvature>
struct PullSums {
  using V = Vec<T>;
  T* column_radial;
  V radial = 0;
  V bend = 0;

  void add(int64_t j, const Pull<V>& entry) {
    (V::load(column_radial + j) + entry.radial_y).store(column_radial + j);
    radial = radial + entry.radial_x;
    if constexpr (WantsCurvature) bend = bend + entry.bend;
  }
};

// Row i of the tile's part of an upstream matrix, filled out to whole vectors with zeros.
template <class T>
void read_upstream(const Tile<T>& tile, int64_t i, const Source& matrix, T* to) {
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

// Products to pulls, in place. Returns whether any entry had to be redone.
template <class T, bool WantsCurvature>
[[gnu::flatten]] bool to_pulls(Tile<T>& tile, int64_t i, const AngleWeights<T>& weights,
                               PullSums<T, WantsCurvature>& sums) {
  using V = Vec<T>;
  alignas(64) T upstream[Tile<T>::kWidth];
  read_upstream(tile, i, weights.upstream, upstream);
  const Polar<V> x = tile.x_polar(i);
  const auto y_polars = tile.y_polars();
  unsigned any_redone = 0;
  for (int64_t j = 0; j < tile.columns; j += V::kLanes) {
    const Polar<V> y = y_polars(j);
    const AngleTerms<V> terms = tile.angle_terms(i, j, x, y);
    const Pull<V> entry = weights.pull(
        tile.curv, x, y, terms, lanes_of<T>(tile.flipped[j / V::kLanes]), V::load(upstream + j));
    entry.pull.store(tile.row(i) + j);
    sums.add(j, entry);
    any_redone |= tile.redone[j / V::kLanes];
  }
  return any_redone != 0;
}

template <class T, bool WantsCurvature, class Weights>
[[gnu::flatten]] bool to_pulls(Tile<T>& tile, int64_t i, const Weights& weights,
                               PullSums<T, WantsCurvature>& sums) {
  using V = Vec<T>;
  alignas(64) T sinh_lengths[Tile<T>::kWidth];
  alignas(64) T distances[Tile<T>::kWidth];
  alignas(64) T entry_weights[Tile<T>::kWidth];
  T* const entries = tile.row(i);
  const int64_t columns = tile.columns;
  const Curvature<T> curv = tile.curv;
  constexpr bool kIsDistance = Weights::kValue == PairValue::kDistance;
  constexpr bool kNeedsDistance = kIsDistance && WantsCurvature;
  const auto distance_at = [&](int64_t j) {
    return kNeedsDistance ? V::load(distances + j) : V(0);
  };

  const auto sinh_length_at = [&](int64_t j) {
    return kIsDistance ? V::load(sinh_lengths + j) : V(0);
  };

  const bool any_redone = tile.to_gaps(i);
  if constexpr (kIsDistance) tile.to_sinh_lengths(entries, sinh_lengths);
  if constexpr (kNeedsDistance) {
    V(0).store(distances + (columns - 1) / V::kLanes * V::kLanes);
    tile.to_distances(entries, sinh_lengths, distances);
  }
  if constexpr (requires { weights.upstream; }) {
    read_upstream(tile, i, weights.upstream, entry_weights);
  } else {
    const auto row = weights.row(tile.batch, tile.first_row + i, curv);
    for_each_vector<V>(columns, [&](int64_t j, auto... lanes) {
      const Cursor<T, decltype(lanes)...> cursor(tile.first_column + j, lanes...);
      const V growth = curv.growth(V::load(entries + j), sinh_length_at(j));
      const V weight = row.weight(cursor, weights.column(tile.batch, cursor), growth);
      cursor.or_past_end(weight, 0).store(entry_weights + j);
    });
  }

  const Polar<V> x = tile.x_polar(i);
  const auto y = tile.y_polars();
  for (int64_t j = 0; j < columns; j += V::kLanes) {
    const Pull<V> entry =
        pull_of<Weights::kValue>(curv, x, y(j), V::load(entries + j), sinh_length_at(j),
                                 distance_at(j), V::load(entry_weights + j));
    entry.pull.store(entries + j);
    sums.add(j, entry);
  }
  return any_redone;
}

// A tile's share of one side's gradient.
template <class T>
class TileProducts {
 public:
  T* const data;  // null if the side needs no gradient
  const int64_t stride;

  TileProducts(const Tile<T>& tile, const Gathered<T>& gathered, bool of_x)
      : data(gathered.products ? gathered.at(of_x ? tile.operands.x : tile.operands.y,
                                             of_x ? tile.row_slot : tile.column_slot, tile.batch,
                                             of_x ? tile.first_row : tile.first_column)
                               : nullptr),
        stride(gathered.row_stride),
        tile_(tile),
        gathered_(gathered),
        of_x_(of_x),
        lines_(of_x ? tile.rows : tile.columns),
        started_(!(of_x ? tile.starts_rows : tile.starts_columns)) {}

  // Makes the products fit to be added to.
  void start() {
    for (int64_t k = 0; data && !started_ && k < lines_; ++k)
      std::memset(data + k * stride, 0, most(tile_.operands.dim, Vec<T>::kLanes) * sizeof(T));
    started_ = true;
  }

  // Adds the tile's pulls times the other side's z. The lines' sums must include this tile.
  void add_pulls() const {
    const PairOperands<T>& operands = tile_.operands;
    const int64_t depth = of_x_ ? tile_.columns : tile_.rows;
    const bool is_last = of_x_ ? tile_.first_column + depth == operands.y.count
                               : tile_.first_row + depth == operands.x.count;
    const Side<T>& side = of_x_ ? operands.x : operands.y;
    Product<T> product{tile_.values,
                       of_x_ ? Tile<T>::kStride : 1,
                       of_x_ ? 1 : Tile<T>::kStride,
                       of_x_ ? tile_.y_z(0) : tile_.x_z(0),
                       Vec<T>::kLanes,
                       (of_x_ ? operands.y_z : operands.x_z).inner_stride,
                       data,
                       stride};
    T of_row[std::max(Tile<T>::kHeight, Tile<T>::kWidth)];
    if (gathered_.finishes && is_last) {
      const int64_t first = of_x_ ? tile_.x_line(0) : tile_.y_line(0);
      for (int64_t k = 0; k < lines_; ++k) {
        of_row[k] = T(gathered_.sums.gradient(side, first + k, operands.curv).of_row);
        if (stride > operands.dim) data[k * stride - 1] = 0;
      }
      product.weights = of_row;
      product.rows = of_x_ ? tile_.x_z(0) : tile_.y_z(0);
      product.rows_stride = (of_x_ ? operands.x_z : operands.y_z).inner_stride;
    }
    const int64_t vectors = ceil_div(operands.dim, Vec<T>::kLanes);
    if (vectors > 1) product.overlap = vectors * Vec<T>::kLanes - operands.dim;
    multiply(product, lines_, vectors, depth, started_);
  }

 private:
  const Tile<T>& tile_;
  const Gathered<T>& gathered_;
  bool of_x_;
  int64_t lines_;
  bool started_;  // or else the products hold nothing yet
};

// A redone entry of row i would cancel in the products, so it pulls along its chord.
template <class T>
[[gnu::noinline]] void pull_along_chords(const Tile<T>& tile, int64_t i, TileProducts<T>& of_x,
                                         TileProducts<T>& of_y) {
  using ExactV = typename Tile<T>::ExactV;
  constexpr int kLanes = Vec<T>::kLanes;
  tile.for_each_redone([&](int64_t j) {
    const T pull = std::exchange(tile.row(i)[j], 0);
    if (pull == 0) return;
    of_x.start();
    of_y.start();
    const bool flipped = (tile.flipped[j / kLanes] >> j % kLanes & 1U) != 0;
    tile.along_chord(
        i, j, flipped, [&](const auto& chord, ExactV element, int64_t at, auto... lanes) {
          const auto add = [&](T* to, ExactV scale) {
            fma(scale, element, ExactV::load(to + at, lanes...)).store(to + at, lanes...);
          };
          if (of_x.data) add(of_x.data + i * of_x.stride, -pull * chord.of_x());
          if (of_y.data) add(of_y.data + j * of_y.stride, -pull * chord.of_y());
        });
  });
}

template <class T, class Weights, bool WantsCurvature>
void finish_tile(Tile<T>& tile, const PullJob<T, Weights, WantsCurvature>& job) {
  using V = Vec<T>;
  const PairOperands<T>& operands = tile.operands;
  const int64_t columns = tile.columns;
  const int64_t x_at = tile.row_slot * operands.x.lines + tile.x_line(0);
  const int64_t y_at = tile.column_slot * operands.y.lines + tile.y_line(0);
  TileProducts<T> of_x(tile, job.x, true);
  TileProducts<T> of_y(tile, job.y, false);
  const T* const y_norms = operands.y.fields + kNorm * operands.y.lines + tile.y_line(0);
  alignas(64) T column_angular[Tile<T>::kWidth] = {};
  alignas(64) T column_radial[Tile<T>::kWidth] = {};
  V bend = 0;

  for (int64_t i = 0; i < tile.rows; ++i) {
    T* const entries = tile.row(i);
    PullSums<T, WantsCurvature> sums{column_radial};
    const bool any_redone = to_pulls(tile, i, job.weights, sums);
    bend = bend + sums.bend;
    if (job.handed.used()) job.handed.put(tile, i);
    if (any_redone) pull_along_chords(tile, i, of_x, of_y);

    const V x_norm = tile.x_polar(i)[kNorm];
    V angular = 0;
    for (int64_t j = 0; j < columns; j += V::kLanes) {
      const V pull = V::load(entries + j);
      angular = fma(pull, V::load(y_norms + j), angular);
      fma(pull, x_norm, V::load(column_angular + j)).store(column_angular + j);
    }
    if (of_x.data) {
      job.x.sums.angular[x_at + i] += sum_lanes(angular);
      job.x.sums.radial[x_at + i] += sum_lanes(sums.radial);
    }
  }

  if constexpr (WantsCurvature) job.bends[tile.task] += sum_lanes(bend);
  if (of_x.data) of_x.add_pulls();
  if (!job.y.sums.angular) return;
  for (int64_t j = 0; j < columns; ++j) {
    job.y.sums.angular[y_at + j] += column_angular[j];
    job.y.sums.radial[y_at + j] += column_radial[j];
  }
  if (of_y.data) of_y.add_pulls();
}

template <class T>
struct HandedJob {
  HandedPulls<T> handed;
  Gathered<T> y;
};

template <class T>
void finish_tile(Tile<T>& tile, const HandedJob<T>& job) {
  const Gathered<T> none;
  TileProducts<T> of_x(tile, none, true);
  TileProducts<T> of_y(tile, job.y, false);
  for (int64_t i = 0; i < tile.rows; ++i) {
    if (job.handed.take(tile, i)) pull_along_chords(tile, i, of_x, of_y);
  }
  of_y.add_pulls();
}

}  // namespace lf::inline LF_TARGET

// What each forward epilogue of the pair engine does with a tile of products, on the CPU.
#pragma once

#include "kernels/cpu/pair/tile.h"
#include "kernels/drivers/pair/epilogues.h"
#include "kernels/math/scalar/special.h"

namespace lf::inline LF_TARGET {

// Calls body(i, where row i of the tile goes).
template <class T, class F>
void for_each_stored_row(const Tile<T>& tile, const Destination& out, const F& body) {
  with_format<T, kConvertsHalves>(out.data, out.format, [&](auto* data) {
    const int64_t stride = tile.operands.y.count;
    const int64_t cache_line = 64 / sizeof(*data);
    data += tile.x_id(0) * stride + tile.first_column;
    for (int64_t i = 0; i < tile.rows; ++i, data += stride) {
      // A tile's rows are too short for the hardware's prefetcher.
      for (int64_t j = 0; j < tile.columns; j += cache_line)
        __builtin_prefetch(data + 2 * stride + j, 1);
      body(i, data);
    }
  });
}

template <class T>
[[gnu::flatten]] void finish_tile(Tile<T>& tile, const StoreEpilogue<T> epilogue) {
  using V = Vec<T>;
  alignas(64) T sinh_lengths[Tile<T>::kWidth];
  for_each_stored_row(tile, epilogue.out, [&](int64_t i, auto* out) {
    tile.to_gaps(i);
    if (epilogue.value == PairValue::kDistance) {
      tile.to_sinh_lengths(tile.row(i), sinh_lengths);
      return tile.to_distances(tile.row(i), sinh_lengths, out);
    }
    for_each_vector<V>(tile.columns,
                       [out, curv = tile.curv, gaps = tile.row(i)](int64_t j, auto... lanes) {
                         store_rounded(curv.inner(V::load(gaps + j)), out + j, lanes...);
                       });
  });
}

template <class T>
[[gnu::flatten]] void finish_tile(Tile<T>& tile, const ScoreEpilogue<T> epilogue) {
  using V = Vec<T>;
  const auto y_polars = tile.y_polars();
  for_each_stored_row(tile, epilogue.out, [&](int64_t i, auto* out) {
    const Polar<V> x = tile.x_polar(i);
    for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
      const Polar<V> y = y_polars(j);
      store_rounded(epilogue.entry(x, y, tile.angle_terms(i, j, x, y)), out + j, lanes...);
    });
  });
}

// Counted from 1.
template <class T>
T kth_smallest(Vec<T> values, int64_t k) {
  Vec<T> below = 0;
  for (int lane = 0; lane < Vec<T>::kLanes; ++lane)
    below = where(Vec<T>(values[lane]) < values, below + 1, below);
  return -fold_lanes(where(below < k, -values, INFINITY), minimum<Vec<T>>);
}

// Offers the entries of row i whose gaps have keys up to `limit`.
template <class T>
void offer_row(const Tile<T>& tile, const TopKEpilogue<T>& epilogue, int64_t i, Vec<T> limit) {
  using V = Vec<T>;
  const Heap<T> heap = epilogue.heap(tile.row_split, tile.x_id(i));
  for (int64_t j = 0; j < tile.columns; j += V::kLanes) {
    const V gap = V::load(tile.row(i) + j);
    unsigned bits = lane_bits(!(epilogue.key(gap) > limit));
    if (bits == 0) continue;
    const V key = epilogue.key(tile.curv.distance(gap));
    bits &= lane_bits(key <= heap.bound()) & tile.lanes_inside(j);
    for (; bits != 0; bits &= bits - 1) {
      const int lane = __builtin_ctz(bits);
      heap.offer({key[lane], tile.first_column + j + lane});
    }
  }
}

// Most entries are turned away on their gaps, before any logarithm. The margin allows for rounding.
template <class T>
void finish_tile(Tile<T>& tile, const TopKEpilogue<T> epilogue) {
  using V = Vec<T>;
  const auto beyond = [](V key) { return key + T(1e-3) * abs(key); };
  const auto bound_of = [&](int64_t i) {
    return epilogue.heap(tile.row_split, tile.x_id(i)).bound();
  };
  for (int64_t top = 0; top < tile.rows; top += V::kLanes) {
    const V bounds = V::from_lanes([&](int k) { return bound_of(min(top + k, tile.rows - 1)); });
    const V gaps = gap_of_squared_distance(bounds * bounds, V(tile.curv.value));
    // Nothing is known of a heap that has room, or holds a NaN, or whose gap overflows.
    const V limits = where(gaps < INFINITY, beyond(epilogue.key(gaps)), INFINITY);
    for (int64_t i = top; i < min(top + V::kLanes, tile.rows); ++i) {
      tile.to_gaps(i);
      V best = INFINITY;
      for_each_lanes<T>(tile.columns, [&, row = tile.row(i)](const auto& at) {
        best = minimum(best, at.masked(epilogue.key(V::load(row + at.index)), INFINITY));
      });
      V limit = limits[static_cast<int>(i - top)];
      if (lane_bits(!(best > limit)) == 0) continue;
      // Each lane's best is another entry, so k of them bound the k-th best of all.
      if (epilogue.k <= V::kLanes) limit = minimum(limit, beyond(kth_smallest(best, epilogue.k)));
      offer_row(tile, epilogue, i, limit);
    }
  }
}

// Turns row i into e^δ − 1, and folds it into its softmin.
template <class T>
[[gnu::flatten]] void fold_row(Tile<T>& tile, const SoftminEpilogue<T>& epilogue, T sharpness,
                               int64_t i) {
  using V = Vec<T>;
  const Curvature<T> curv = tile.curv;
  const int64_t padded = round_up(tile.columns, V::kLanes);
  T* const entries = tile.row(i);
  tile.to_gaps(i);
  for (int64_t j = 0; j < padded; j += V::kLanes)
    curv.expm1_dist(V::load(entries + j)).store(entries + j);
  const int64_t target =
      target_of(epilogue.options, tile.x_id(i), tile.first_row + i) - tile.first_column;
  if (target >= 0 && target < tile.columns) {
    epilogue.target_expm1_dist[tile.x_id(i)] = curv.expm1_dist(tile.exact_gap(i, target));
    entries[target] = T(kSkipped);
  }
  for (int64_t j = tile.columns; j < padded; ++j) entries[j] = T(kSkipped);

  V closest = kSkipped;
  for (int64_t j = 0; j < padded; j += V::kLanes) closest = minimum(closest, V::load(entries + j));
  const T lowest = fold_lanes(closest, minimum<V>);
  const int64_t index = tile.row_split * tile.operands.x.total_rows + tile.x_id(i);
  Softmin<T> state = epilogue.rows.get(index);
  if (state.sum == 0) {
    state.nearest = lowest;
  } else if (lowest < state.nearest) {
    state.lower(lowest, sharpness);
  }

  Softmin<V> part{state.nearest, 0, 0, 0};
  alignas(64) T excess[Tile<T>::kWidth];
  for (int64_t j = 0; j < padded; j += V::kLanes)
    excess_over(part.nearest, V::load(entries + j)).store(excess + j);
  const V base = epilogue.options.label_smoothing > 0 ? log1p(part.nearest) : 0;
  for (int64_t j = 0; j < padded; j += V::kLanes)
    part.add(V::load(entries + j), V::load(excess + j), base, sharpness);
  state.add_sums({0, sum_lanes(part.sum), sum_lanes(part.spread), sum_lanes(part.total)});
  epilogue.rows.set(index, state);
}

template <class T>
void finish_tile(Tile<T>& tile, const SoftminEpilogue<T>& epilogue) {
  using V = Vec<T>;
  const T sharpness = tile.curv.inverse_root / positive_value(epilogue.options.temperature);
  const int64_t total_rows = tile.operands.x.total_rows;
  for (int64_t i = 0; i < tile.rows; ++i) fold_row(tile, epilogue, sharpness, i);
  if (!epilogue.options.symmetric) return;

  const int64_t first =
      tile.column_split * total_rows + tile.batch * tile.operands.y.count + tile.first_column;
  for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
    auto state =
        epilogue.columns.get(first + j, [&](const T* at) { return V::load(at, lanes...); });
    state.add_all(static_cast<int>(tile.rows), sharpness, [entries = tile.values + j](int i) {
      return V::load(entries + i * Tile<T>::kStride);
    });
    epilogue.columns.set(first + j, state, [&](V value, T* at) { value.store(at, lanes...); });
  });
}

}  // namespace lf::inline LF_TARGET

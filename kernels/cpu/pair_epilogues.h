// What each forward job of the pair engine does with a tile of products, on the CPU.
#pragma once

#include "kernels/cpu/pair_tile.h"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

template <class T>
void finish_tile(Tile<T>& tile, const StoreJob<T>& job) {
  using V = Vec<T>;
  for (int64_t i = 0; i < tile.rows; ++i) {
    T* out = job.out + tile.x_line(i) * tile.operands.y.count + tile.first_column;
    tile.to_gaps(i);
    if (job.value == PairValue::kDistance) {
      tile.to_distances(tile.row(i), out);
    } else {
      for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
        tile.curv.inner(V::load(tile.row(i) + j)).store(out + j, lanes...);
      });
    }
  }
}

template <class T>
[[gnu::flatten]] void finish_tile(Tile<T>& tile, const AngleJob<T> job) {
  using V = Vec<T>;
  const auto y_polars = tile.y_polars();
  for (int64_t i = 0; i < tile.rows; ++i) {
    T* out = job.out + tile.x_line(i) * tile.operands.y.count + tile.first_column;
    const Polar<V> x = tile.x_polar(i);
    for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
      const Polar<V> y = y_polars(j);
      job.entry(x, y, tile.angle_terms(i, j, x, y)).store(out + j, lanes...);
    });
  }
}

// Counted from 1.
template <class T>
T kth_least(Vec<T> values, int64_t k) {
  Vec<T> below = 0;
  for (int lane = 0; lane < Vec<T>::kLanes; ++lane)
    below = choose(Vec<T>(values[lane]) < values, below + 1, below);
  return -fold_lanes(choose(below < k, -values, INFINITY), smaller<Vec<T>>);
}

template <class T>
void finish_tile(Tile<T>& tile, const SelectJob<T>& job) {
  using V = Vec<T>;
  for (int64_t i = 0; i < tile.rows; ++i) {
    const Heap<T> heap = job.heap(tile.row_slot, tile.x_line(i));
    tile.to_gaps(i);
    const T* const gaps = tile.row(i);
    V best = INFINITY;
    for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
      const Cursor<T, decltype(lanes)...> cursor(j, lanes...);
      best = smaller(best, cursor.or_past_end(job.key(V::load(gaps + j)), INFINITY));
    });
    // Most entries are turned away on their gaps, before any logarithm. Each lane's best is another
    // entry, so k of them bound the k-th best of all. The margins allow for rounding.
    const auto beyond = [](V key, T margin) { return key + margin * magnitude(key); };
    const V closest = choose(best < INFINITY, job.key(tile.curv.distance(magnitude(best))), best);
    if (lane_bits(!(closest > beyond(heap.bound(), T(1e-5)))) == 0) continue;
    const T kth = job.k <= V::kLanes ? kth_least(best, job.k) : T(INFINITY);
    const V limit = beyond(kth, T(1e-3));
    for (int64_t j = 0; j < tile.columns; j += V::kLanes) {
      const V gap = V::load(gaps + j);
      const auto may_enter = !(job.key(gap) > limit);
      if (lane_bits(may_enter) == 0) continue;
      const V key = job.key(tile.curv.distance(gap));
      unsigned bits = lane_bits(may_enter & (key <= heap.bound())) & tile.lanes_inside(j);
      for (; bits != 0; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        heap.offer({key[lane], tile.first_column + j + lane});
      }
    }
  }
}

// Short rows would each wait on a long chain of results, so this many take each step together.
inline constexpr int kFoldedTogether = 8;

// Turns `count` rows from `top` on into growths, and folds each into its softmin.
template <class T>
void fold_rows(Tile<T>& tile, const SoftminJob<T>& job, T sharpness, int64_t top, int count) {
  using V = Vec<T>;
  const Curvature<T> curv = tile.curv;
  const int64_t padded = round_up(tile.columns, V::kLanes);
  const int64_t first_state = tile.row_slot * tile.operands.x.lines + tile.x_line(top);
  int64_t targets[kFoldedTogether];  // -1 if outside the tile
  for (int k = 0; k < count; ++k) {
    const int64_t i = top + k;
    const int64_t target =
        target_of(job.contrast, tile.x_line(i), tile.first_row + i) - tile.first_column;
    targets[k] = target >= 0 && target < tile.columns ? target : -1;
    tile.to_gaps(i);
    if (targets[k] >= 0) tile.row(i)[target] = tile.exact_gap(i, target);
  }
  for (int k = 0; k < count; ++k) {
    T* const entries = tile.row(top + k);
    for (int64_t j = 0; j < padded; j += V::kLanes)
      curv.growth(V::load(entries + j)).store(entries + j);
  }
  for (int k = 0; k < count; ++k) {
    T* const entries = tile.row(top + k);
    if (targets[k] >= 0)
      job.target_growth[tile.x_line(top + k)] = std::exchange(entries[targets[k]], T(kSkipped));
    for (int64_t j = tile.columns; j < padded; ++j) entries[j] = T(kSkipped);
  }

  Softmin<T> states[kFoldedTogether];
  for (int k = 0; k < count; ++k) {
    V closest = kSkipped;
    for (int64_t j = 0; j < padded; j += V::kLanes)
      closest = smaller(closest, V::load(tile.row(top + k) + j));
    const T least_growth = fold_lanes(closest, smaller<V>);
    states[k] = job.rows.get(first_state + k);
    if (states[k].sum == 0) {
      states[k].nearest = least_growth;
    } else if (least_growth < states[k].nearest) {
      states[k].lower(least_growth, sharpness);
    }
  }
  alignas(64) T excess[kFoldedTogether][Tile<T>::kWidth];
  for (int k = 0; k < count; ++k) {
    const T* const entries = tile.row(top + k);
    const V nearest = states[k].nearest;
    for (int64_t j = 0; j < padded; j += V::kLanes)
      excess_over(nearest, V::load(entries + j)).store(excess[k] + j);
  }
  for (int k = 0; k < count; ++k) {
    const T* const entries = tile.row(top + k);
    Softmin<V> part{states[k].nearest, 0, 0, 0};
    const V base = job.contrast.label_smoothing > 0 ? log1p(part.nearest) : 0;
    for (int64_t j = 0; j < padded; j += V::kLanes)
      part.add(V::load(entries + j), V::load(excess[k] + j), base, sharpness);
    states[k].add_sums({0, sum_lanes(part.sum), sum_lanes(part.spread), sum_lanes(part.total)});
    job.rows.set(first_state + k, states[k]);
  }
}

template <class T>
void finish_tile(Tile<T>& tile, const SoftminJob<T>& job) {
  using V = Vec<T>;
  const T sharpness = tile.curv.inverse_root / positive_value(job.contrast.temperature);
  const int64_t lines = tile.operands.x.lines;
  for (int64_t top = 0; top < tile.rows; top += kFoldedTogether)
    fold_rows(tile, job, sharpness, top, static_cast<int>(least(kFoldedTogether, tile.rows - top)));
  if (!job.contrast.symmetric) return;

  const int64_t first =
      tile.column_slot * lines + tile.batch * tile.operands.y.count + tile.first_column;
  for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
    auto state = job.columns.get(first + j, [&](const T* at) { return V::load(at, lanes...); });
    state.add_all(static_cast<int>(tile.rows), sharpness, [entries = tile.values + j](int i) {
      return V::load(entries + i * Tile<T>::kStride);
    });
    job.columns.set(first + j, state, [&](V value, T* at) { value.store(at, lanes...); });
  });
}

}  // namespace lf::inline LF_TARGET

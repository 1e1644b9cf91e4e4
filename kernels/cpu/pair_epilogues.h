// What each job of the pair engine does with a tile of products, on the CPU.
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
void finish_tile(Tile<T>& tile, const AngleJob<T>& job) {
  using V = Vec<T>;
  const auto y_polars = tile.y_polars();
  for (int64_t i = 0; i < tile.rows; ++i) {
    T* out = job.out + tile.x_line(i) * tile.operands.y.count + tile.first_column;
    const Polar<V> x = tile.x_polar(i);
    for_each_vector<V>(tile.columns, [&](int64_t j, auto... lanes) {
      const Polar<V> y = y_polars(j);
      const V scale = PairTerms<V>(x, y).scale;
      AngleTerms<V> terms(x, y, scale - V::load(tile.row(i) + j));
      unsigned bits = lane_bits(terms.cancelled(scale, tile.threshold)) & tile.lanes_inside(j);
      for (; bits != 0; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        AngleTerms<T> one(tile.operands.x.polar(tile.x_line(i)),
                          tile.operands.y.polar(tile.y_line(j + lane)), terms.apart[lane]);
        one.redo(tile.exact_angular(i, j + lane, one.flipped()));
        const auto here = V::iota() == V(lane);
        terms.apart = choose(here, one.apart, terms.apart);
        terms.together = choose(here, one.together, terms.together);
      }
      terms.angle(x, y).store(out + j, lanes...);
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

template <class T>
void finish_tile(Tile<T>& tile, const SoftminJob<T>& job) {
  using V = Vec<T>;
  const Curvature<T> curv = tile.curv;
  const T sharpness = curv.inverse_root / positive_value(job.contrast.temperature);
  const int64_t lines = tile.operands.x.lines;
  const int64_t padded = round_up(tile.columns, V::kLanes);
  for (int64_t i = 0; i < tile.rows; ++i) {
    T* const entries = tile.row(i);
    const int64_t line = tile.x_line(i);
    const int64_t target = target_of(job.contrast, line, tile.first_row + i) - tile.first_column;
    const bool has_target = target >= 0 && target < tile.columns;
    tile.to_gaps(i);
    if (has_target) entries[target] = tile.exact_gap(i, target);
    for (int64_t j = 0; j < padded; j += V::kLanes)
      curv.growth(V::load(entries + j)).store(entries + j);
    if (has_target) job.target_growth[line] = std::exchange(entries[target], T(kSkipped));
    for (int64_t j = tile.columns; j < padded; ++j) entries[j] = T(kSkipped);

    V closest = kSkipped;
    for (int64_t j = 0; j < padded; j += V::kLanes)
      closest = smaller(closest, V::load(entries + j));
    Softmin<T> state = job.rows.get(tile.row_slot * lines + line);
    const T least_growth = fold_lanes(closest, smaller<V>);
    if (state.sum == 0) {
      state.nearest = least_growth;
    } else if (least_growth < state.nearest) {
      state.lower(least_growth, sharpness);
    }
    alignas(64) T excess[Tile<T>::kWidth];
    Softmin<V> part{state.nearest, 0, 0, 0};
    for (int64_t j = 0; j < padded; j += V::kLanes)
      excess_over(part.nearest, V::load(entries + j)).store(excess + j);
    const V base = job.contrast.label_smoothing > 0 ? log1p(part.nearest) : 0;
    for (int64_t j = 0; j < padded; j += V::kLanes)
      part.add(V::load(entries + j), V::load(excess + j), base, sharpness);
    state.add_sums(
        {state.nearest, sum_lanes(part.sum), sum_lanes(part.spread), sum_lanes(part.total)});
    job.rows.set(tile.row_slot * lines + line, state);
  }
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

template <class T, class Weights, bool WantsCurvature>
struct PullJob {
  Weights weights;
  Gathered<T> x;
  Gathered<T> y;
  double* bends;  // one per task
};

// Gaps to pulls, in place. Adds to the columns' radial sums, and returns the row's sums.
template <bool WantsCurvature, class T, class Weights>
[[gnu::flatten]] Pull<Vec<T>> to_pulls(const Tile<T>& tile, int64_t i, const Weights& weights,
                                       T* column_radial) {
  using V = Vec<T>;
  alignas(64) T sinh_lengths[Tile<T>::kWidth];
  alignas(64) T distances[Tile<T>::kWidth];
  alignas(64) T entry_weights[Tile<T>::kWidth];
  T* const entries = tile.row(i);
  const int64_t columns = tile.columns;
  const int64_t first_column = tile.first_column;
  const Curvature<T> curv = tile.curv;
  constexpr bool kIsDistance = Weights::kValue == PairValue::kDistance;
  constexpr bool kNeedsDistance = kIsDistance && WantsCurvature;
  const auto distance_at = [&](int64_t j) {
    return kNeedsDistance ? V::load(distances + j) : V(0);
  };

  const auto sinh_length_at = [&](int64_t j) {
    return kIsDistance ? V::load(sinh_lengths + j) : V(0);
  };

  if constexpr (kIsDistance) tile.to_sinh_lengths(entries, sinh_lengths);
  if constexpr (kNeedsDistance) {
    V(0).store(distances + (columns - 1) / V::kLanes * V::kLanes);
    tile.to_distances(entries, sinh_lengths, distances);
  }
  const auto row = weights.row(tile.batch, tile.first_row + i, curv);
  for_each_vector<V>(columns, [&](int64_t j, auto... lanes) {
    const Cursor<T, decltype(lanes)...> cursor(first_column + j, lanes...);
    const V growth = curv.growth(V::load(entries + j), sinh_length_at(j));
    cursor.or_past_end(row.weight(cursor, growth), 0).store(entry_weights + j);
  });

  const Polar<V> x = tile.x_polar(i);
  const auto y = tile.y_polars();
  Pull<V> sums{0, 0, 0};
  for (int64_t j = 0; j < columns; j += V::kLanes) {
    const Pull<V> entry =
        pull_of<Weights::kValue>(curv, x, y(j), V::load(entries + j), sinh_length_at(j),
                                 distance_at(j), V::load(entry_weights + j));
    entry.pull.store(entries + j);
    (V::load(column_radial + j) - entry.radial).store(column_radial + j);
    sums.radial = sums.radial + entry.radial;
    if constexpr (WantsCurvature) sums.bend = sums.bend + entry.bend;
  }
  return sums;
}

// Where a tile adds to one side's products.
template <class T>
struct TileProducts {
  T* data;
  int64_t stride;
  int64_t lines;
  bool started;  // or else they hold nothing yet

  TileProducts(const Gathered<T>& gathered, const Side<T>& side, int64_t slot, int64_t batch,
               int64_t first, int64_t count, bool first_visit)
      : data(gathered.products ? gathered.at(side, slot, batch, first) : nullptr),
        stride(gathered.row_stride),
        lines(count),
        started(!(gathered.in_place && first_visit)) {}

  void start(int64_t dim) {
    for (int64_t k = 0; !started && k < lines; ++k)
      std::memset(data + k * stride, 0, dim * sizeof(T));
    started = true;
  }
};

template <class T, class Weights, bool WantsCurvature>
void finish_tile(Tile<T>& tile, const PullJob<T, Weights, WantsCurvature>& job) {
  using V = Vec<T>;
  using ExactV = typename Tile<T>::ExactV;
  const PairOperands<T>& operands = tile.operands;
  const int64_t columns = tile.columns;
  const int64_t x_at = tile.row_slot * operands.x.lines + tile.x_line(0);
  const int64_t y_at = tile.column_slot * operands.y.lines + tile.y_line(0);
  TileProducts<T> of_x(job.x, operands.x, tile.row_slot, tile.batch, tile.first_row, tile.rows,
                       tile.first_column == 0);
  TileProducts<T> of_y(job.y, operands.y, tile.column_slot, tile.batch, tile.first_column, columns,
                       tile.first_row == 0);
  const T* const y_norms = operands.y.fields + kNorm * operands.y.lines + tile.y_line(0);
  alignas(64) T column_angular[Tile<T>::kWidth] = {};
  alignas(64) T column_radial[Tile<T>::kWidth] = {};
  V bend = 0;

  for (int64_t i = 0; i < tile.rows; ++i) {
    T* const entries = tile.row(i);
    const bool any_redone = tile.to_gaps(i);
    const Pull<V> sums = to_pulls<WantsCurvature>(tile, i, job.weights, column_radial);
    bend = bend + sums.bend;

    // A redone entry would cancel in the products below, so it pulls along its chord.
    const auto pull_along_chord = [&](int64_t j) {
      const T pull = std::exchange(entries[j], 0);
      if (pull == 0) return;
      of_x.start(operands.dim);
      of_y.start(operands.dim);
      tile.along_chord(
          i, j, false, [&](const auto& chord, ExactV element, int64_t at, auto... lanes) {
            const auto add = [&](T* to, ExactV scale) {
              fma(scale, element, ExactV::load(to + at, lanes...)).store(to + at, lanes...);
            };
            if (of_x.data) add(of_x.data + i * of_x.stride, -pull * chord.inverse);
            if (of_y.data) add(of_y.data + j * of_y.stride, pull);
          });
    };
    if (any_redone) tile.for_each_redone(pull_along_chord);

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

  job.bends[tile.task] += sum_lanes(bend);
  const int64_t vectors = ceil_div(operands.dim, V::kLanes);
  if (of_x.data) {
    multiply<T>({tile.values, Tile<T>::kStride, 1, tile.y_z(0), V::kLanes,
                 operands.y_z.inner_stride, of_x.data, of_x.stride},
                tile.rows, vectors, columns, of_x.started);
  }
  if (of_y.data) {
    multiply<T>({tile.values, 1, Tile<T>::kStride, tile.x_z(0), V::kLanes,
                 operands.x_z.inner_stride, of_y.data, of_y.stride},
                columns, vectors, tile.rows, of_y.started);
    for (int64_t j = 0; j < columns; ++j) {
      job.y.sums.angular[y_at + j] += column_angular[j];
      job.y.sums.radial[y_at + j] += column_radial[j];
    }
  }
}

}  // namespace lf::inline LF_TARGET

// The tile that an epilogue sees on the CPU (drivers/pair/engine.h).
//
// Each stage is a short loop of its own over a row in L1. One fused loop would have a chain of
// dependent operations too long for the processor to overlap its iterations.
#pragma once

#include "kernels/cpu/pair/tile.h"

namespace lf::inline LF_TARGET {

// One row, with the lanes along it. Every lane holds its results.
template <class T, class Keys>
struct RowLine {
  using V = Vec<T>;
  Keys keys;
  int64_t batch;
  const T* values;
  Broadcast<T> at;
  int64_t split;
  int64_t first;
  int64_t size;
  bool padded;

  template <class F>
  void for_each(const F& body) const {
    for_each_at([&](int64_t j, const auto&... keys) { body(V::load(values + j), keys...); });
  }
  template <class Stage, class F>
  void for_each(const Stage& stage, const F& body) const {
    alignas(64) T staged[Tile<T>::kWidth];
    for (int64_t j = 0; j < size; j += V::kLanes) stage(V::load(values + j)).store(staged + j);
    for_each_at([&](int64_t j, const auto&... keys) {
      body(V::load(values + j), V::load(staged + j), keys...);
    });
  }

  static V sum(V parts) { return sum_lanes(parts); }
  static V min(V parts) { return fold_lanes(parts, minimum<V>); }
  static bool any(Mask<T> mask) { return lane_bits(mask) != 0; }
  static bool leads() { return true; }

  // Each lane's smallest is another entry.
  V kth_bound(int64_t k) const {
    if (k > V::kLanes) return INFINITY;
    V lowest = INFINITY;
    for (int64_t j = 0; j < size; j += V::kLanes) lowest = minimum(lowest, V::load(values + j));
    V below = 0;
    for (int lane = 0; lane < V::kLanes; ++lane)
      below = where(V(lowest[lane]) < lowest, below + 1, below);
    return -min(where(below < k, -lowest, INFINITY));
  }

  template <class Score, class F>
  void select(V limit, const Score& score, const F& body) const {
    for (int64_t j = 0; j < size; j += V::kLanes) {
      const V value = V::load(values + j);
      unsigned bits = lane_bits(value <= limit);
      if (bits == 0) continue;
      const V scores = score(value);
      for (; bits != 0 && j + __builtin_ctz(bits) < size; bits &= bits - 1)
        body(scores[__builtin_ctz(bits)], first + j + __builtin_ctz(bits));
    }
  }

 private:
  template <class F>
  void for_each_at(const F& body) const {
    const auto own = keys.row(batch, at);
    const auto visit = [&](const auto& other) {
      body(other.index - first, own, keys.column(batch, other));
    };
    for_each_lanes<T>(size, visit, first);
  }
};

// A column in each lane.
template <class T, class Keys>
struct ColumnLine {
  using V = Vec<T>;
  static constexpr bool padded = false;
  Keys keys;
  int64_t batch;
  const T* values;
  Lanes<T, false> at;
  int64_t split;
  int64_t first;
  int64_t size;

  template <class F>
  void for_each(const F& body) const {
    const auto own = keys.column(batch, at);
    for (int64_t i = 0; i < size; ++i)
      body(value(i), keys.row(batch, Broadcast<T>{first + i}), own);
  }
  template <class Stage, class F>
  void for_each(const Stage& stage, const F& body) const {
    V staged[Tile<T>::kHeight];
    for (int64_t i = 0; i < size; ++i) staged[i] = stage(value(i));
    const V* next = staged;
    for_each([&](V value, const auto&... keys) { body(value, *next++, keys...); });
  }

  static V sum(V value) { return value; }
  static V min(V value) { return value; }
  static bool any(Mask<T> mask) { return lane_bits(mask) != 0; }
  static bool leads() { return true; }

 private:
  V value(int64_t i) const { return V::load(values + i * Tile<T>::kStride); }
};

template <class T>
struct EpilogueTile : Tile<T> {
  using Number = Vec<T>;
  using Base = Tile<T>;
  using Base::Base, Base::batch, Base::columns, Base::first_column, Base::first_row, Base::row;
  using Base::kLanes, Base::rows;

  template <class Keys, class... Stages>
  [[gnu::flatten]] void map(const Keys& keys, const Stages&... stages) const {
    for (int64_t i = 0; i < rows; ++i) (map_row(keys, i, stages), ...);
  }

  template <class... Stages>
  [[gnu::flatten]] void store(const Destination& out, const Stages&... stages) const {
    with_format<T, kConvertsHalves>(out.data, out.format, [&](auto* data) {
      const int64_t stride = this->operands.y.count;
      data += this->x_id(0) * stride + first_column;
      for (int64_t i = 0; i < rows; ++i, data += stride) {
        // A tile's rows are too short for the hardware's prefetcher.
        for (int64_t j = 0; j < columns; j += 64 / sizeof(*data))
          __builtin_prefetch(data + 2 * stride + j, 1);
        store_row(i, data, stages...);
      }
    });
  }

  template <class Keys, class F>
  [[gnu::flatten]] void for_each_row(const Keys& keys, const F& body) const {
    for (int64_t i = 0; i < rows; ++i) {
      const bool padded = columns % kLanes != 0;
      if (padded) {
        const Lanes<T, false> last{columns / kLanes * kLanes, static_cast<int>(columns % kLanes)};
        last.masked(Number::load(row(i) + last.index), kSkipped).store(row(i) + last.index);
      }
      body(RowLine<T, Keys>{
          keys, batch, row(i), {first_row + i}, this->row_split, first_column, columns, padded});
    }
  }

  template <class Keys, class F>
  [[gnu::flatten]] void for_each_column(const Keys& keys, const F& body) const {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Lanes<T, false> at{first_column + j, static_cast<int>(min(kLanes, columns - j))};
      body(ColumnLine<T, Keys>{keys, batch, row(0) + j, at, this->column_split, first_row, rows});
    }
  }

 private:
  template <class Keys, class Stage>
  void map_row(const Keys& keys, int64_t i, const Stage stage) const {
    const auto apply = [&, entry_at = this->entries(keys, i), values = row(i),
                        first = first_column](const auto& at) {
      T* const place = values + (at.index - first);
      stage(entry_at(at, Number::load(place))).store(place);
    };
    for_each_lanes<T>(columns, apply, first_column);
  }

  template <class U, class Stage, class... Later>
  void store_row(int64_t i, U* out, const Stage stage, const Later&... later) const {
    if constexpr (sizeof...(later) > 0) {
      map_row(NoKeys{}, i, stage);
      store_row(i, out, later...);
    } else {
      const auto write = [&, entry_at = this->entries(NoKeys{}, i), values = row(i),
                          first = first_column](int64_t j, auto... lanes) {
        const auto entry = entry_at(Lanes<T, true>{first + j}, Number::load(values + j));
        store_rounded(stage(entry), out + j, lanes...);
      };
      for_each_vector<Number>(columns, write);
    }
  }
};

}  // namespace lf::inline LF_TARGET

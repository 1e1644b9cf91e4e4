// One tile of the pair engine on the GPU: from its products to its values, in shared memory.
//
// A warp has 16 rows, and each of its threads a few adjacent columns of them, which it reads and
// writes at once. So a pass over the entries needs no barrier.
#pragma once

#include "kernels/cuda/common/fast_math.cuh"
#include "kernels/cuda/pair/recompute.cuh"
#include "kernels/drivers/pair/engine.h"

namespace lf::inline LF_TARGET {

// Where a tile's products come from.
enum class Products { kTensorCores, kPanel };

constexpr int tile_side(Products from) {
  return from == Products::kTensorCores ? TensorProduct::kSide : 64;
}

template <class T, int Count>
struct alignas(Count * sizeof(T) < 16 ? Count * sizeof(T) : 16) Piece {
  T values[Count];
};

template <class T, Products From, class Measure>
class Tile {
 public:
  // An angle would magnify the errors of approximate functions.
  using Number = std::conditional_t<std::is_same_v<Measure, Gaps>, Fast<T>, T>;
  static constexpr int kSide = tile_side(From);
  static constexpr int kThreads = 2 * kSide;
  static constexpr int kWarpRows = kSide / (kThreads / kWarp);
  static constexpr int kColumns = kSide / kWarp;  // of a thread
  // Threads on different rows can read 16 bytes at a time without bank conflicts.
  static constexpr int kStride = kSide + 16 / sizeof(T);
  static constexpr int kSharedBytes = kSide * kStride * sizeof(T);
  static_assert(From == Products::kPanel || kSharedBytes >= TensorProduct::kSharedBytes);
  using Own = Piece<T, kColumns>;

  const PairOperands<T>& operands;
  const Panel<T>& panel;
  const Curvature<T> curv;
  const int64_t batch;
  const int top;  // within the panel
  const int left;
  const int rows;
  const int columns;
  // A bit for each of this thread's entries, row after row.
  std::uint64_t recomputed = 0;
  std::uint64_t flipped = 0;

  __device__ __forceinline__ Tile(const PairOperands<T>& operands, const Panel<T>& panel, int top,
                                  int left)
      : operands(operands),
        panel(panel),
        curv(positive_value(operands.curv)),
        batch(panel.first_batch + blockIdx.z),
        top(top),
        left(left),
        rows(min(kSide, panel.rows - top)),
        columns(min(kSide, panel.columns - left)) {
    load_fields();
    if (From == Products::kPanel || panel.has_gaps) {
      read_panel();
    } else {
      multiply();
    }
    __syncthreads();
    if (panel.has_gaps) return;
    if (operands.centres.count(batch) > 1) {
      convert_across_centres();
    } else {
      convert([](const auto& x, const auto& y, int, int, T product) {
        return Measure::value(x, y, PairTerms<T>(x, y).scale - product);
      });
    }
    recompute();
    if (panel.keeps_gaps) write_panel();
  }

  static __device__ int own_top() { return thread_index() / kWarp * kWarpRows; }
  static __device__ int own_left() { return lane_index() * kColumns; }
  __device__ int own_rows() const { return min(kWarpRows, rows - own_top()); }

  __device__ int64_t row(int i) const { return panel.first_row + top + i; }
  __device__ int64_t column(int j) const { return panel.first_column + left + j; }
  __device__ int64_t x_id(int i) const { return batch * operands.x.side.count + row(i); }
  __device__ int64_t y_id(int j) const { return batch * operands.y.side.count + column(j); }
  __device__ int64_t in_panel(int i, int j) const {
    return (int64_t{blockIdx.z} * panel.rows + top + i) * panel.stride + left + j;
  }
  static __device__ T& at(int i, int j) {
    extern __shared__ __align__(128) char values[];
    return reinterpret_cast<T*>(values)[i * kStride + j];
  }
  static __device__ Own& own(int i) { return reinterpret_cast<Own&>(at(i, own_left())); }

  // Room for something of each row, or of each column. A barrier must come between two uses.
  template <class U>
  static __device__ U* scratch() {
    static_assert(sizeof(U) <= sizeof(Scratch));
    return reinterpret_cast<U*>(scratch_bytes());
  }

  // Calls body(i, entry_at) for this thread's rows, where entry_at(k, value) is the Entry in its
  // k-th column. Those past the tile's edge repeat the last column, with any value.
  template <class Keys, class F>
  __device__ __forceinline__ void for_each_own_row(const Keys& keys, const F& body) const {
    using RowKey = Aligned<decltype(keys.row(0, Element<Number>{}))>;
    using ColumnKey = decltype(keys.column(0, Element<Number>{}));
    ColumnKey column_keys[kColumns] = {};
    constexpr bool kHasRowKeys = !std::is_same_v<RowKey, Aligned<NoKey>>;
    constexpr bool kHasColumnKeys = !std::is_same_v<ColumnKey, NoKey>;
    // Half of the block loads each side's keys, and they pass through shared memory in turn.
    const int index = thread_index() % kSide;
    const bool for_rows = thread_index() < kSide;
    RowKey own_row;
    Aligned<ColumnKey> own_column;
    if (for_rows) {
      own_row.value = keys.row(batch, Element<Number>{row(min(index, rows - 1))});
    } else {
      own_column.value = keys.column(batch, Element<Number>{column(min(index, columns - 1))});
    }
    if constexpr (kHasColumnKeys) {
      __syncthreads();
      if (!for_rows) scratch<Aligned<ColumnKey>>()[slot_of(index)] = own_column;
      __syncthreads();
      LF_UNROLL
      for (int k = 0; k < kColumns; ++k)
        column_keys[k] = scratch<Aligned<ColumnKey>>()[k * kWarp + lane_index()].value;
    }
    if constexpr (kHasRowKeys) {
      __syncthreads();
      if (for_rows) scratch<RowKey>()[index] = own_row;
      __syncthreads();
    }
    for_each_own_row([&](int r, const Polar<T>& x, const Polar<T>(&y)[kColumns]) {
      RowKey row_key{};
      if constexpr (kHasRowKeys) row_key = scratch<RowKey>()[own_top() + r];
      body(own_top() + r, [&](int k, Number value) {
        return Entry{value,
                     x.template as<Number>(),
                     y[k].template as<Number>(),
                     Measure::kFlips && (flipped >> (r * kColumns + k) & 1) != 0,
                     Element<Number>{column(min(own_left() + k, columns - 1))},
                     row_key.value,
                     column_keys[k]};
      });
    });
  }

 private:
  template <class U>
  struct alignas(sizeof(U) > 8 ? 16 : alignof(U)) Aligned {
    U value;
  };
  struct alignas(16) Scratch {
    char bytes[16 + 8 * sizeof(T)];
  };
  static __device__ Scratch* scratch_bytes() {
    __shared__ Scratch all[kSide];
    return all;
  }

  // The fields of Polar that an ordinary entry needs.
  struct alignas(16) Fields {
    T fields[kKeyHigh];
    T unscale;

    __device__ Polar<T> polar() const {
      Polar<T> out{};
      LF_UNROLL
      for (int k = 0; k < kKeyHigh; ++k) out.field[k] = fields[k];
      return out;
    }
  };
  // The rows', then the columns'. Those past the end repeat the last.
  static __device__ Fields* all_fields() {
    __shared__ Fields all[2 * kSide];
    return all;
  }
  // The lanes' k-th columns lie side by side, which spreads them over the banks.
  static __device__ int slot_of(int j) { return j % kColumns * kWarp + j / kColumns; }
  static __device__ Fields& row_fields(int i) { return all_fields()[i]; }
  static __device__ Fields& column_fields(int j) { return all_fields()[kSide + slot_of(j)]; }

  __device__ __forceinline__ void load_fields() const {
    const auto load = [](const Operand<T>& operand, int64_t id, Fields& to) {
      const Polar<T> polar = operand.side.polar(id);
      Fields loaded;
      LF_UNROLL
      for (int k = 0; k < kKeyHigh; ++k) loaded.fields[k] = polar.field[k];
      loaded.unscale = From == Products::kTensorCores ? operand.unscale[id] : 1;
      to = loaded;
    };
    const int index = thread_index() % kSide;
    if (thread_index() < kSide) {
      load(operands.x, x_id(min(index, rows - 1)), row_fields(index));
    } else {
      load(operands.y, y_id(min(index, columns - 1)), column_fields(index));
    }
  }

  template <class F>
  __device__ __forceinline__ void for_each_own_row(const F& body) const {
    Polar<T> y[kColumns];
    LF_UNROLL
    for (int k = 0; k < kColumns; ++k) y[k] = column_fields(own_left() + k).polar();
    const int count = own_rows();
    LF_KEEP_LOOP
    for (int r = 0; r < count; ++r) body(r, row_fields(own_top() + r).polar(), y);
  }

  __device__ __forceinline__ void multiply() const {
#if __CUDA_ARCH__ >= 800
    if constexpr (From == Products::kTensorCores) {
      const TensorProduct product(operands.halves, {x_id(0), rows},
                                  {operands.x.side.total_rows + y_id(0), columns}, operands.dim,
                                  &at(0, 0));
      product.for_each_pair(
          [](int i) { return row_fields(i).unscale; },
          [](int j) { return column_fields(j).unscale; },
          [](int i, int j, float2 pair) { reinterpret_cast<float2&>(at(i, j)) = pair; });
    }
#else
    __trap();
#endif
  }

  // Rows past the end repeat the last: with no branch between them, the loads overlap.
  __device__ __forceinline__ void read_panel() {
    const T* const from = panel.values + in_panel(0, own_left() < columns ? own_left() : 0);
    Own pieces[kWarpRows];
    LF_UNROLL
    for (int r = 0; r < kWarpRows; ++r)
      pieces[r] = *reinterpret_cast<const Own*>(from + min(own_top() + r, rows - 1) * panel.stride);
    LF_UNROLL
    for (int r = 0; r < kWarpRows; ++r) own(own_top() + r) = pieces[r];
    if (!panel.has_gaps) return;

    int signs = 0;
    LF_UNROLL
    for (int k = 0; k < kWarpRows * kColumns; ++k)
      signs |= sign_word(pieces[k / kColumns].values[k % kColumns]);
    if (signs >= 0) return;
    LF_UNROLL
    for (int r = 0; r < kWarpRows; ++r) {
      unsigned bits = 0;
      LF_UNROLL
      for (int k = 0; k < kColumns; ++k) bits |= sign_word(pieces[r].values[k]) < 0 ? 1U << k : 0;
      if (r < own_rows()) recomputed |= std::uint64_t{bits & inside()} << r * kColumns;
    }
    for_each_recomputed([](int i, int j) { at(i, j) = -at(i, j); });
  }

  // A gap that was recomputed is kept with a minus sign.
  __device__ __forceinline__ void write_panel() const {
    T* to = panel.values + in_panel(own_top(), own_left());
    const int count = own_left() < columns ? own_rows() : 0;
    LF_UNROLL_BY(4)
    for (int r = 0; r < count; ++r, to += panel.stride)
      *reinterpret_cast<Own*>(to) = own(own_top() + r);
    for_each_recomputed([&](int i, int j) { panel.values[in_panel(i, j)] = -at(i, j); });
  }

  template <class F>
  __device__ __forceinline__ void for_each_recomputed(const F& body) const {
    for (std::uint64_t bits = recomputed; bits != 0; bits &= bits - 1) {
      const int bit = __ffsll(static_cast<long long>(bits)) - 1;
      body(own_top() + bit / kColumns, own_left() + bit % kColumns);
    }
  }
  // A bit for each of this thread's columns that is within the tile's edge.
  __device__ unsigned inside() const {
    return (1U << max(0, min(kColumns, columns - own_left()))) - 1;
  }

  static __device__ int sign_word(float value) { return __float_as_int(value); }
  static __device__ int sign_word(double value) { return __double2hiint(value); }

  // Each entry becomes value_of(x, y, i, k, what it holds), and is marked if that has cancelled.
  template <class F>
  __device__ __forceinline__ void convert(const F& value_of) {
    const T threshold =
        operands.threshold + (operands.centres.count(batch) > 1 ? kCrossThreshold<T> : 0);
    for_each_own_row([&](int r, const Polar<T>& x, const Polar<T>(&y)[kColumns]) {
      Own piece = own(own_top() + r);
      bool any = false;
      LF_UNROLL
      for (int k = 0; k < kColumns; ++k) {
        piece.values[k] = value_of(x, y[k], own_top() + r, k, piece.values[k]);
        any |= Measure::cancelled(x, y[k], piece.values[k], threshold);
      }
      own(own_top() + r) = piece;
      if (!__any_sync(kAllLanes, any)) return;
      unsigned bits = 0;
      LF_UNROLL
      for (int k = 0; k < kColumns; ++k)
        bits |= Measure::cancelled(x, y[k], piece.values[k], threshold) ? 1U << k : 0;
      recomputed |= std::uint64_t{bits & inside()} << r * kColumns;
    });
  }

  __device__ __forceinline__ void convert_across_centres() {
    const Memberships<T>& of_x = operands.x.memberships;
    const Memberships<T>& of_y = operands.y.memberships;
    int y_centres[kColumns];
    int places[kColumns];
    LF_UNROLL
    for (int k = 0; k < kColumns; ++k) {
      places[k] = min(own_left() + k, columns - 1);
      y_centres[k] = static_cast<int>(of_y.centre[y_id(places[k])]);
    }
    convert([&](const auto& x, const auto& y, int i, int k, T product) {
      const T* const x_halves = &of_x.half(x_id(i), 0);
      const T* const y_halves = &of_y.half(y_id(0), static_cast<int>(of_x.centre[x_id(i)]));
      const T scale = x_halves[y_centres[k]] * y[kNorm] + x[kNorm] * y_halves[places[k]];
      return Measure::value(x, y, scale - product);
    });
  }

  // In each round, every lane takes the next of its own marked entries.
  __device__ __forceinline__ void recompute() {
    for (std::uint64_t bits = recomputed; __any_sync(kAllLanes, bits != 0); bits &= bits - 1) {
      const bool needed = bits != 0;
      const int bit = needed ? __ffsll(static_cast<long long>(bits)) - 1 : 0;
      const int i = own_top() + bit / kColumns;
      const int j = own_left() + bit % kColumns;
      const Polar<T> x = row_fields(i).polar();
      const Polar<T> y = column_fields(j).polar();
      bool flips = false;
      if constexpr (Measure::kFlips) flips = needed && Measure::flips(x, y, at(i, j));
      const T angular = exact_angular(operands, batch, row(i), column(j), needed, flips);
      if (needed) at(i, j) = Measure::value(x, y, angular);
      flipped |= std::uint64_t{flips} << bit;
    }
  }
};

}  // namespace lf::inline LF_TARGET

// One tile of the pair engine on the CPU: from its products to its values, recomputed where they
// have cancelled.
#pragma once

#include "kernels/cpu/pair/gemm.h"
#include "kernels/cpu/pair/operands.h"
#include "kernels/cpu/simd/lanes.h"
#include "kernels/cpu/simd/vec_math.h"
#include "kernels/drivers/pair/engine.h"

namespace lf::inline LF_TARGET {

// ln(2)^k / k!
struct PowerOfTwoCoefficients {
  static constexpr double at(int k) { return k == 0 ? 1 : at(k - 1) * std::numbers::ln2 / k; }
};

// As in softmin.h, in two thirds of the operations of exp. Below the normal range it gives 0.
template <class T>
[[gnu::always_inline]] inline Vec<T> decayed(const Vec<T>& excess, const Vec<T>& sharpness) {
  using B = FloatBits<T>;
  const Vec<T> power = minimum(excess * (sharpness * std::numbers::log2e), Vec<T>(B::kBias));
  const Vec<T> rounded = B::kRounder - power;
  const Vec<T> fraction = series<PowerOfTwoCoefficients, 7, 14>((B::kRounder - rounded) - power);
  return fraction * B::from((B::of(rounded) + B::kBias) << B::kFraction);
}

template <class T>
struct Tile {
  using V = Vec<T>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int64_t kHeight = 192;
  static constexpr int64_t kWidth = 1024 / sizeof(T);
  static constexpr int64_t kStride = kWidth + 64 / sizeof(T);
  static constexpr int kVectors = kWidth / kLanes;

  const PairOperands<T>& operands;
  const Curvature<T> curv;
  const T threshold;
  T* const values;  // (kHeight, kStride)

  int64_t task = 0;
  int64_t batch = 0;
  int64_t row_split = 0;
  int64_t column_split = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
  // Lane bits. Only Angles flip.
  std::uint16_t recomputed[kHeight][kVectors];
  std::uint16_t flipped[kHeight][kVectors];
  bool any_recomputed[kHeight];

  Tile(const PairOperands<T>& operands, T threshold, T* values)
      : operands(operands),
        curv(operands.curv),
        threshold(threshold + (operands.clustered() ? kCrossThreshold<T> : 0)),
        values(values) {}

  T* row(int64_t i) const { return values + i * kStride; }
  int64_t x_id(int64_t i) const { return batch * operands.x.pitch + first_row + i; }
  int64_t y_id(int64_t j) const { return batch * operands.y.pitch + first_column + j; }
  unsigned lanes_inside(int64_t j) const { return (1U << min(kLanes, columns - j)) - 1; }
  Polar<V> x_polar(int64_t i) const {
    return operands.x.polar(x_id(i), [](const T* at) { return V(*at); });
  }

  // A copy of y's side, indexed from this tile's first column, that stores cannot alias.
  struct Columns {
    Side<T> side;
    int64_t first;
    Polar<V> operator()(int64_t j) const {
      return side.polar(first + j, [](const T* at) { return V::load(at); });
    }
  };
  Columns y_polars() const { return {operands.y, y_id(0)}; }

  const T* x_z(int64_t i) const { return row_at(operands.x_z, batch, first_row + i); }
  const T* y_z(int64_t j) const { return row_at(operands.y_z, batch, first_column + j); }

  template <class Measure>
  [[gnu::flatten]] void form() {
    multiply_operands();
    for (int64_t i = 0; i < rows; ++i) {
      if (operands.clustered()) {
        convert_across_centres<Measure>(i);
      } else {
        convert<Measure>(i, [](const auto& x, const auto& y, int64_t, V product) {
          return Measure::value(x, y, PairTerms<V>(x, y).scale - product);
        });
      }
      if (any_recomputed[i]) recompute<Measure>(i);
    }
  }

  // For a row of gaps that were formed before.
  [[gnu::flatten]] void mark_cancelled(int64_t i) {
    convert<Gaps>(i, [](const auto&, const auto&, int64_t, V gap) { return gap; });
  }

  // Returns a function from (accessor on some columns, value) to their Entry in row i.
  template <class Keys>
  auto entries(const Keys& keys, int64_t i) const {
    const auto row_key = keys.row(batch, Broadcast<T>{first_row + i});
    return [keys, row_key, x = x_polar(i), y = y_polars(), flips = flipped[i], batch = batch,
            first = first_column](const auto& at, V value) {
      const int64_t j = at.index - first;
      return Entry{
          value, x, y(j), lanes_of<T>(flips[j / kLanes]), at, row_key, keys.column(batch, at)};
    };
  }

  template <class F>
  void for_each_recomputed(int64_t i, const F& body) const {
    for (int64_t j = 0; j < columns; j += kLanes) {
      for (unsigned bits = recomputed[i][j / kLanes] & lanes_inside(j); bits != 0; bits &= bits - 1)
        body(j + __builtin_ctz(bits));
    }
  }
  template <class Measure>
  bool is_flipped(int64_t i, int64_t j) const {
    return Measure::kFlips && (flipped[i][j / kLanes] >> j % kLanes & 1U) != 0;
  }

  using ExactV = Vec<Exact<T>>;

  // Calls body(chord, chord's elements, offset, lanes...) along the rows of entry (i, j).
  template <class F>
  [[gnu::always_inline]] Chord<Exact<T>> along_chord(int64_t i, int64_t j, bool flipped,
                                                     const F& body) const {
    const Chord<Exact<T>> chord(operands.x.norm[x_id(i)], operands.y.norm[y_id(j)], curv.value,
                                flipped);
    const T* x = row_at(operands.x.source, batch, first_row + i);
    const T* y = row_at(operands.y.source, batch, first_column + j);
    for_each_vector<ExactV>(operands.dim, [&](int64_t at, auto... lanes) {
      body(chord, chord.element(ExactV::load(x + at, lanes...), ExactV::load(y + at, lanes...)), at,
           lanes...);
    });
    return chord;
  }

 private:
  T exact_angular(int64_t i, int64_t j, bool flipped) const {
    ExactV squares[2] = {};
    const auto chord = along_chord(i, j, flipped, [&](const auto&, ExactV element, auto...) {
      squares[0] = fma(element, element, std::exchange(squares[1], squares[0]));
    });
    return T(chord.angular(sum_lanes(squares[0] + squares[1])));
  }

  [[gnu::noinline]] void multiply_operands() const {
    if (operands.packs_x) return multiply_transposed();
    const int64_t dim = operands.dim;
    multiply<T>({x_z(0), operands.x_z.inner_stride, 1, operands.packed_at(batch, first_column),
                 dim * kLanes, kLanes, values, kStride},
                rows, ceil_div(columns, kLanes), dim, false);
  }

  // With lanes along the rows of x, a piece at a time.
  void multiply_transposed() const {
    constexpr int64_t kPieceColumns = 240;
    constexpr int64_t kPieceRows = kGemmVectors * kLanes;
    const int64_t dim = operands.dim;
    alignas(64) T piece[kPieceColumns][kPieceRows];
    for (int64_t left = 0; left < columns; left += kPieceColumns) {
      const int64_t across = min(kPieceColumns, columns - left);
      for (int64_t top = 0; top < rows; top += kPieceRows) {
        const int64_t down = min(kPieceRows, rows - top);
        multiply<T>(
            {y_z(left), operands.y_z.inner_stride, 1, operands.packed_at(batch, first_row + top),
             dim * kLanes, kLanes, piece[0], kPieceRows},
            across, ceil_div(down, kLanes), dim, false);
        for (int64_t j = 0; j < across; j += kLanes) {
          for (int64_t i = 0; i < down; i += kLanes) {
            transpose_square<T>(
                [&](int k) { return j + k < across ? V::load(piece[j + k] + i) : V(0); }, down - i,
                [&](int k, V value) { value.store(row(top + i + k) + left + j); });
          }
        }
      }
    }
  }

  // Row i becomes value_of(x, y, j, what it holds), and is marked where that has cancelled.
  template <class Measure, class F>
  void convert(int64_t i, const F& value_of) {
    const Polar<V> x = x_polar(i);
    const Columns y_at = y_polars();
    const V share = threshold;
    T* const entries = row(i);
    unsigned any = 0;
    for (int64_t j = 0, count = columns; j < count; j += kLanes) {
      const Polar<V> y = y_at(j);
      const V value = value_of(x, y, j, V::load(entries + j));
      value.store(entries + j);
      any |= recomputed[i][j / kLanes] = lane_bits(Measure::cancelled(x, y, value, share));
      if constexpr (Measure::kFlips) flipped[i][j / kLanes] = 0;
    }
    any_recomputed[i] = any != 0;
  }

  template <class Measure>
  void convert_across_centres(int64_t i) {
    constexpr int kTableVectors = kMaxCentres / kLanes;
    const Memberships<T>& of_x = operands.x_memberships;
    const Memberships<T>& of_y = operands.y_memberships;
    V x_halves[kTableVectors];
    for (int k = 0; k < kTableVectors; ++k) x_halves[k] = V::load(&of_x.half(x_id(i), k * kLanes));
    const T* const y_halves = &of_y.half(y_id(0), static_cast<int>(of_x.centre[x_id(i)]));
    const T* const y_centres = of_y.centre + y_id(0);
    convert<Measure>(i, [&](const auto& x, const auto& y, int64_t j, V product) {
      const auto centres =
          __builtin_convertvector(V::load(y_centres + j).raw, typename Mask<T>::Raw);
      const V scale =
          pick<kTableVectors>(x_halves, centres) * y[kNorm] + x[kNorm] * V::load(y_halves + j);
      return Measure::value(x, y, scale - product);
    });
  }

  template <class Measure>
  [[gnu::noinline]] void recompute(int64_t i) {
    const Polar<V> x = x_polar(i);
    T* const entries = row(i);
    for (int64_t j = 0; j < columns; j += kLanes) {
      std::uint16_t& bits = recomputed[i][j / kLanes];
      if (bits == 0) continue;
      const Polar<V> y = y_polars()(j);
      const V value = V::load(entries + j);
      if constexpr (Measure::kFlips)
        flipped[i][j / kLanes] = bits & lane_bits(Measure::flips(x, y, value));
      const auto equal = same_row(x, y) & lanes_of<T>(bits);
      where(equal, V(0), value).store(entries + j);
      bits &= ~lane_bits(equal);
    }
    for_each_recomputed(i, [&](int64_t j) {
      entries[j] = Measure::value(operands.x.polar(x_id(i)), operands.y.polar(y_id(j)),
                                  exact_angular(i, j, is_flipped<Measure>(i, j)));
    });
  }
};

}  // namespace lf::inline LF_TARGET

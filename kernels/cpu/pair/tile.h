// One tile of the pair engine on the CPU: its products, and their conversion row by row.
//
// Each conversion is a short loop of its own over a row in L1. One fused loop would have a chain
// of dependent operations too long for the processor to overlap its iterations.
#pragma once

#include "kernels/cpu/pair/gemm.h"
#include "kernels/cpu/pair/operands.h"
#include "kernels/cpu/simd/lanes.h"
#include "kernels/cpu/simd/vec_math.h"
#include "kernels/math/pair/angle.h"

namespace lf::inline LF_TARGET {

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
  // Lane bits, for the row last converted.
  unsigned recomputed[kVectors] = {};
  unsigned flipped[kVectors] = {};  // of those recomputed, the angles whose chords turn y round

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

  void multiply_operands() const {
    if (operands.packs_x) return multiply_transposed();
    const int64_t dim = operands.dim;
    multiply<T>({x_z(0), operands.x_z.inner_stride, 1, operands.packed_at(batch, first_column),
                 dim * kLanes, kLanes, values, kStride},
                rows, ceil_div(columns, kLanes), dim, false);
  }

  // Products to gaps. Returns whether any entry had to be recomputed.
  bool to_gaps(int64_t i) {
    const Polar<V> x = x_polar(i);
    const Columns y = y_polars();
    const V share = threshold;
    const int64_t count = columns;
    T* const entries = row(i);
    unsigned any = 0;
    for (int64_t j = 0; j < count; j += kLanes) {
      const PairTerms<V> terms(x, y(j));
      const V gap = terms.gap(V::load(entries + j));
      gap.store(entries + j);
      any |= recomputed[j / kLanes] = lane_bits(gap < share * terms.scale);
    }
    if (any) recompute_row(i);
    return any != 0;
  }

  // From the products of row i at columns j on.
  AngleTerms<V> angle_terms(int64_t i, int64_t j, const Polar<V>& x, const Polar<V>& y) {
    const V scale = PairTerms<V>(x, y).scale;
    AngleTerms<V> terms(x, y, scale - V::load(row(i) + j));
    recomputed[j / kLanes] = lane_bits(terms.cancelled(scale, threshold)) & lanes_inside(j);
    if (recomputed[j / kLanes] != 0) recompute_angles(i, j, terms);
    flipped[j / kLanes] = recomputed[j / kLanes] & lane_bits(terms.flipped());
    return terms;
  }

  // Gaps to distances, from and to rows of the tile's width.
  void to_sinh_lengths(const T* gaps, T* out) const {
    const Curvature<T> local = curv;
    for (int64_t j = 0, count = columns; j < count; j += kLanes) {
      local.sinh_length(V::load(gaps + j)).store(out + j);
    }
  }
  template <class U>
  void to_distances(const T* gaps, const T* sinh_lengths, U* out) const {
    const Curvature<T> local = curv;
    for_each_vector<V>(columns, [&](int64_t j, auto... lanes) {
      store_rounded(local.distance(V::load(gaps + j), V::load(sinh_lengths + j)), out + j,
                    lanes...);
    });
  }

  template <class F>
  void for_each_recomputed(const F& body) const {
    for (int64_t j = 0; j < columns; j += kLanes) {
      for (unsigned bits = recomputed[j / kLanes]; bits != 0; bits &= bits - 1) {
        body(j + __builtin_ctz(bits));
      }
    }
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

  T exact_angular(int64_t i, int64_t j, bool flipped = false) const {
    ExactV squares[2] = {};
    const auto chord = along_chord(i, j, flipped, [&](const auto&, ExactV element, auto...) {
      squares[0] = fma(element, element, std::exchange(squares[1], squares[0]));
    });
    return T(chord.angular(sum_lanes(squares[0] + squares[1])));
  }
  T exact_gap(int64_t i, int64_t j) const {
    const PairTerms<T> terms(operands.x.polar(x_id(i)), operands.y.polar(y_id(j)));
    return terms.radial + exact_angular(i, j);
  }

 private:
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

  [[gnu::noinline]] void recompute_angles(int64_t i, int64_t j, AngleTerms<V>& terms) const {
    for (unsigned bits = recomputed[j / kLanes]; bits != 0; bits &= bits - 1) {
      const int lane = __builtin_ctz(bits);
      AngleTerms<T> one(operands.x.polar(x_id(i)), operands.y.polar(y_id(j + lane)),
                        terms.apart[lane]);
      one.recompute(exact_angular(i, j + lane, one.flipped()));
      const auto here = V::iota() == V(lane);
      terms.apart = where(here, one.apart, terms.apart);
      terms.together = where(here, one.together, terms.together);
    }
  }

  [[gnu::noinline]] void recompute_row(int64_t i) {
    const Polar<V> x = x_polar(i);
    const Columns y = y_polars();
    T* const entries = row(i);
    for (int64_t j = 0; j < columns; j += kLanes) {
      unsigned& bits = recomputed[j / kLanes];
      if (bits == 0) continue;
      const Polar<V> others = y(j);
      const V gap = V::load(entries + j);
      const auto equal = same_row(x, others) & (gap < threshold * PairTerms<V>(x, others).scale);
      where(equal, V(0), gap).store(entries + j);
      bits &= ~lane_bits(equal) & lanes_inside(j);
    }
    for_each_recomputed([&](int64_t j) { entries[j] = exact_gap(i, j); });
  }
};

}  // namespace lf::inline LF_TARGET

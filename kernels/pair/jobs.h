// What a pair engine can be asked to do with the entries of its tiles.
//
// Formulas that look at columns take a cursor: one column on the GPU, a vector of them on the CPU.
// It has `column`, `load(pointer)`, which reads at that column, and `is(index)`.
#pragma once

#include "kernels/access.h"
#include "kernels/math/polar.h"
#include "kernels/math/softmin.h"
#include "kernels/pair/heap.h"

namespace lf::inline LF_TARGET {

// Whether `pull` is preceded by a sweep whose products it could use again, and if so whether the
// two may go a strip of rows at a time. With kPulls, other engines have done all but y's products.
enum class Reuse { kNone, kByRows, kWhole, kPulls };

struct PairOptions {
  bool backward = false;
  bool strict = false;  // see redo_threshold
  Reuse reuse = Reuse::kNone;
  int64_t max_row_slots = INT64_MAX;
  // x is y, and an entry may be left out if its mirror image is not.
  bool mirrored = false;
};

// Writes every entry.
template <class T>
struct StoreJob {
  PairValue value;
  Destination out;
};

// The two points of an exterior angle, which lies at the parent.
template <class N>
struct Corner {
  Polar<N> parent;
  Polar<N> child;

  LF_FN Corner(PairValue value, const Polar<N>& x, const Polar<N>& y) {
    LF_UNROLL
    for (int k = 0; k < kPolarFields; ++k) {
      parent.field[k] = value == PairValue::kAngle ? x.field[k] : y.field[k];
      child.field[k] = value == PairValue::kAngle ? y.field[k] : x.field[k];
    }
  }
};

// Writes every angle or score.
template <class T>
struct AngleJob {
  PairValue value;
  Destination out;

  template <class N>
  LF_FN N entry(const Polar<N>& x, const Polar<N>& y, const AngleTerms<N>& terms) const {
    const Corner<N> corner(value, x, y);
    return T(value == PairValue::kAngle ? 1 : -1) * terms.angle(corner.parent, corner.child);
  }
};

// Keeps each row's k best entries, in one heap per slot.
template <class T>
struct SelectJob {
  int64_t k;
  bool largest;
  int64_t lines;
  Candidate<T>* items;
  int64_t* sizes;

  LF_FN Heap<T> heap(int64_t slot, int64_t line) const {
    return {items + (slot * lines + line) * k, sizes[slot * lines + line], k};
  }
  // As in torch.topk, NaN counts as the largest.
  template <class N>
  LF_FN N key(const N& distance) const {
    const N ordered = smaller(N(INFINITY), distance);
    return largest ? -ordered : ordered;
  }
  LF_FN T distance(T key) const { return magnitude(key) < T(INFINITY) ? magnitude(key) : T(NAN); }
};

// Four values per line in four planes, so that a vector of lines loads at once.
template <template <class> class Record, class T>
struct Planes {
  T* data;
  int64_t size;  // of a plane

  template <class F>
  LF_FN auto get(int64_t index, const F& load) const {
    const T* at = data + index;
    return Record<decltype(load(at))>{load(at), load(at + size), load(at + 2 * size),
                                      load(at + 3 * size)};
  }
  LF_FN Record<T> get(int64_t index) const {
    return get(index, [](const T* at) { return *at; });
  }
  template <class N, class F>
  LF_FN void set(int64_t index, const Record<N>& record, const F& store) const {
    const auto& [first, second, third, fourth] = record;
    store(first, data + index);
    store(second, data + index + size);
    store(third, data + index + 2 * size);
    store(fourth, data + index + 3 * size);
  }
  LF_FN void set(int64_t index, const Record<T>& record) const {
    set(index, record, [](T value, T* at) { *at = value; });
  }
};

// The column that row `row` is paired with; -1 if it is ignored.
template <class T>
LF_FN int64_t target_of(const Contrast<T>& contrast, int64_t line, int64_t row) {
  if (!contrast.target) return row;
  const int64_t target = contrast.target[line];
  if (target == contrast.ignore_index) return -1;
  return target < 0 ? INT64_MAX : target;
}

// Folds each row, and each column if symmetric, into a Softmin per slot. The target's entry is
// always redone, and goes to `target_growth`.
template <class T>
struct SoftminJob {
  Contrast<T> contrast;
  Planes<Softmin, T> rows;     // (row slots, batch, n)
  Planes<Softmin, T> columns;  // (column slots, batch, m)
  T* target_growth;
};

struct StoredRow {
  const void* data;
  Format format;
};

template <class T>
LF_FN StoredRow stored_row(const Source& matrix, int64_t batch, int64_t row) {
  const int64_t size = bytes_of<T>(matrix.format);
  return {static_cast<const char*>(matrix.data) + offset_of(matrix, batch, row) * size,
          matrix.format};
}

struct NoColumn {};

// Backward jobs give ∂loss/∂value for each entry: `row` and `column` once for each, then
// the row's `weight`. This one reads them from a matrix, which the CPU does a row at a time.
template <class T, PairValue Value>
struct MatrixWeights {
  static constexpr PairValue kValue = Value;
  Source upstream;

  struct Row {
    StoredRow entries;
    template <class Cursor, class N>
    LF_FN N weight(const Cursor& cursor, NoColumn /*column*/, const N& /*growth*/) const {
      return cursor.load(entries);
    }
  };
  template <class Cursor>
  LF_FN NoColumn column(int64_t /*batch*/, const Cursor& /*cursor*/) const {
    return {};
  }
  LF_FN Row row(int64_t batch, int64_t index, const Curvature<T>& /*curv*/) const {
    return {stored_row<T>(upstream, batch, index)};
  }
};

template <class T, bool Symmetric>
struct SoftmaxWeights {
  static constexpr PairValue kValue = PairValue::kDistance;
  Contrast<T> contrast;
  int64_t n;
  Planes<SoftmaxSlope, T> rows;
  Planes<SoftmaxSlope, T> columns;

  struct Row {
    SoftmaxSlope<T> own;
    int64_t target;
    T sharpness;

    template <class Cursor, class Column, class N>
    LF_FN N weight(const Cursor& cursor, const Column& column, const N& growth) const {
      const SoftmaxSlope<N> slope{own.nearest, own.soft, own.flat, own.at_target};
      N elsewhere = slope.elsewhere(growth, sharpness);
      N at_target = slope.at_target;
      if constexpr (Symmetric) {
        const SoftmaxSlope<N> down{column.nearest, column.soft, column.flat, column.at_target};
        elsewhere = elsewhere + down.elsewhere(growth, sharpness);
        at_target = at_target + down.at_target;
      }
      return choose(cursor.is(target), at_target, elsewhere);
    }
  };
  template <class Cursor>
  LF_FN auto column(int64_t batch, const Cursor& cursor) const {
    if constexpr (Symmetric) {
      return columns.get(batch * n, [&](const T* at) { return cursor.load(at); });
    } else {
      return NoColumn{};
    }
  }
  LF_FN Row row(int64_t batch, int64_t index, const Curvature<T>& curv) const {
    const int64_t line = batch * n + index;
    return {rows.get(line), target_of(contrast, line, index),
            curv.inverse_root / positive_value(contrast.temperature)};
  }
};

// One entry's part in the gradients.
template <class N>
struct Pull {
  N pull;      // ∂loss/∂(the angular term)
  N radial_x;  // cosh r · ∂loss/∂ρ, with the angular term held
  N radial_y;
  N bend;  // κ·∂loss/∂κ
};

// Entries with no weight, or at distance 0, give zeros even beside a NaN.
template <PairValue Value, class T, class N>
LF_FN Pull<N> pull_of(const Curvature<T>& curv, const Polar<N>& x, const Polar<N>& y, const N& gap,
                      const N& sinh_length, const N& distance, const N& weight) {
  const PairTerms<N> terms(x, y);
  auto idle = weight == N(0);
  N pull = -weight;
  N bend = weight * (1 / curv.value);
  if constexpr (Value == PairValue::kDistance) {
    const N inverse = N(1) / sinh_length;
    idle = idle | (gap == N(0));
    pull = weight * inverse;
    bend = weight * curv.bend(gap, inverse, distance);
  }
  const N radial = choose(idle, N(0), pull * terms.slope);
  return {choose(idle, N(0), pull), radial, -radial,
          choose(idle, N(0), bend + pull * gap_bend(terms.radial, x, y))};
}

// With θ the angle at the origin and β the triangle's angle at y, the exterior angle φ has
//
//   ∂φ/∂θ = sinh r_y·cos β/sinh δ,   ∂φ/∂r_x = sin φ·coth δ,   ∂φ/∂r_y = −sin β/sinh δ.
//
// Where `flipped`, the angular term is ρ_x·ρ_y + x·y. A collinear pair gives zeros.
template <class T, class N, class Flag>
LF_FN Pull<N> pull_of_angle(const Curvature<T>& curv, const Polar<N>& x, const Polar<N>& y,
                            const AngleTerms<N>& angle, const Flag& flipped, const N& weight) {
  const PairTerms<N> terms(x, y);
  const N gap = terms.radial + angle.apart;
  const N sideways = angle.sideways();
  const auto idle = (weight == N(0)) | ((sideways == N(0)) & (N(0) <= gap));

  const N inverse = N(1) / curv.sinh_length(gap);
  const N cosh_x = x.cosh_radius();
  const N cosh_y = y.cosh_radius();
  const N of_theta =
      (cosh_y * (angle.apart * inverse) - y[kNorm] * (terms.slope * inverse)) * inverse;
  const N pull = choose(flipped, -weight, weight) * of_theta / sideways;
  // Holding the angular term while a norm grows turns θ back.
  const N turned = pull * choose(flipped, angle.together, angle.apart);
  const N lean = weight * (sideways * inverse);
  const N of_x = (lean * ((1 + curv.value * gap) * inverse) - cosh_x * turned) / x[kNorm];
  const N of_y = -(lean * inverse + cosh_y * turned) / y[kNorm];
  const N bend = (T(0.5) * curv.value) * weight * of_theta * (sideways / (cosh_x * cosh_y));
  return {choose(idle, N(0), pull), choose(idle, N(0), of_x), choose(idle, N(0), of_y),
          choose(idle, N(0), bend)};
}

// The backward job for angles and scores, which are not functions of their gaps.
template <class T>
struct AngleWeights {
  PairValue value;
  Source upstream;

  template <class N, class Flag>
  LF_FN Pull<N> pull(const Curvature<T>& curv, const Polar<N>& x, const Polar<N>& y,
                     const AngleTerms<N>& terms, const Flag& flipped, const N& weight) const {
    const Corner<N> corner(value, x, y);
    const bool at_x = value == PairValue::kAngle;
    const Pull<N> found =
        pull_of_angle(curv, corner.parent, corner.child, terms, flipped, at_x ? weight : -weight);
    return at_x ? found : Pull<N>{found.pull, found.radial_y, found.radial_x, found.bend};
  }
};

// Partial sums of κ·∂loss/∂κ, in device memory.
struct BendSums {
  double* data;
  int64_t count;
};

// What the ops add up over their lines.
struct Totals {
  double bend = 0;
  double temperature = 0;
  double loss = 0;
  double counted = 0;
  double row_term = 0;

  friend LF_FN Totals operator+(const Totals& a, const Totals& b) {
    return {a.bend + b.bend, a.temperature + b.temperature, a.loss + b.loss, a.counted + b.counted,
            a.row_term + b.row_term};
  }
};

// The gradients of curvature and temperature, as terms still to be added.
template <class T>
struct ScalarGradients {
  Scalar<T> curv;
  PairGradients<T> grads;
  BendSums bends;
  const T* temperature_terms = nullptr;
  int64_t lines = 0;

  int64_t count() const { return most(lines, bends.count); }
  LF_FN Totals term(int64_t index) const {
    return {index < bends.count ? bends.data[index] : 0.0,
            index < lines ? double(temperature_terms[index]) : 0.0};
  }
  LF_FN void finish(const Totals& totals) const {
    if (grads.curv) *grads.curv = T(totals.bend / positive_value(curv));
    if (grads.temperature) *grads.temperature = T(totals.temperature);
  }
};

template <class Engine, class T>
void finish_scalars(Engine& engine, const ScalarGradients<T>& scalars) {
  if (!scalars.grads.curv && !scalars.grads.temperature) return;
  engine.total(
      scalars.count(), [=] LF_LAMBDA(int64_t index) { return scalars.term(index); },
      [=] LF_LAMBDA(const Totals& totals) { scalars.finish(totals); });
}

}  // namespace lf::inline LF_TARGET

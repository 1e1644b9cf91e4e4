// The gap of a pair of points, (cosh δ − 1)/κ, arranged around one matrix product.
//
// With ρ = ‖x‖ and r the radius, gap = (cosh(r_x − r_y) − 1)/κ + (ρ_x·ρ_y − x·y): a radial and an
// angular term, both positive. The angular term does not change when x becomes z = x − ρ·centre:
//
//   ρ_x·ρ_y − x·y = ρ_y·‖z_x‖²/(2ρ_x) + ρ_x·‖z_y‖²/(2ρ_y) − z_x·z_y = scale − z_x·z_y
//
// With the mean direction as centre, z is small when the rows bunch up, and so is the cancellation.
//
// Several clusters get a centre each. For x about centre a and y about centre b, the scale becomes
// ρ_y·cross_half(x, b) + ρ_x·cross_half(y, a), which is the same as above when a = b.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/math/scalar/number.h"

namespace lf::inline LF_TARGET {

// What the pair formulas need of one row, computed in double and then rounded.
enum PolarField {
  kNorm,      // ρ
  kHalf,      // ‖z‖²/(2ρ)
  kRiseHigh,  // (e^r − 1)/√κ, in two parts since differences of it are taken
  kRiseLow,
  kDecay,    // e^−r
  kTanh,     // tanh r
  kDrop,     // 1 − 1/cosh r
  kKeyHigh,  // the row's product with a fixed pseudo-random vector
  kKeyLow,
  kPolarFields,
};

template <class N>
struct Polar {
  N field[kPolarFields];
  LF_FN const N& operator[](PolarField index) const { return field[index]; }
  LF_FN N cosh_radius() const { return N(0.5) * (field[kDecay] + 1 / field[kDecay]); }

  template <class M>
  LF_FN Polar<M> as() const {
    if constexpr (std::is_same_v<M, N>) {
      return *this;
    } else {
      Polar<M> out;
      LF_UNROLL
      for (int k = 0; k < kPolarFields; ++k) out.field[k] = M(field[k]);
      return out;
    }
  }
};

// Element `index` of the pseudo-random vector (SplitMix64's mixer).
LF_FN double key_weight(std::uint64_t index) {
  std::uint64_t bits = (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return static_cast<double>(static_cast<std::int64_t>(bits ^ (bits >> 31))) * 0x1p-63;
}

template <class T, class F64>
LF_FN auto usable_row(const F64& squared_norm) {
  return squared_norm < F64(kSingle<T> ? FLT_MAX : DBL_MAX);
}

// A vanishing row counts as the origin, so that every ratio of two norms is in range.
template <class T, class F64>
LF_FN F64 row_norm(const F64& squared_norm) {
  const auto counts =
      usable_row<T>(squared_norm) & (F64(kSingle<T> ? 1e-30 : 1e-290) < squared_norm);
  return where(counts, sqrt(squared_norm), F64(0));
}

// In double, for rounding to T. An unusable row has norm 0 and a NaN rise, so only its own entries
// are spoilt.
template <class T, class Usable, class F64>
LF_FN Polar<F64> make_polar(const Usable& usable, const F64& norm, const F64& squared_z,
                            const F64& key, double curv) {
  const F64 sinh_r = sqrt(curv) * norm;
  const F64 cosh_r = sqrt(1 + sinh_r * sinh_r);
  const F64 tanh_half = sinh_r / (1 + cosh_r);
  const F64 tanh_r = sinh_r / cosh_r;
  const F64 rise = where(usable, norm * (1 + tanh_half), F64(NAN));
  return {{norm, where(norm > F64(0), squared_z / (2 * norm), F64(0)), rise,
           rise - rounded_to<T>(rise), 1 / (sinh_r + cosh_r), tanh_r, tanh_half * tanh_r, key,
           key - rounded_to<T>(key)}};
}

// Of a row, towards some centre: `squared_z` is taken about that one, which lies at the squared
// distance `separation` from the row's own.
LF_FN double cross_half(double norm, double squared_z, double separation) {
  return norm > 0 ? squared_z / (2 * norm) - norm * separation / 4 : 0;
}

// A float row so near to its centre's ray lies on it, so duplicates have nothing to recompute.
template <class T>
LF_FN bool on_centre(double norm, double squared_z) {
  return kSingle<T> && squared_z < 1e-28 * norm * norm;
}

template <class N>
struct PairTerms {
  N radial;
  N scale;  // with each row about its own centre, which bounds the product's terms
  N slope;  // sinh(r_x − r_y)/√κ

  LF_FN PairTerms(const Polar<N>& x, const Polar<N>& y) {
    const N rise = (x[kRiseHigh] - y[kRiseHigh]) + (x[kRiseLow] - y[kRiseLow]);
    const N x_factor = rise * (N(0.5) * x[kDecay]);
    const N y_factor = rise * y[kDecay];
    radial = x_factor * y_factor;
    slope = x_factor + N(0.5) * y_factor;
    scale = x[kHalf] * y[kNorm] + x[kNorm] * y[kHalf];
  }
};

// An entry whose gap is below this share of its scale is recomputed from the rows.
//
// `product_error` bounds the matrix product's error relative to ‖z_x‖·‖z_y‖, which is at most the
// scale. Rounding z adds 2 roundoffs of the scale, and forming the scale 4. Any gap above the
// threshold is then within the tolerance, and a distance or an angle within half of it.
template <class T>
inline constexpr double kGapTolerance = kSingle<T> ? 1.6e-4 : 1e-12;
template <class T>
LF_FN T recompute_threshold(double product_error, bool strict) {
  // A softmax magnifies the error. Unlike a long sum, these roundings often come near their bound.
  const double roundings = strict ? 24 : 6;
  return T((product_error + roundings * kRoundoff<T>) / kGapTolerance<T>);
}
// Added with several centres: a cross half may be negative, though by no more than the row's own.
template <class T>
inline constexpr T kCrossThreshold = T(8 * kRoundoff<T> / kGapTolerance<T>);

// Bounds the error of a sum of `dim` products taken in runs of `run`, in any order within a run.
// Each addition errs by a roundoff of its result, which is at most the sum of its terms'
// magnitudes, and over all terms that is at most the product of the norms.
template <class T>
LF_FN double blocked_sum_error(std::int64_t dim, std::int64_t run) {
  const std::int64_t joins = (dim - 1) / run;
  return kRoundoff<T> * double((dim < run ? dim : run) + joins);
}

// Among pairs already found to be very close, equal radius and key mean equal rows. This spares a
// batch full of duplicates the slow path.
template <class N>
LF_FN auto same_row(const Polar<N>& x, const Polar<N>& y) {
  return (x[kKeyHigh] == y[kKeyHigh]) & (x[kKeyLow] == y[kKeyLow]) &
         (x[kRiseHigh] == y[kRiseHigh]) & (x[kRiseLow] == y[kRiseLow]);
}

// x − (high + low)·y
template <class N>
LF_FN N chord_element(const N& high, const N& low, const N& x, const N& y) {
  return fma(-low, y, fma(-high, y, x));
}

// The slow path: the angular term from the chord x − (ρ_x/ρ_y)·y, with the ratio in two parts.
template <class T>
struct Chord {
  T high;
  T low;
  T inverse;     // 0 when either row is the origin
  T unresolved;  // squared lengths below this are rounding

  // `flipped` turns y round, which gives ρ_x·ρ_y + x·y.
  LF_FN Chord(double x_norm, double y_norm, double curv, bool flipped = false) {
    // Only past radius 23 does the ratio's own rounding matter. That gives NaN, not a guess.
    unresolved = T(curv * x_norm * y_norm > 0x1p66 ? 0x1p-80 * x_norm * x_norm : 0);
    const bool defined = x_norm > 0 && y_norm > 0;
    const double ratio = defined ? (flipped ? -x_norm : x_norm) / y_norm : 0;
    high = T(ratio);
    low = T(ratio - high);
    inverse = defined ? 1 / abs(high) : 0;
  }
  template <class N>
  LF_FN N element(const N& x, const N& y) const {
    return chord_element(N(high), N(low), x, y);
  }
  // The angular term's gradients, as multiples of the chord.
  LF_FN T x_slope() const { return inverse; }
  LF_FN T y_slope() const { return high < 0 ? 1 : -1; }
  LF_FN T angular(T squared_length) const {
    return squared_length > 0 && squared_length < unresolved ? T(NAN)
                                                             : squared_length * inverse / 2;
  }
};

// The gradient of the loss through one entry.
template <class N>
struct EntryGrad {
  N angular;   // ∂loss/∂(the angular term)
  N radial_x;  // cosh r · ∂loss/∂ρ, with the angular term held
  N radial_y;
  N log_curv;  // κ·∂loss/∂κ
};

// A row's gradient is row_weight·x − Σ g·y, over the other side's rows y and each entry's
// g = EntryGrad::angular. That sum is taken as Σ g·z, plus each centre times Σ g·ρ over its rows.
// `angular` is all of Σ g·ρ, and `radial` the sum of the radial parts.
struct RowGradient {
  double row_weight;

  LF_FN RowGradient(double norm, double curv, double angular, double radial)
      : row_weight(norm > 0 ? (angular + radial / sqrt(1 + curv * norm * norm)) / norm : 0) {}

  // An unusable row whose entries have no gradient gets zeros, whatever it holds.
  template <class N>
  LF_FN N element(const N& x, const N& others) const {
    return (row_weight == 0 ? N(0) : N(row_weight) * x) - others;
  }
};

}  // namespace lf::inline LF_TARGET

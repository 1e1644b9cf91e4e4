// The gap (cosh δ − 1)/κ of a pair of points, arranged around one matrix product.
//
// With ρ = ‖x‖ and r the radius, gap = (cosh(r_x − r_y) − 1)/κ + (ρ_x·ρ_y − x·y): a radial and an
// angular term, both positive. The angular term does not change when x becomes z = x − ρ·centre:
//
//   ρ_x·ρ_y − x·y = ρ_y·‖z_x‖²/(2ρ_x) + ρ_x·‖z_y‖²/(2ρ_y) − z_x·z_y = scale − z_x·z_y
//
// With the mean direction as centre, z is small when the rows bunch up, and so is the cancellation.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/math/number.h"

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
    Polar<M> out;
    LF_UNROLL
    for (int k = 0; k < kPolarFields; ++k) out.field[k] = field[k];
    return out;
  }
};

// Element `index` of the pseudo-random vector (SplitMix64's mixer).
LF_FN double key_weight(std::uint64_t index) {
  std::uint64_t bits = (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return static_cast<double>(static_cast<std::int64_t>(bits ^ (bits >> 31))) * 0x1p-63;
}

template <class T, class Wide>
LF_FN auto usable_row(const Wide& squared_norm) {
  return squared_norm < Wide(kSingle<T> ? FLT_MAX : DBL_MAX);
}

// A vanishing row counts as the origin, so that every ratio of two norms is in range.
template <class T, class Wide>
LF_FN Wide row_norm(const Wide& squared_norm) {
  const auto counts =
      usable_row<T>(squared_norm) & (Wide(kSingle<T> ? 1e-30 : 1e-290) < squared_norm);
  return choose(counts, sqrt(squared_norm), Wide(0));
}

// In double, for rounding to T. An unusable row has norm 0 and a NaN rise, so only its own entries
// are spoilt.
template <class T, class Usable, class Wide>
LF_FN Polar<Wide> make_polar(const Usable& usable, const Wide& norm, const Wide& squared_z,
                             const Wide& key, double curv) {
  const Wide sinh_r = sqrt(curv) * norm;
  const Wide cosh_r = sqrt(1 + sinh_r * sinh_r);
  const Wide tanh_half = sinh_r / (1 + cosh_r);
  const Wide tanh_r = sinh_r / cosh_r;
  const Wide rise = choose(usable, norm * (1 + tanh_half), Wide(NAN));
  return {{norm, choose(norm > Wide(0), squared_z / (2 * norm), Wide(0)), rise,
           rise - rounded_to<T>(rise), 1 / (sinh_r + cosh_r), tanh_r, tanh_half * tanh_r, key,
           key - rounded_to<T>(key)}};
}

template <class N>
struct PairTerms {
  N radial;
  N scale;
  N slope;  // sinh(r_x − r_y)/√κ

  LF_FN PairTerms(const Polar<N>& x, const Polar<N>& y) {
    const N rise = (x[kRiseHigh] - y[kRiseHigh]) + (x[kRiseLow] - y[kRiseLow]);
    const N of_x = rise * (N(0.5) * x[kDecay]);
    const N of_y = rise * y[kDecay];
    radial = of_x * of_y;
    slope = of_x + N(0.5) * of_y;
    scale = x[kHalf] * y[kNorm] + x[kNorm] * y[kHalf];
  }

  LF_FN N gap(const N& product) const { return radial + (scale - product); }
};

// An entry whose gap is below this share of its scale is redone from the rows.
//
// `product_error` bounds the matrix product's error relative to ‖z_x‖·‖z_y‖, which is at most the
// scale. Rounding z adds 2 roundoffs of the scale, and forming the scale 4. Any gap above the
// threshold is then within the tolerance, and a distance or an angle within half of it.
template <class T>
LF_FN T redo_threshold(double product_error, bool strict) {
  const double tolerance = kSingle<T> ? 1.6e-4 : 1e-12;
  // A softmax magnifies the error. Unlike a long sum, these roundings often come near their bound.
  const double roundings = strict ? 24 : 6;
  return T((product_error + roundings * kRoundoff<T>) / tolerance);
}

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
    inverse = defined ? 1 / magnitude(high) : 0;
  }
  template <class N>
  LF_FN N element(const N& x, const N& y) const {
    return chord_element(N(high), N(low), x, y);
  }
  // The angular term's gradients, as multiples of the chord.
  LF_FN T of_x() const { return inverse; }
  LF_FN T of_y() const { return high < 0 ? 1 : -1; }
  LF_FN T angular(T squared_length) const {
    return squared_length > 0 && squared_length < unresolved ? T(NAN)
                                                             : squared_length * inverse / 2;
  }
};

// (tanh(δ/2) − δ/2)/δ³, in powers of δ².
struct BendCoefficients {
  static LF_FN constexpr double at(int k) {
    const double of_tanh[] = {-1. / 3,    2. / 15,         -17. / 315,
                              62. / 2835, -1382. / 155925, 21844. / 6081075};
    return of_tanh[k] / (8 << 2 * k);
  }
};

template <class T>
struct Curvature {
  T value;
  T root;
  T inverse_root;

  LF_FN explicit Curvature(T curv) : value(curv), root(sqrt(curv)), inverse_root(1 / root) {}

  // sinh(δ)/√κ, which is 1/(∂distance/∂gap).
  template <class N>
  LF_FN N sinh_length(const N& gap) const {
    // Past this the 2 is lost to rounding, and the product could overflow.
    return choose(gap > N(T(kSingle<T> ? 1e8 : 1e17) / value), root * gap,
                  sqrt(gap * (value * gap + 2)));
  }
  // e^δ − 1
  template <class N>
  LF_FN N growth(const N& gap, const N& sinh_length) const {
    return fma(N(value), gap, root * sinh_length);
  }
  template <class N>
  LF_FN N growth(const N& gap) const {
    return growth(gap, sinh_length(gap));
  }
  template <class N>
  LF_FN N distance(const N& gap, const N& sinh_length) const {
    return inverse_root * log1p(growth(gap, sinh_length));
  }
  template <class N>
  LF_FN N distance(const N& gap) const {
    return distance(gap, sinh_length(gap));
  }
  template <class N>
  LF_FN N inner(const N& gap) const {
    return -(gap + 1 / value);
  }

  // κ·∂distance/∂κ at a fixed gap: (tanh(δ/2) − δ/2)/√κ, by its series where that cancels.
  template <class N>
  LF_FN N bend(const N& gap, const N& inverse_sinh_length, const N& distance) const {
    const N z = value * distance * distance;
    return choose(z < N(kSingle<T> ? 0.75 : 0.02), distance * z * series<BendCoefficients, 6, 6>(z),
                  gap * inverse_sinh_length - T(0.5) * distance);
  }
};

// An exterior angle needs both ρ_x·ρ_y ∓ x·y, so it is redone when either cancels.
template <class N>
struct AngleTerms {
  N norms;
  N apart;  // the angular term
  N together;

  AngleTerms() = default;
  LF_FN AngleTerms(const Polar<N>& x, const Polar<N>& y, const N& angular)
      : norms(x[kNorm] * y[kNorm]), apart(angular), together(2 * norms - angular) {}

  LF_FN auto cancelled(const N& scale, const N& threshold) const {
    return (apart < threshold * scale) | (together < threshold * (scale + norms));
  }
  LF_FN auto flipped() const { return together < apart; }
  // Takes the smaller of the two from its chord.
  LF_FN void redo(const N& exact) {
    const bool was_flipped = flipped();
    apart = was_flipped ? 2 * norms - exact : exact;
    together = was_flipped ? exact : 2 * norms - exact;
  }

  // ρ_x·ρ_y·sin θ, for the angle θ at the origin. A chord no longer than the rounding of its ratio
  // counts as none.
  LF_FN N sideways() const {
    const N length = root(apart) * root(together);
    return choose(length <= N(kSingle<N> ? 0x1p-46 : 0x1p-49) * norms, N(0), length);
  }

  // At x, towards y; as ExteriorAngle in ops/cones.h, with both lengths times ρ_x.
  LF_FN N angle(const Polar<N>& x, const Polar<N>& y) const {
    const N outward = -(x[kNorm] * PairTerms<N>(x, y).slope + x.cosh_radius() * apart);
    const N across = sideways();
    return atan2(across, choose(across + magnitude(outward) <= N(0), N(1), outward));
  }
};

// κ·∂gap/∂κ with the rows held. Only the radial term depends on κ.
template <class N>
LF_FN N gap_bend(const N& radial, const Polar<N>& x, const Polar<N>& y) {
  return N(-0.5) * radial * (x[kDrop] + (1 - x[kDrop]) * y[kDrop] + x[kTanh] * y[kTanh]);
}

// A row's gradient is of_row·x − of_centre·centre − Σ pull·z_other, with the Pull of
// pair/jobs.h: `angular` is Σ pull·ρ_other and `radial` is the sum of its radial parts. At the
// origin the first term vanishes.
struct RowGradient {
  double of_row;
  double of_centre;

  LF_FN RowGradient(double norm, double curv, double angular, double radial)
      : of_row(norm > 0 ? (angular + radial / sqrt(1 + curv * norm * norm)) / norm : 0),
        of_centre(angular) {}

  // An unusable row that nothing pulls on gets zeros, whatever it holds.
  template <class N>
  LF_FN N element(const N& x, const N& centre, const N& product) const {
    return (of_row == 0 ? N(0) : N(of_row) * x) - N(of_centre) * centre - product;
  }
};

}  // namespace lf::inline LF_TARGET

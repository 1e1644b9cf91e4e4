// One side of a pair problem, prepared for the tiles.
#pragma once

#include <functional>

#include "kernels/access.h"
#include "kernels/math/polar.h"

namespace lf::inline LF_TARGET {

// The centre is the mean direction of this many rows of y, evenly spaced.
inline constexpr int64_t kCentreSample = 64;

// Against few rows, centring a row costs more than redoing all of its entries would.
template <class T>
bool worth_centring(const PairProblem<T>& problem) {
  return least(problem.n, problem.m) >= 48 && problem.n * problem.m >= 16384;
}

// A line is a row of x or of y, counted across the batch, which has `pitch` lines to an entry.
template <class T>
struct Side {
  Strided<T> source;
  int64_t count;
  int64_t pitch;
  int64_t lines;
  T* fields;  // (kPolarFields, lines)
  double* norm;

  Side(Context& context, const Strided<T>& rows, int64_t batch, int64_t count, int64_t pitch)
      : source(rows),
        count(count),
        pitch(pitch),
        lines(batch * pitch),
        fields(allocate<T>(context, kPolarFields * lines)),
        norm(allocate<double>(context, lines)) {}

  // `store(value, pointer)` rounds one line's value, or several lines'.
  template <class Wide, class F>
  LF_FN void set(int64_t line, const Polar<Wide>& polar, const F& store) const {
    store(polar[kNorm], norm + line);
    LF_UNROLL
    for (int k = 0; k < kPolarFields; ++k) store(polar.field[k], fields + k * lines + line);
  }

  // Fields that the caller does not use are never loaded.
  template <class F>
  LF_FN auto polar(int64_t line, const F& load) const {
    Polar<decltype(load(fields))> out;
    LF_UNROLL
    for (int k = 0; k < kPolarFields; ++k) out.field[k] = load(fields + k * lines + line);
    return out;
  }
  LF_FN Polar<T> polar(int64_t line) const {
    return polar(line, [](const T* at) { return *at; });
  }
};

// Sums that several workers build for the same lines, each in its own slot, so that they are added
// in a fixed order and need no atomics.
template <class T>
struct LineSums {
  T* angular = nullptr;  // (slots, lines); null when this side needs no gradient
  T* radial = nullptr;
  int64_t slots = 0;

  LF_FN void add(int64_t index, T to_angular, T to_radial) const {
    const T before = radial[index];
    angular[index] += to_angular;
    radial[index] = before + to_radial;
  }

  // Workers may share the slots: each takes every `step`th, and `total` adds up their sums.
  template <class Total = std::identity>
  LF_FN RowGradient gradient(const Side<T>& side, int64_t line, T curv, int first = 0, int step = 1,
                             const Total& total = {}) const {
    double angular_sum = 0;
    double radial_sum = 0;
    for (int64_t slot = first; slot < slots; slot += step) {
      angular_sum += angular[slot * side.lines + line];
      radial_sum += radial[slot * side.lines + line];
    }
    return {side.norm[line], curv, total(angular_sum), total(radial_sum)};
  }
};

}  // namespace lf::inline LF_TARGET

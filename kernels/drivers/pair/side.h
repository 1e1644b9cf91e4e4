// One side of a pair problem, prepared for the tiles.
#pragma once

#include <functional>

#include "kernels/api/indexing.h"
#include "kernels/api/pair.h"
#include "kernels/math/pair/polar.h"

namespace lf::inline LF_TARGET {

// The centre is the mean direction of this many rows of y, evenly spaced.
inline constexpr int64_t kCentreSample = 64;

// Against few rows, centring a row costs more than recomputing all of its entries would.
template <class T>
bool worth_centring(const PairProblem<T>& problem) {
  return min(problem.n, problem.m) >= 48 && problem.n * problem.m >= 16384;
}

// A row_id counts the rows of one side across the batch, with `pitch` of them to a batch entry.
template <class T>
struct Side {
  Strided<T> source;
  int64_t count;
  int64_t pitch;
  int64_t total_rows;
  T* fields;  // (kPolarFields, rows)
  double* norm;

  Side(Context& context, const Strided<T>& rows, int64_t batch, int64_t count, int64_t pitch)
      : source(rows),
        count(count),
        pitch(pitch),
        total_rows(batch * pitch),
        fields(allocate<T>(context, kPolarFields * total_rows)),
        norm(allocate<double>(context, total_rows)) {}

  // `store(value, pointer)` rounds one row's value, or several rows'.
  template <class F64, class F>
  LF_FN void set(int64_t row_id, const Polar<F64>& polar, const F& store) const {
    store(polar[kNorm], norm + row_id);
    LF_UNROLL
    for (int k = 0; k < kPolarFields; ++k) store(polar.field[k], fields + k * total_rows + row_id);
  }

  // Fields that the caller does not use are never loaded.
  template <class F>
  LF_FN auto polar(int64_t row_id, const F& load) const {
    Polar<decltype(load(fields))> out;
    LF_UNROLL
    for (int k = 0; k < kPolarFields; ++k) out.field[k] = load(fields + k * total_rows + row_id);
    return out;
  }
  LF_FN Polar<T> polar(int64_t row_id) const {
    return polar(row_id, [](const T* at) { return *at; });
  }
};

// Sums that several workers build for the same rows, each in its own split, so that they are added
// in a fixed order and need no atomics.
template <class T>
struct SplitSums {
  T* angular = nullptr;  // (splits, rows); null when this side needs no gradient
  T* radial = nullptr;
  int64_t splits = 0;

  LF_FN void add(int64_t index, T to_angular, T to_radial) const {
    const T before = radial[index];
    angular[index] += to_angular;
    radial[index] = before + to_radial;
  }

  // Workers may share the splits: each takes every `step`th, and `total` adds up their sums.
  template <class Total = std::identity>
  LF_FN RowGradient gradient(const Side<T>& side, int64_t row_id, T curv, int first = 0,
                             int step = 1, const Total& total = {}) const {
    double angular_sum = 0;
    double radial_sum = 0;
    for (int64_t split = first; split < splits; split += step) {
      angular_sum += angular[split * side.total_rows + row_id];
      radial_sum += radial[split * side.total_rows + row_id];
    }
    return {side.norm[row_id], curv, total(angular_sum), total(radial_sum)};
  }
};

}  // namespace lf::inline LF_TARGET

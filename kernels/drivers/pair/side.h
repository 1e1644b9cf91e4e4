// One side of a pair problem, prepared for the tiles.
#pragma once

#include "kernels/api/indexing.h"
#include "kernels/api/pair.h"
#include "kernels/math/pair/polar.h"

namespace lf::inline LF_TARGET {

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

// A sum that several workers build for each row, each in its own split, so that they are added in a
// fixed order and need no atomics.
template <class T>
struct SplitSums {
  T* data = nullptr;  // (splits, rows); null when this side needs no gradient
  int64_t splits = 0;
  int64_t total_rows = 0;

  LF_FN T& at(int64_t split, int64_t row_id) const { return data[split * total_rows + row_id]; }
  // Of every `step`th split.
  LF_FN double sum(int64_t row_id, int first = 0, int step = 1) const {
    double total = 0;
    for (int64_t split = first; split < splits; split += step) total += at(split, row_id);
    return total;
  }
};

}  // namespace lf::inline LF_TARGET

// The arguments of the row ops. Each runs over outer × inner rows, after broadcasting.
#pragma once

#include "kernels/api/views.h"

namespace lf {

inline constexpr int kMaxRows = 3;
inline constexpr int kMaxResults = 2;

template <class T>
struct RowProblem {
  int op = 0;  // index into RowOps
  int64_t outer = 0;
  int64_t inner = 0;
  int64_t dim = 0;             // space components
  bool space_only = false;     // points and tangents have no time column
  Source rows[kMaxRows] = {};  // at the first space component
  Scalar<T> curv = {};
  Scalar<T> param = {};
};

struct RowResults {
  Destination out[kMaxResults] = {};
};

// The gradient of a broadcast input, in the input's own shape and in the type computed in.
struct Summed {
  int64_t size = 0;  // in elements; 0 for a gradient with one entry per broadcast row
  int64_t width = 0;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;  // 0 or `width`
};

template <class T>
struct RowGradients {
  Source grad_output[kMaxResults] = {};  // in one format; at the first space component
  Destination rows[kMaxRows] = {};
  T* curv = nullptr;  // (outer, inner)
  T* param = nullptr;
  Summed summed[kMaxRows] = {};  // only on a back end that `sums_broadcasts`
};

// For forward-mode derivatives, whose every Format is kNative.
template <class T>
struct RowTangents {
  Source rows[kMaxRows] = {};  // at the first space component
  Scalar<T> curv = {};
  Scalar<T> param = {};
  RowResults results = {};
};

}  // namespace lf

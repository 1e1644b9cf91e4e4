// The arguments of the ops on every pair of a row of x and a row of y.
#pragma once

#include "kernels/api/views.h"

namespace lf {

template <class T>
struct PairProblem {
  int64_t batch = 0;
  int64_t n = 0;
  int64_t m = 0;
  int64_t dim = 0;
  Strided<T> x;  // (batch, n) rows, at the first space component
  Strided<T> y;  // (batch, m)
  Scalar<T> curv;
};

// A null gradient is not needed.
template <class T>
struct PairGradients {
  bool space_only = false;
  T* x = nullptr;  // (batch, n, dim + time)
  T* y = nullptr;  // (batch, m, dim + time)
  T* curv = nullptr;
  T* temperature = nullptr;
};

// kScore is minus the exterior angle at y, towards x.
enum class PairValue { kDistance, kInner, kScore };

inline constexpr int64_t kIgnoreNothing = INT64_MIN;

template <class T>
struct InfoNceOptions {
  const int64_t* target = nullptr;  // (batch, n); null pairs row i with row i
  int64_t ignore_index = kIgnoreNothing;
  Scalar<T> temperature = {};
  T label_smoothing = 0;
  bool symmetric = false;
};

enum class Reduction { kNone, kMean, kSum };

// An unreduced loss leaves its backward pass this many values for each softmax.
inline constexpr int kStatsPerSoftmax = 4;

}  // namespace lf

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
  T* bias = nullptr;
};

// kScore is minus the exterior angle at y, towards x.
enum class PairValue { kDistance, kLorentzianSquare, kInner, kScore };

inline constexpr int64_t kIgnoreNothing = INT64_MIN;

// An entry matches if its two rows have equal ids. Both are null if there are none.
struct PairIds {
  const int64_t* x = nullptr;  // (batch, n)
  const int64_t* y = nullptr;  // (batch, m)
};

// With neither `target` nor `positives`, row i is paired with row i.
template <class T>
struct InfoNceOptions {
  const int64_t* target = nullptr;  // (batch, n)
  int64_t ignore_index = kIgnoreNothing;
  PairIds positives = {};
  PairIds exclude = {};
  Scalar<T> temperature = {};
  T label_smoothing = 0;
  bool symmetric = false;
};

enum class Reduction { kNone, kMean, kSum };

// What an unreduced loss leaves its backward pass. A softmax's first value counts its matches.
inline constexpr int kStatsPerSoftmax = 6;
template <class T>
struct SoftmaxStats {
  T* rows = nullptr;     // (batch, n, kStatsPerSoftmax)
  T* columns = nullptr;  // (batch, m, kStatsPerSoftmax), if symmetric
};

template <class T>
struct SigmoidOptions {
  PairIds positives = {};
  Scalar<T> temperature = {};
  Scalar<T> bias = {};
};

}  // namespace lf

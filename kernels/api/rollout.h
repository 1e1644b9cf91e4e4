// The arguments of one step of a rollout, over batch × n rows.
#pragma once

#include "kernels/api/pair.h"
#include "kernels/api/row.h"

namespace lf {

// A rollout's status has one plane of integers for each of these.
enum RolloutPlane { kSteps, kPrediction, kLive, kDiverged, kRolloutPlanes };

template <class T>
struct RolloutStep {
  RowProblem<T> move;    // the op that proposes each row's next state
  PairProblem<T> pairs;  // from `state` to the prototypes
  Scalar<T> radius;      // one per row
  // The previous step's results; null at the start.
  const T* last_state = nullptr;
  const T* last_scores = nullptr;
  const int64_t* last_status = nullptr;
  T* state = nullptr;         // (rows, dim + 1)
  T* scores = nullptr;        // (rows, m)
  int64_t* status = nullptr;  // (kRolloutPlanes, rows)
};

}  // namespace lf

// One row's bookkeeping after a rollout step. The engines supply the loops over its elements.
#pragma once

#include "kernels/api/rollout.h"
#include "kernels/drivers/accessor.h"

namespace lf::inline LF_TARGET {

template <class T>
LF_FN bool is_finite(T value) {
  return abs(value) < T(INFINITY);
}

// The closest distance and the best score over some of a row's classes. NaN never wins.
template <class T>
struct ArgMin {
  T closest = T(INFINITY);
  T score = T(INFINITY);
  int64_t index = -1;

  friend LF_FN ArgMin operator+(ArgMin a, const ArgMin& b) {
    a.closest = minimum(a.closest, b.closest);
    if (b.score < a.score || (b.score == a.score && b.index < a.index)) {
      a.score = b.score;
      a.index = b.index;
    }
    return a;
  }
};

template <class T>
struct StepUpdate {
  const RolloutStep<T>& step;
  int64_t row;
  int64_t count;
  int64_t width;
  bool at_start;
  bool was_live;
  bool accepted;

  // `step.state` holds the proposals. A proposal's time is the root of its squared norm, so it is
  // finite only if all of it is.
  LF_FN StepUpdate(const RolloutStep<T>& step, int64_t row)
      : step(step),
        row(row),
        count(step.pairs.batch * step.pairs.n),
        width(step.pairs.dim + 1),
        at_start(!step.last_status),
        was_live(at_start || last(kLive) != 0),
        accepted(was_live && is_finite(step.state[row * width])) {}

  LF_FN bool restores_state() const { return !accepted && !at_start; }

  // The running score after this distance, for the accessor's classes.
  template <class N, class At>
  LF_DEVICE_FN N score(const N& distance, const At& at) const {
    if (at_start) return distance;
    const N before = at.load(step.last_scores + row * step.pairs.m);
    return accepted ? before + distance : before;
  }

  LF_FN void finalize(const ArgMin<T>& best_so_far) const {
    int64_t* status = step.status + row;
    const bool arrived = best_so_far.closest <= value_at(step.radius, 0, row);
    status[kSteps * count] = at_start ? 0 : last(kSteps) + accepted;
    status[kPrediction * count] = best_so_far.index;
    status[kLive * count] = accepted && !arrived;
    status[kDiverged * count] = was_live ? !accepted : last(kDiverged);
  }

 private:
  LF_FN int64_t last(RolloutPlane plane) const { return step.last_status[plane * count + row]; }
};

}  // namespace lf::inline LF_TARGET

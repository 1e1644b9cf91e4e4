// Which row a thread works on.
#pragma once

#include "kernels/api/row.h"
#include "kernels/cuda/common/collectives.cuh"

namespace lf::inline LF_TARGET {

struct RowPosition {
  int64_t row;
  int64_t outer;
  int64_t inner;
  bool stores;  // groups past the last row repeat it, to take part in shuffles and barriers

  template <class T>
  __device__ __forceinline__ void move_to(const RowProblem<T>& problem, int64_t index) {
    row = index;
    outer = problem.outer == 1 ? 0 : row / problem.inner;
    inner = row - outer * problem.inner;
  }
};

}  // namespace lf::inline LF_TARGET

// The row engine over some of a problem's rows, on the calling thread.
#pragma once

#include "kernels/cpu/parallel.h"

namespace lf::inline LF_TARGET {

template <class T>
void rows(const RowProblem<T>& problem, Destination out, Range range);

// A gradient that is summed gets the range's rows from its start on.
template <class T>
void rows_backward(const RowProblem<T>& problem, const RowGradients<T>& grads, Range range);

}  // namespace lf::inline LF_TARGET

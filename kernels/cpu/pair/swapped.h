// Against a few rows of y most lanes would be idle, so the two sides change places. That gains
// 1.3 to 2.1 times on up to ten classes of few components.
#pragma once

#include "kernels/cpu/pair/engine.h"
#include "kernels/cpu/transpose.h"
#include "kernels/drivers/pair/pairwise.h"

namespace lf::inline LF_TARGET {

template <class T>
bool gains_from_swap(const PairProblem<T>& p, PairValue value) {
  constexpr int64_t kLanes = Vec<T>::kLanes;
  return value != PairValue::kScore && p.m > 1 && p.m <= kLanes + kLanes / 4 && p.n >= 16 * kLanes;
}

template <class T>
PairProblem<T> swapped(const PairProblem<T>& p) {
  return {.batch = p.batch, .n = p.m, .m = p.n, .dim = p.dim, .x = p.y, .y = p.x, .curv = p.curv};
}

template <class T>
void* allocate_entries(Context& context, const PairProblem<T>& p, Format format) {
  return allocate<char>(context, p.batch * p.n * p.m * bytes_of<T>(format));
}

template <class T>
void pairwise_either_way(Context& context, const PairProblem<T>& p, PairValue value,
                         Destination out) {
  if (!gains_from_swap(p, value)) return pairwise<PairEngine<T>>(context, p, value, out);
  void* const entries = allocate_entries(context, p, out.format);
  pairwise<PairEngine<T>>(context, swapped(p), value, {entries, out.format});
  transpose<T>(context, {p.batch, p.m, p.n, {{entries, p.n * p.m, p.n}, out.format}, out.data});
}

template <class T>
void pairwise_backward_either_way(Context& context, const PairProblem<T>& p, PairValue value,
                                  const Source& grad_output, const PairGradients<T>& grads) {
  if (!gains_from_swap(p, value))
    return pairwise_backward<PairEngine<T>>(context, p, value, grad_output, grads);
  void* const entries = allocate_entries(context, p, grad_output.format);
  transpose<T>(context, {p.batch, p.n, p.m, grad_output, entries});
  pairwise_backward<PairEngine<T>>(
      context, swapped(p), value, {{entries, p.n * p.m, p.n}, grad_output.format},
      {.space_only = grads.space_only, .x = grads.y, .y = grads.x, .curv = grads.curv});
}

}  // namespace lf::inline LF_TARGET

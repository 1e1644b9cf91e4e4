// How the CPU hands a matrix of entries, or a selection, to the pair engine: whole or in parts, and
// either way round.
#pragma once

#include "kernels/cpu/pair_parts.h"
#include "kernels/flow_backend.h"
#include "kernels/pair/driver.h"

namespace lf::inline LF_TARGET {

// Against a few rows of y most lanes would be idle, so the two sides change places.
template <class T>
bool is_better_turned(const PairProblem<T>& p, PairValue value) {
  constexpr int64_t kLanes = Vec<T>::kLanes;
  return !is_angle(value) && p.m > 1 && p.m <= kLanes + kLanes / 4 && p.n >= 16 * kLanes;
}

template <class T>
PairProblem<T> turned(const PairProblem<T>& p) {
  return {p.batch, p.m, p.n, p.dim, p.y, p.x, p.curv};
}

template <class T>
void* allocate_entries(Context& context, const PairProblem<T>& p, Format format) {
  return allocate<char>(context, p.batch * p.n * p.m * bytes_of<T>(format));
}

// Writes the transpose of each matrix of a problem's entries.
template <class T>
void transpose(Context& context, const PairProblem<T>& p, Source from, void* to) {
  from.element_stride = std::exchange(from.inner_stride, 1);
  const auto repack = kSingle<T> ? kFlowBackend.f32.repack : kFlowBackend.f64.repack;
  repack(context, {p.batch, p.m, p.n, from, to});
}

template <class Engine, class T>
void pairwise_either_way(Context& context, const PairProblem<T>& p, PairValue value,
                         Destination out) {
  if (!is_better_turned(p, value)) return pairwise<Engine>(context, p, value, out);
  void* const entries = allocate_entries(context, p, out.format);
  pairwise<Engine>(context, turned(p), value, {entries, out.format});
  transpose(context, turned(p), {{entries, p.n * p.m, p.n}, out.format}, out.data);
}

template <class Engine, class T>
void pairwise_backward_either_way(Context& context, const PairProblem<T>& p, PairValue value,
                                  const Source& upstream, const PairGradients<T>& grads) {
  if (!is_better_turned(p, value))
    return pairwise_backward<Engine>(context, p, value, upstream, grads);
  void* const entries = allocate_entries(context, p, upstream.format);
  transpose(context, p, upstream, entries);
  pairwise_backward<Engine>(context, turned(p), value, {{entries, p.n * p.m, p.n}, upstream.format},
                            {grads.space_only, grads.y, grads.x, grads.curv});
}

template <class T>
void pairwise_in_parts(Context& context, const PairProblem<T>& problem, PairValue value,
                       Destination out) {
  Parts<T> parts(context, problem);
  if (parts.count == 1) return pairwise_either_way<PairEngine<T>>(context, problem, value, out);
  parts.by_rows([&](Part<T>& part) {
    const int64_t skipped = part.lines.begin * problem.m * bytes_of<T>(out.format);
    pairwise_either_way<PartEngine<T>>(part, part.problem, value,
                                       {static_cast<char*>(out.data) + skipped, out.format});
  });
}

template <class T>
void pairwise_backward_in_parts(Context& context, const PairProblem<T>& problem, PairValue value,
                                const Source& upstream, const PairGradients<T>& grads) {
  Parts<T> parts(context, problem, grads);
  if (parts.count == 1)
    return pairwise_backward_either_way<PairEngine<T>>(context, problem, value, upstream, grads);
  parts.template with_gradients<0>([&](Part<T>& part, const PairGradients<T>& own, T* /*terms*/) {
    Source given = upstream;
    given.data = stored_row<T>(upstream, 0, part.lines.begin).data;
    pairwise_backward_either_way<PartEngine<T>>(part, part.problem, value, given, own);
  });
}

// A pair that only one of its rows has met goes to both, so that tied pairs share a gradient
// evenly.
template <class T>
void tell_partners(const PairProblem<T>& p, T* values, int64_t* indices) {
  for (int64_t batch = 0; batch < p.batch; ++batch, values += p.n, indices += p.n) {
    for (int64_t row = 0; row < p.n; ++row) {
      const int64_t partner = indices[row];
      if (!(values[partner] < values[row])) continue;
      values[partner] = values[row];
      indices[partner] = row;
    }
  }
}

template <class T>
void select_in_parts(Context& context, const PairProblem<T>& problem, int64_t k, bool largest,
                     T* values, int64_t* indices) {
  Parts<T> parts(context, problem);
  if (parts.count == 1) {
    select<PairEngine<T>>(context, problem, k, largest, values, indices);
    if (is_mirrored(problem, k, largest) && problem.n >= kLeastMirrored)
      tell_partners(problem, values, indices);
    return;
  }
  parts.by_rows([&](Part<T>& part) {
    const int64_t first = part.lines.begin * k;
    select<PartEngine<T>>(part, part.problem, k, largest, values + first, indices + first);
  });
}

}  // namespace lf::inline LF_TARGET

// The pair ops, written once over an engine that walks the tiles. An engine has:
//
//   Engine(context, problem, options)   prepares both sides
//   row_slots, column_slots             how many workers may share a row, or a column
//   zeros<U>(count)                     cleared device memory
//   sweep(job)                          a forward job of jobs.h
//   pull(weights, gradients, ready)     writes the rows' gradients and returns BendSums. It calls
//                                       ready(first, count) before it needs those lines' weights,
//                                       and a sweep from within covers just them
//   each(first, count, f)               f(index), in any order
//   each_line(first, count, job)        job(at), where `at` is a cursor of kernels/cursor.h
//   total(count, term, finish)          finish(the sum of term(index)), in a fixed order
//
// An engine that ClosesLines (contrast.h) sweeps a SoftminJob by sweep(job, first, count, close).
#pragma once

#include "kernels/entry.h"
#include "kernels/math/row_ops.h"
#include "kernels/pair/contrast.h"

namespace lf::inline LF_TARGET {

template <class Engine, class T>
void pairwise(Context& context, const PairProblem<T>& problem, PairValue value, Destination out) {
  if (value == PairValue::kDistance && least(problem.n, problem.m) == 1) {
    // No row of the longer side is used twice, so a product would save nothing.
    RowProblem<T> pairs{RowOps::index_of<Distance>(),
                        problem.batch,
                        problem.n * problem.m,
                        problem.dim,
                        true,
                        {as_source(problem.x), as_source(problem.y)},
                        problem.curv,
                        {}};
    pairs.rows[problem.n == 1 ? 0 : 1].inner_stride = 0;
    rows(context, pairs, out);
  } else if (is_angle(value)) {
    Engine(context, problem, {.strict = true}).sweep(AngleJob<T>{value, out});
  } else {
    Engine(context, problem, {}).sweep(StoreJob<T>{value, out});
  }
}

template <class Engine, class T>
void pairwise_backward(Context& context, const PairProblem<T>& problem, PairValue value,
                       const Source& upstream, const PairGradients<T>& grads) {
  Engine engine(context, problem, {.backward = true, .strict = is_angle(value)});
  const auto pull = [&](const auto& weights) {
    const BendSums bends = engine.pull(weights, grads, [](int64_t, int64_t) {});
    finish_scalars(engine, ScalarGradients<T>{problem.curv, grads, bends});
  };
  if (value == PairValue::kDistance) pull(MatrixWeights<T, PairValue::kDistance>{upstream});
  if (value == PairValue::kInner) pull(MatrixWeights<T, PairValue::kInner>{upstream});
  if (is_angle(value)) pull(AngleWeights<T>{value, upstream});
}

template <class T>
bool is_mirrored(const PairProblem<T>& problem, int64_t k, bool largest) {
  return largest && k == 1 && problem.n == problem.m && problem.x == problem.y;
}

template <class Engine, class T>
void select(Context& context, const PairProblem<T>& problem, int64_t k, bool largest, T* values,
            int64_t* indices) {
  // Every slot holds k candidates per row, and one thread merges them.
  const bool mirrored = is_mirrored(problem, k, largest);
  Engine engine(context, problem, {.max_row_slots = most(1, 128 / k), .mirrored = mirrored});
  const int64_t lines = problem.batch * problem.n;
  const int64_t slots = engine.row_slots;
  const SelectJob<T> job{k, largest, lines, allocate<Candidate<T>>(context, slots * lines * k),
                         engine.template zeros<int64_t>(slots * lines)};
  engine.sweep(job);
  engine.each(0, lines, [=] LF_LAMBDA(int64_t line) {
    const Heap<T> best = job.heap(0, line);
    for (int64_t slot = 1; slot < slots; ++slot) {
      const Heap<T> other = job.heap(slot, line);
      for (int64_t at = 0; at < other.size; ++at) best.offer(other.items[at]);
    }

    for (int64_t rank = k - 1; rank >= 0; --rank) {
      const Candidate<T> next = best.pop_worst();
      values[line * k + rank] = job.distance(next.key);
      indices[line * k + rank] = next.index;
    }
  });
}

// A back end's table for one type.
template <class Engine, class T>
constexpr Kernels<T> make_kernels() {
  return {rows<T>,
          rows_backward<T>,
          pairwise<Engine, T>,
          pairwise_backward<Engine, T>,
          select<Engine, T>,
          line_losses<Engine, T>,
          line_losses_backward<Engine, T>,
          reduced_loss<T>,
          reduced_loss_backward<T>,
          pick_by_label<T>,
          sum_by_label<T>,
          rollout_step<T>};
}

}  // namespace lf::inline LF_TARGET

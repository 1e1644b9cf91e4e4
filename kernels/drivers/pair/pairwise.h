// The matrix of every pair's value, and its backward pass, over a pair engine (see epilogues.h).
#pragma once

#include "kernels/drivers/entry_points.h"
#include "kernels/drivers/pair/epilogues.h"
#include "kernels/math/row/ops.h"

namespace lf::inline LF_TARGET {

template <class Engine, class T>
void pairwise(Context& context, const PairProblem<T>& problem, PairValue value, Destination out) {
  if (value == PairValue::kDistance && min(problem.n, problem.m) == 1) {
    // No row of the longer side is used twice, so a product would save nothing.
    RowProblem<T> pairs{.op = RowOps::index_of<Distance>(),
                        .outer = problem.batch,
                        .inner = problem.n * problem.m,
                        .dim = problem.dim,
                        .space_only = true,
                        .rows = {as_source(problem.x), as_source(problem.y)},
                        .curv = problem.curv};
    pairs.rows[problem.n == 1 ? 0 : 1].inner_stride = 0;
    rows(context, pairs, {{out}});
  } else if (value == PairValue::kScore) {
    Engine(context, problem, {.strict = true}).run_tiles(ScoreEpilogue<T>{out});
  } else {
    Engine(context, problem, {}).run_tiles(StoreEpilogue<T>{value, out});
  }
}

template <class Engine, class T>
void pairwise_backward(Context& context, const PairProblem<T>& problem, PairValue value,
                       const Source& grad_output, const PairGradients<T>& grads) {
  Engine engine(context, problem, {.backward = true, .strict = value == PairValue::kScore});
  const auto run = [&](const auto& weights) {
    const GradCurvSums grad_curv_sums = engine.backward(weights, grads, [](int64_t, int64_t) {});
    finish_scalars(engine, ScalarGradients<T>{problem.curv, grads, grad_curv_sums});
  };
  if (value == PairValue::kDistance) run(MatrixWeights<T, PairValue::kDistance>{grad_output});
  if (value == PairValue::kInner) run(MatrixWeights<T, PairValue::kInner>{grad_output});
  if (value == PairValue::kScore) run(ScoreWeights<T>{{grad_output}});
}

}  // namespace lf::inline LF_TARGET

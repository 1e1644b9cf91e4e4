// Each row's k nearest or farthest columns, over a pair engine (see epilogues.h).
#pragma once

#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

template <class Engine, class T>
void topk(Context& context, const PairProblem<T>& problem, int64_t k, bool largest, T* values,
          int64_t* indices) {
  // Every split holds k candidates per row, and one thread merges them.
  Engine engine(context, problem, {.max_row_splits = max(1, 128 / k)});
  const int64_t total_rows = problem.batch * problem.n;
  const int64_t splits = engine.row_splits;
  const TopKEpilogue<T> epilogue{k, largest, total_rows,
                                 allocate<Candidate<T>>(context, splits * total_rows * k),
                                 engine.template zeros<int64_t>(splits * total_rows)};
  engine.run_tiles(epilogue);
  engine.each(0, total_rows, [=] LF_LAMBDA(int64_t row_id) {
    const Heap<T> best = epilogue.heap(0, row_id);
    for (int64_t split = 1; split < splits; ++split) {
      const Heap<T> other = epilogue.heap(split, row_id);
      for (int64_t at = 0; at < other.size; ++at) best.offer(other.items[at]);
    }

    for (int64_t rank = k - 1; rank >= 0; --rank) {
      const Candidate<T> next = best.pop_worst();
      values[row_id * k + rank] = epilogue.distance(next.key);
      indices[row_id * k + rank] = next.index;
    }
  });
}

}  // namespace lf::inline LF_TARGET

// The row engine on the CPU. It walks the rows in blocks. Between the passes over a block each lane
// holds one row's numbers, so a formula serves them all.
#include "kernels/cpu/rows.h"

#include "kernels/cpu/broadcast_sums.h"
#include "kernels/cpu/narrow_rows.h"
#include "kernels/cpu/vec_math.h"
#include "kernels/cpu/wide_rows.h"
#include "kernels/entry.h"
#include "kernels/math/row_ops.h"

namespace lf::inline LF_TARGET {
namespace {

// The formula's cost, counted in elements.
constexpr int64_t kFormulaWork = 48;

// What a formula reads and writes for one block.
template <class T, class Pass>
struct Block {
  using V = Vec<Exact<T>>;

  int64_t first;
  int count;
  Frame<V, Pass::kRows> frame;
  V sums[Pass::kSums + 1];
  V upstream[kMaxResults];  // the scalar, or the time entry
  V weights[kMaxRows][Pass::kElements];
  RowOutput<V> outputs[kMaxRows];
  int output_count;

  void add_output(const Destination& out, int64_t skipped, int time_column, const V* of_basis,
                  V time) {
    LF_UNROLL
    for (int k = 0; k < Pass::kElements; ++k) weights[output_count][k] = of_basis[k];
    outputs[output_count] = {out, skipped + first, time_column, weights[output_count], time};
    ++output_count;
  }
};

// Runs the passes over a range of rows, and formula(blocks, count) between the last two.
template <class Rows, class Op, bool Backward, class T, class F>
void walk(const RowProblem<T>& problem, const RowGradients<T>& grads, Range range,
          const F& formula) {
  using Pass = SecondPass<Op, Backward>;
  using V = Vec<Exact<T>>;
  constexpr bool kCombines = Backward || Op::kOutput != Kind::kScalar;
  const int64_t bytes =
      problem.outer * problem.inner * problem.dim * Pass::kElements * int64_t{sizeof(T)};
  RowInputs<Pass::kElements> inputs{{}, problem.dim, kCombines, reach_of(bytes)};
  for (int k = 0; k < Pass::kElements; ++k)
    inputs.rows[k] = k < Op::kRows ? problem.rows[k] : grads.upstream[k - Op::kRows];
  const int64_t height = Rows::height(inputs);
  const int together = Rows::together(inputs);
  const bool by_columns = inputs.by_columns();
  const bool reads_upstream =
      Backward && grads.upstream[0].data &&
      (Pass::kUpstreams == 0 || time_columns(Op::kOutput, problem.space_only) > 0);

  Rows rows[Rows::kTogether];
  Block<T, Pass> blocks[Rows::kTogether];
  for (auto& block : blocks) {
    block.frame.curv = positive_value(problem.curv);
    block.frame.param = problem.param.constant;
    for (V& time : block.frame.time) time = 0;
    for (V& upstream : block.upstream)
      upstream = grads.of_mean.total ? share_of_mean(problem, grads) : 0;
  }

  Places places{range.begin / problem.inner, range.begin % problem.inner, problem.inner, 0};
  for (int64_t first = range.begin; first < range.end;) {
    int used = 0;
    for (; used < together && first < range.end; ++used, first += places.count, places.advance()) {
      auto& block = blocks[used];
      const int64_t room = by_columns ? least(height, places.wrap - places.inner) : height;
      block.first = first;
      places.left = range.end - first;
      block.count = places.count = static_cast<int>(least(room, range.end - first));
      block.output_count = 0;
      const auto find_shifts = [&](const V* anchor_dots) {
        set_shifts<Op>(block.frame, anchor_dots);
        return block.frame.shift;
      };
      rows[used].take_dots(inputs, places, find_shifts, block.sums);
      Pass::set_gram(block.frame, block.sums);
      LF_UNROLL
      for (int k = 0; k < Op::kRows; ++k) {
        if (Op::input(k) == Kind::kAmbient)
          block.frame.time[k] = one_per_row<T>(problem.rows[k], places, -1);
      }
      for (int k = 0; reads_upstream && k < Op::kResults; ++k)
        block.upstream[k] =
            one_per_row<T>(grads.upstream[k], places, Pass::kUpstreams > 0 ? -1 : 0);
      if (Op::kHasParam && problem.param.data)
        block.frame.param = one_per_row<T>(as_source(problem.param), places, 0);
    }
    formula(blocks, used);
    if constexpr (kCombines) {
      for (int k = 0; k < used; ++k)
        rows[k].combine(blocks[k].frame.shift, blocks[k].outputs, blocks[k].output_count);
    }
  }
}

template <class Op, class T>
[[gnu::noinline, gnu::flatten]] void apply(const RowProblem<T>& problem, const Destination& out,
                                           Block<T, SecondPass<Op, false>>* blocks, int count) {
  for (auto* block = blocks; block < blocks + count; ++block) {
    const auto result = Op::apply(block->frame);
    if constexpr (Op::kOutput == Kind::kScalar) {
      with_format<T, kConvertsHalves>(out.data, out.format, [&](auto* data) {
        store_rounded(result, data + block->first, block->count);
      });
    } else {
      const int time = time_columns(Op::kOutput, problem.space_only);
      block->add_output(out, 0, time, result.space.weight, result.time);
      if constexpr (Op::kResults == 2) {
        const auto second = Op::apply_second(block->frame);
        block->add_output(out, problem.outer * problem.inner, time, second.space.weight,
                          second.time);
      }
    }
  }
}

template <class Op, class T>
[[gnu::noinline, gnu::flatten]] void differentiate(const RowProblem<T>& problem,
                                                   const RowGradients<T>& grads, int64_t first_row,
                                                   Block<T, SecondPass<Op, true>>* blocks,
                                                   int count) {
  using Grad = Adjoint<Op, Vec<Exact<T>>>;
  for (auto* block = blocks; block < blocks + count; ++block) {
    Grad adjoint;
    adjoint.template differentiate<Grad::kVariables>(block->frame, block->upstream,
                                                     block->sums + SecondPass<Op, true>::kGramSums,
                                                     0, adjoint.partial);
    adjoint.collect(block->frame);
    for (int k = 0; k < Op::kRows; ++k) {
      if (!grads.rows[k].data) continue;
      block->add_output(grads.rows[k], grads.summed[k].size > 0 ? -first_row : 0,
                        time_columns(Op::input(k), problem.space_only), adjoint.weight[k],
                        adjoint.time[k]);
    }
    if (grads.curv) adjoint.of_curv(block->frame).store(grads.curv + block->first, block->count);
    if constexpr (Op::kHasParam) {
      if (grads.param)
        adjoint.partial[Grad::kParam].store(grads.param + block->first, block->count);
    }
  }
}

// Walks a range of rows, with formula(op, blocks, count).
template <bool Backward, class T, class F>
[[gnu::noinline]] void run_op(const RowProblem<T>& problem, const RowGradients<T>& grads,
                              Range range, const F& formula) {
  RowOps::visit(problem.op, [&]<class Op>(Op op) {
    using Pass = SecondPass<Op, Backward>;
    const auto of_op = [&](auto* blocks, int count) { formula(op, blocks, count); };
    if (problem.dim <= kNarrowDim)
      return walk<NarrowRows<T, Pass, kNarrowDim>, Op, Backward>(problem, grads, range, of_op);
    if constexpr (Backward || Op::kOutput != Kind::kScalar) {
      if (has_narrow_columns(problem, Op::kRows))
        return walk<NarrowRows<T, Pass, kNarrowColumns>, Op, Backward>(problem, grads, range,
                                                                       of_op);
    }
    walk<WideRows<T, Pass>, Op, Backward>(problem, grads, range, of_op);
  });
}

}  // namespace

template <class T>
void rows(const RowProblem<T>& problem, Destination out, Range range) {
  run_op<false>(problem, RowGradients<T>(), range, [&]<class Op>(Op, auto* blocks, int count) {
    apply<Op>(problem, out, blocks, count);
  });
}

template <class T>
void rows(Context& context, const RowProblem<T>& problem, Destination out) {
  run_ranges(
      context, problem.outer * problem.inner, 1, 2 * (problem.dim + kFormulaWork),
      [&](Range range) { rows(problem, out, range); }, Data::kOwn);
}

template <class T>
void rows_backward(const RowProblem<T>& problem, const RowGradients<T>& grads, Range range) {
  run_op<true>(problem, grads, range, [&]<class Op>(Op, auto* blocks, int count) {
    differentiate<Op>(problem, grads, range.begin, blocks, count);
  });
}

template <class T>
void rows_backward(Context& context, const RowProblem<T>& problem, const RowGradients<T>& grads) {
  const int64_t count = problem.outer * problem.inner;
  const int64_t parts =
      least(count, useful_threads(context, count * 3 * (problem.dim + kFormulaWork), Data::kOwn));
  const BroadcastSums<T> sums(context, problem, grads, parts);
  run_tasks(context, parts, [&](int64_t part) {
    sums.add_part(
        part, part_of(count, 1, parts, part),
        [&](const RowGradients<T>& to, Range range) { rows_backward(problem, to, range); });
  });
  sums.finish();
}

template void rows(const RowProblem<LF_REAL>&, Destination, Range);
template void rows_backward(const RowProblem<LF_REAL>&, const RowGradients<LF_REAL>&, Range);
template void rows(Context&, const RowProblem<LF_REAL>&, Destination);
template void rows_backward(Context&, const RowProblem<LF_REAL>&, const RowGradients<LF_REAL>&);

}  // namespace lf::inline LF_TARGET

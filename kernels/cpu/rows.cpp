// The row engine on the CPU.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/row_block.h"
#include "kernels/cpu/row_staging.h"
#include "kernels/cpu/vec_math.h"
#include "kernels/entry.h"
#include "kernels/math/row_ops.h"

namespace lf::inline LF_TARGET {
namespace {

// A block's inputs stay in cache from the first pass to the last.
constexpr int64_t kBlockBytes = 65536;
// The formula's cost, counted in elements.
constexpr int64_t kFormulaWork = 48;

// Walks a range of rows in blocks and runs the first two passes on each.
template <class Op, class T, bool Backward>
struct BlockWalker {
  using Pass = SecondPass<Op, Backward>;
  using Block = RowBlock<T, Op::kRows, Pass::kElements>;
  using V = typename Block::V;

  const RowProblem<T>& problem;
  const RowGradients<T> grads;
  const bool by_columns = reads_columns();
  const int64_t height = find_height();
  Staging<T> staging{height * (problem.dim + 1), 2 * Op::kRows + 1};
  Block block;
  Frame<V, Op::kRows> frame;
  V sums[Pass::kSums + 1];
  V upstream;  // the scalar, or the time entry

  BlockWalker(const RowProblem<T>& problem, const RowGradients<T>& grads)
      : problem(problem), grads(grads) {}

  template <class F>
  void walk(Range range, const F& body) {
    const int upstream_time = time_columns(Op::kOutput, problem.space_only);
    block.dim = problem.dim;
    frame.curv = positive_value(problem.curv);
    frame.param = problem.param.constant;
    upstream = grads.upstream_constant;

    Places places{range.begin / problem.inner, range.begin % problem.inner, problem.inner, 0};
    for (int64_t first = range.begin; first < range.end; first += block.count) {
      const int64_t room = by_columns ? least(height, places.wrap - places.inner) : height;
      places.count = block.count = static_cast<int>(least(room, range.end - first));
      LF_UNROLL
      for (int k = 0; k < Op::kRows; ++k) {
        staging.locate(problem.rows[k], places, problem.dim,
                       time_columns(Op::input(k), problem.space_only), k, block.source[k]);
        frame.time[k] = Op::input(k) == Kind::kAmbient ? times_of(block.source[k]) : V(0);
      }
      if constexpr (Pass::kUpstream) {
        staging.locate(grads.upstream, places, problem.dim, upstream_time, Op::kRows,
                       block.source[Op::kRows]);
        if (upstream_time > 0) upstream = times_of(block.source[Op::kRows]);
      } else if (Backward && grads.upstream.data) {
        upstream = staging.one_per_row(grads.upstream, places);
      }
      if (Op::kHasParam && problem.param.data)
        frame.param = staging.one_per_row(as_source(problem.param), places);
      places.advance();

      if (problem.dim <= Block::kNarrowDim) block.gather_narrow_rows();
      V dots[1 + Pass::kSums];
      block.template row_dots<Pass>(dots);
      V anchor_dots[Op::kRows];
      for (int k = 0; k < Op::kRows; ++k) anchor_dots[k] = dots[gram_index(0, k)];
      set_shifts<Op>(frame, anchor_dots);
      if constexpr (Pass::kSums > 0) block.template basis_dots<Pass>(dots, frame.shift, sums);
      Pass::set_gram(frame, sums);
      body(first);
    }
  }

  // Queues the block's rows of an output, starting at row `first`.
  void add_output(const Destination& out, int64_t first, int time_column, const V* weights,
                  V time) {
    const int64_t width = block.dim + time_column;
    const Span span{out, first * width, block.count * width, Op::kRows + 1 + queued_};
    outputs_[queued_] = {staging.open(span), time_column, weights, time};
    spans_[queued_++] = span;
  }
  void write_outputs() {
    block.combine(frame.shift, outputs_, queued_);
    while (queued_ > 0) staging.close(spans_[--queued_]);
  }

 private:
  bool reads_columns() const {
    bool any = grads.upstream.element_stride != 1;
    for (int k = 0; k < Op::kRows; ++k) any |= problem.rows[k].element_stride != 1;
    return any;
  }
  // Rows stored by columns share their cache lines, so those blocks are full.
  int64_t find_height() const {
    const int64_t fitting = kBlockBytes / (problem.dim * Pass::kElements * int64_t{sizeof(T)});
    return least(Block::kLanes, by_columns ? problem.inner : most(1, fitting));
  }
  static V times_of(const T* const* rows) {
    return V::of_lanes([rows](int row) { return rows[row][-1]; });
  }

  typename Block::Output outputs_[kMaxRows];
  Span spans_[kMaxRows];
  int queued_ = 0;
};

template <class Op, class T>
void forward_range(const RowProblem<T>& problem, const Destination& out, Range range) {
  BlockWalker<Op, T, false> walker(problem, RowGradients<T>());
  walker.walk(
      range, [&](int64_t first) __attribute__((flatten)) {
        const auto result = Op::apply(walker.frame);
        if constexpr (Op::kOutput == Kind::kScalar) {
          const Span span{out, first, walker.block.count, Op::kRows};
          result.store(walker.staging.open(span), walker.block.count);
          walker.staging.close(span);
        } else {
          const int time = time_columns(Op::kOutput, problem.space_only);
          auto second = result;
          walker.add_output(out, first, time, result.space.weight, result.time);
          if constexpr (Op::kResults == 2) {
            second = Op::apply_second(walker.frame);
            walker.add_output(out, problem.outer * problem.inner + first, time, second.space.weight,
                              second.time);
          }
          walker.write_outputs();
        }
      });
}

template <class Op, class T>
void backward_range(const RowProblem<T>& problem, const RowGradients<T>& grads, Range range) {
  using Walker = BlockWalker<Op, T, true>;
  using Grad = Adjoint<Op, typename Walker::V>;
  Walker walker(problem, grads);
  walker.walk(
      range, [&](int64_t first) __attribute__((flatten)) {
        Grad adjoint;
        adjoint.template differentiate<Grad::kVariables>(walker.frame, walker.upstream,
                                                         walker.sums + Walker::Pass::kGramSums, 0,
                                                         adjoint.partial);
        adjoint.collect(walker.frame);
        for (int k = 0; k < Op::kRows; ++k) {
          if (!grads.rows[k].data) continue;
          walker.add_output(grads.rows[k], first, time_columns(Op::input(k), problem.space_only),
                            adjoint.weight[k], adjoint.time[k]);
        }
        walker.write_outputs();
        if (grads.curv) adjoint.partial[Grad::kCurv].store(grads.curv + first, walker.block.count);
        if constexpr (Op::kHasParam) {
          if (grads.param)
            adjoint.partial[Grad::kParam].store(grads.param + first, walker.block.count);
        }
      });
}

// Calls body(op, range) on every thread's share of the rows.
template <class T, class F>
void run_op(Context& context, const RowProblem<T>& problem, int64_t cost, const F& body) {
  run_ranges(context, problem.outer * problem.inner, 1, cost * (problem.dim + kFormulaWork),
             [&](Range range) { RowOps::visit(problem.op, [&](auto op) { body(op, range); }); });
}

}  // namespace

template <class T>
void rows(Context& context, const RowProblem<T>& problem, Destination out) {
  run_op(context, problem, 2,
         [&]<class Op>(Op, Range range) { forward_range<Op>(problem, out, range); });
}

template <class T>
void rows_backward(Context& context, const RowProblem<T>& problem, const RowGradients<T>& grads) {
  run_op(context, problem, 4, [&]<class Op>(Op, Range range) {
    if constexpr (Op::kResults == 1) backward_range<Op>(problem, grads, range);
  });
}

template void rows(Context&, const RowProblem<LF_REAL>&, Destination);
template void rows_backward(Context&, const RowProblem<LF_REAL>&, const RowGradients<LF_REAL>&);

}  // namespace lf::inline LF_TARGET

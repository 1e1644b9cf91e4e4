// The row engine on the CPU.
#include <memory>

#include "kernels/cpu/halves.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/row_block.h"
#include "kernels/cpu/vec_math.h"
#include "kernels/entry.h"
#include "kernels/math/row_ops.h"

namespace lf::inline LF_TARGET {
namespace {

// A block's inputs stay in cache from the first pass to the last.
constexpr int64_t kBlockBytes = 65536;
// The formula's cost, counted in elements.
constexpr int64_t kFormulaWork = 48;

// Where a block's rows lie on the grid.
struct Places {
  int64_t outer;
  int64_t inner;
  int64_t wrap;  // the grid's inner size
  int count;

  bool is_one_run() const { return inner + count <= wrap; }

  // Calls body(row, its offset) for each row.
  template <class U, class F>
  [[gnu::always_inline]] void for_each(const Strided<U>& rows, const F& body) const {
    int64_t start = outer * rows.outer_stride;
    int64_t at = inner;
    for (int row = 0; row < count; ++row) {
      body(row, start + at * rows.inner_stride);
      if (++at < wrap) continue;
      at = 0;
      start += rows.outer_stride;
    }
  }
};

// Float copies of a block's rows, for inputs and outputs in 16 bits.
template <class T>
class Staging {
 public:
  Staging(int64_t size, int areas) : size_(size), areas_(areas) {}

  // Points `to` at each row, which has `width` elements from `time_column` before its start.
  [[gnu::noinline]] void locate(const Source& rows, const Places& places, int64_t width,
                                int time_column, int area, const T** to) {
    with_format<T, kConvertsHalves>(rows.data, rows.format, [&]<class U>(const U* data) {
      if constexpr (Real<U>) {
        places.for_each(rows, [=](int row, int64_t offset) { to[row] = data + offset; });
      } else {
        T* const copy = at(area);
        const bool adjacent = places.is_one_run() && rows.inner_stride == width;
        places.for_each(rows, [&](int row, int64_t offset) {
          to[row] = copy + row * width + time_column;
          if (adjacent && row > 0) return;
          convert<T>(data + offset - time_column, copy + row * width,
                     adjacent ? places.count * width : width);
        });
      }
    });
  }

  // Calls fill(pointer) for `count` elements of `out` from `first` on.
  template <class F>
  void write(const Destination& out, int64_t first, int64_t count, const F& fill) {
    const bool staged = out.format != Format::kNative;
    fill(staged ? at(areas_ - 1) : static_cast<T*>(out.data) + first);
    if (staged) flush(out, first, count);
  }

 private:
  T* at(int area) {
    if (!memory_) memory_.reset(new T[size_ * areas_]);
    return memory_.get() + area * size_;
  }
  [[gnu::noinline]] void flush(const Destination& out, int64_t first, int64_t count) {
    with_format<T, kConvertsHalves>(
        out.data, out.format, [&](auto* data) { convert<T>(at(areas_ - 1), data + first, count); });
  }

  int64_t size_;
  int areas_;
  std::unique_ptr<T[]> memory_;
};

// Walks a range of rows in blocks and runs the first two passes on each.
template <class Op, class T, bool Backward>
struct BlockWalker {
  using Pass = SecondPass<Op, Backward>;
  using Block = RowBlock<T, Op::kRows, Pass::kElements>;
  using V = typename Block::V;

  const RowProblem<T>& problem;
  const int64_t height;
  Staging<T> staging;
  Block block;
  Frame<V, Op::kRows> frame;
  V sums[Pass::kSums + 1];
  V upstream = 0;  // the scalar, or the time entry

  explicit BlockWalker(const RowProblem<T>& problem)
      : problem(problem),
        height(most(1, least(Block::kLanes,
                             kBlockBytes / (problem.dim * Pass::kElements * int64_t{sizeof(T)})))),
        staging(height * (problem.dim + 1), Op::kRows + 2) {}

  template <class F>
  void walk(const RowGradients<T>& grads, Range range, const F& body) {
    const int upstream_time = time_columns(Op::kOutput, problem.space_only);
    block.dim = problem.dim;
    frame.curv = positive_value(problem.curv);
    frame.param = problem.param.constant;
    upstream = grads.upstream_constant;
    const auto lanes_of = [&](const T* const* rows, int at) {
      Exact<T> values[Block::kLanes] = {};
      for (int row = 0; row < block.count; ++row) values[row] = rows[row][at];
      return V::load(values);
    };

    Places places{range.begin / problem.inner, range.begin % problem.inner, problem.inner, 0};
    for (int64_t first = range.begin; first < range.end; first += height) {
      places.count = block.count = static_cast<int>(least(height, range.end - first));
      LF_UNROLL
      for (int k = 0; k < Op::kRows; ++k) {
        const int time = time_columns(Op::input(k), problem.space_only);
        staging.locate(problem.rows[k], places, problem.dim + time, time, k, block.source[k]);
        frame.time[k] = Op::input(k) == Kind::kAmbient ? lanes_of(block.source[k], -1) : V(0);
      }
      const T* scalars[Block::kLanes];
      if constexpr (Pass::kUpstream) {
        staging.locate(grads.upstream, places, problem.dim + upstream_time, upstream_time,
                       Op::kRows, block.source[Op::kRows]);
        if (upstream_time > 0) upstream = lanes_of(block.source[Op::kRows], -1);
      } else if (Backward && grads.upstream.data) {
        staging.locate(grads.upstream, places, 1, 0, Op::kRows, scalars);
        upstream = lanes_of(scalars, 0);
      }
      if (Op::kHasParam && problem.param.data) {
        staging.locate(as_source(problem.param), places, 1, 0, 0, scalars);
        frame.param = lanes_of(scalars, 0);
      }
      for (places.inner += block.count; places.inner >= places.wrap; ++places.outer)
        places.inner -= places.wrap;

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

  // Writes the block's rows of an output, starting at row `first`.
  void write(const Destination& out, int64_t first, int time_column, const V* weights, V time) {
    const int64_t stride = block.dim + time_column;
    staging.write(out, first * stride, block.count * stride, [&](T* to) {
      block.combine(frame.shift, weights, to + time_column, stride);
      for (int row = 0; time_column > 0 && row < block.count; ++row) to[row * stride] = time[row];
    });
  }
};

template <class Op, class T>
void forward_range(const RowProblem<T>& problem, const Destination& out, Range range) {
  BlockWalker<Op, T, false> walker(problem);
  walker.walk(
      RowGradients<T>(), range, [&](int64_t first) __attribute__((flatten)) {
        const auto result = Op::apply(walker.frame);
        if constexpr (Op::kOutput == Kind::kScalar) {
          const int count = walker.block.count;
          walker.staging.write(out, first, count, [&](T* to) { result.store(to, count); });
        } else {
          const int time = time_columns(Op::kOutput, problem.space_only);
          walker.write(out, first, time, result.space.weight, result.time);
          if constexpr (Op::kResults == 2) {
            const auto second = Op::apply_second(walker.frame);
            walker.write(out, problem.outer * problem.inner + first, time, second.space.weight,
                         second.time);
          }
        }
      });
}

template <class Op, class T>
void backward_range(const RowProblem<T>& problem, const RowGradients<T>& grads, Range range) {
  using Walker = BlockWalker<Op, T, true>;
  using Grad = Adjoint<Op, typename Walker::V>;
  Walker walker(problem);
  walker.walk(grads, range, [&](int64_t first) {
    Grad adjoint;
    adjoint.template differentiate<Grad::kVariables>(
        walker.frame, walker.upstream, walker.sums + Walker::Pass::kGramSums, 0, adjoint.partial);
    adjoint.collect(walker.frame);
    for (int k = 0; k < Op::kRows; ++k) {
      if (!grads.rows[k].data) continue;
      walker.write(grads.rows[k], first, time_columns(Op::input(k), problem.space_only),
                   adjoint.weight[k], adjoint.time[k]);
    }
    if (grads.curv) adjoint.partial[Grad::kCurv].store(grads.curv + first, walker.block.count);
    if constexpr (Op::kHasParam) {
      if (grads.param) adjoint.partial[Grad::kParam].store(grads.param + first, walker.block.count);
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

// Launchers of the row engine: one kernel each for results, gradients and tangents.
#include "kernels/cuda/row/kernels.cuh"
#include "kernels/drivers/entry_points.h"
#include "kernels/math/row/ops.h"

namespace lf::inline LF_TARGET {

namespace {

bool is_half(const Source& rows) { return rows.format != Format::kNative; }
bool is_half(const Destination& rows) { return rows.format != Format::kNative; }

template <class Rows>
bool any_half(const Rows (&rows)[kMaxRows]) {
  return is_half(rows[0]) || is_half(rows[1]) || is_half(rows[2]);
}

// Launches the kernel that kernel_for(op, long_rows, halves) returns.
template <class T, class Choose, class Output>
void launch_rows(Context& context, const RowProblem<T>& problem, const Output& output,
                 bool other_halves, const Choose& kernel_for) {
  const auto run = [&](auto long_rows) {
    const int width = group_width<T, decltype(long_rows)::value>(problem.dim);
    const int threads = row_block_size(width);
    void (*kernel)(RowProblem<T>, int, Output) = nullptr;
    RowOps::visit(problem.op, [&](auto op) {
      kernel = other_halves || any_half(problem.rows)
                   ? kernel_for(op, long_rows, std::bool_constant<kSingle<T>>{})
                   : kernel_for(op, long_rows, std::false_type{});
    });
    launch(context, kernel, blocks_for(problem.outer * problem.inner, threads / width), threads,
           problem, width, output);
  };
  has_long_rows<T>(problem.dim) ? run(std::true_type{}) : run(std::false_type{});
}

}  // namespace

template <class T>
void rows(Context& context, const RowProblem<T>& problem, const RowResults& results) {
  launch_rows(context, problem, results, is_half(results.out[0]),
              []<class Op, class Long, class Halves>(Op, Long, Halves) {
                return &row_forward<Op, T, Long::value, Halves::value>;
              });
}

template <class T>
void rows_backward(Context& context, const RowProblem<T>& problem, const RowGradients<T>& grads) {
  launch_rows(context, problem, grads, is_half(grads.grad_output[0]) || any_half(grads.rows),
              []<class Op, class Long, class Halves>(Op, Long, Halves) {
                return &row_backward<Op, T, Long::value, Halves::value>;
              });
}

template <class T>
void rows_jvp(Context& context, const RowProblem<T>& problem, const RowTangents<T>& tangents) {
  launch_rows(context, problem, tangents, false,
              []<class Op, class Long>(Op, Long, auto) { return &row_jvp<Op, T, Long::value>; });
}

template void rows(Context&, const RowProblem<LF_REAL>&, const RowResults&);
template void rows_jvp(Context&, const RowProblem<LF_REAL>&, const RowTangents<LF_REAL>&);
template void rows_backward(Context&, const RowProblem<LF_REAL>&, const RowGradients<LF_REAL>&);

}  // namespace lf::inline LF_TARGET

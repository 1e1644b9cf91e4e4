// The GPU's table, with its pair engines and the small kernels around them.
#include "kernels/cuda/line_engine.cuh"
#include "kernels/cuda/pair_engine.cuh"
#include "kernels/cuda/row_kernels.cuh"
#include "kernels/math/rollout.h"
#include "kernels/pair/driver.h"

namespace lf {
inline namespace LF_TARGET {

// Takes the Euler step in the launch that prepares the rows, a warp to each.
template <class T>
struct SteppedRows {
  RowProblem<T> move;
  T* state;

  __device__ void operator()() const {
    apply_to_row<EulerStep, T, true, false>(move, kWarp, {state});
    __syncwarp();
  }
};

template <class T>
__global__ void __launch_bounds__(kLineThreads, 1)
    settle_line(Lines<T> lines, RolloutStep<T> step) {
  const int64_t row = blockIdx.x;
  const Settlement<T> settlement(step, row);
  // After this, no thread reads the proposal.
  T* const scores = lines.find_gaps(-1);
  if (settlement.restores_state()) {
    for (int64_t at = thread_index(); at < settlement.width; at += kLineThreads) {
      step.state[row * settlement.width + at] = step.last_state[row * settlement.width + at];
    }
  }
  const Curvature<T> curv = lines.curvature();
  Standing<T> standing;
  for (int64_t k = thread_index(); k < lines.columns(); k += kLineThreads) {
    const T distance = curv.distance(scores[k]);
    const T score = settlement.score(distance, [k](const T* last) { return last[k]; });
    scores[k] = score;
    standing = standing + Standing<T>{distance, score, k};
  }
  standing = sum_block<kLineThreads>(standing);
  if (thread_index() == 0) settlement.close(standing);
}

template <class T>
void rollout_step(Context& context, const RolloutStep<T>& step) {
  const auto run = [&](const auto& write_x) {
    LineEngine<T>(context, step.pairs, {}, step.scores, write_x).for_each_row(settle_line<T>, step);
  };
  if (step.move.op == RowOps::index_of<EulerStep>())
    return run(SteppedRows<T>{step.move, step.state});
  rows(context, step.move, {step.state});
  run(GivenRows{});
}

template <class T>
void reduced_loss(Context& context, std::span<const RowPass<T>> passes,
                  const PairProblem<T>& problem, const Contrast<T>& options,
                  const Reduced<T>& reduced, const PairGradients<T>& grads) {
  for (const RowPass<T>& pass : passes) rows(context, pass.problem, pass.out);
  if (LineEngine<T>::suits_loss(problem, options)) {
    reduce_lines<LineEngine<T>>(context, problem, options, reduced, grads);
  } else {
    reduce_lines<PairEngine<T>>(context, problem, options, reduced, grads);
  }
}

inline constexpr int kScaledItems = 4;

template <class T>
__global__ void __launch_bounds__(kBlock) scale_parts(Scaling<T> scaling) {
  const T factor = value_of(scaling.factor);
  const int64_t first = int64_t{blockIdx.x} * kBlock * kScaledItems + thread_index();
  LF_UNROLL
  for (int k = 0; k < kScaledParts; ++k) {
    const auto& part = scaling.parts[k];
    if (first >= part.size) continue;
    T values[kScaledItems];
    LF_UNROLL
    for (int item = 0; item < kScaledItems; ++item) {
      const int64_t at = first + item * kBlock;
      values[item] =
          at < part.size ? fma(factor, part.from[at], part.adds ? part.to[at] : T(0)) : 0;
    }
    LF_UNROLL
    for (int item = 0; item < kScaledItems; ++item) {
      if (first + item * kBlock < part.size) part.to[first + item * kBlock] = values[item];
    }
  }
}

template <class T>
void reduced_loss_backward(Context& context, const LossBackward<T>& loss) {
  if (loss.before) rows_backward(context, loss.before->problem, loss.before->grads);
  int64_t longest = 0;
  for (const auto& part : loss.scaling.parts) longest = most(longest, part.size);
  if (longest > 0)
    launch(context, scale_parts<T>, blocks_for(longest, kBlock * kScaledItems), kBlock,
           loss.scaling);
  if (loss.after) rows_backward(context, loss.after->problem, loss.after->grads);
}

template <class T>
__global__ void __launch_bounds__(kBlock) pick_row(Labels problem, const T* table, T* rows) {
  const T* from = table + class_of(problem, blockIdx.x) * problem.width;
  T* const to = rows + int64_t{blockIdx.x} * problem.width;
  for (int64_t at = thread_index(); at < problem.width; at += kBlock) to[at] = from[at];
}

template <class T>
void pick_by_label(Context& context, const Labels& problem, const T* table, T* rows) {
  launch(context, pick_row<T>, blocks_for(problem.count, 1), kBlock, problem, table, rows);
}

// A block to a class. Each warp finds the class's rows by itself, in order.
template <class T>
__global__ void __launch_bounds__(kBlock) sum_class(Labels problem, const T* rows, T* table) {
  T* const sums = table + int64_t{blockIdx.x} * problem.width;
  for (int64_t at = thread_index(); at < problem.width; at += kBlock) sums[at] = 0;
  for (int64_t first = 0; first < problem.count; first += kWarp) {
    const int64_t own = first + lane_index();
    const bool belongs = own < problem.count && class_of(problem, own) == int64_t{blockIdx.x};
    for_each_bit(__ballot_sync(kAllLanes, belongs), [&](int lane) {
      const T* row = rows + (first + lane) * problem.width;
      for (int64_t at = thread_index(); at < problem.width; at += kBlock) sums[at] += row[at];
    });
  }
}

template <class T>
void sum_by_label(Context& context, const Labels& problem, const T* rows, T* table) {
  launch(context, sum_class<T>, blocks_for(problem.classes, 1), kBlock, problem, rows, table);
}

}  // namespace LF_TARGET

const Backend& cuda_backend() {
  static const Backend kBackend{LF_TARGET_NAME,
                                false,
                                true,
                                false,
                                false,
                                make_kernels<PairEngine<float>, float>(),
                                make_kernels<PairEngine<double>, double>(),
                                &kFlowBackend,
                                &chosen_tuning};
  return kBackend;
}

}  // namespace lf

// The GPU's table, its rollout step, and its choice between the two pair engines.
#include "kernels/cuda/pair/block_per_row_engine.cuh"
#include "kernels/cuda/pair/engine.cuh"
#include "kernels/cuda/row/kernels.cuh"
#include "kernels/drivers/pair/info_nce.h"
#include "kernels/drivers/pair/pairwise.h"
#include "kernels/drivers/pair/topk.h"
#include "kernels/drivers/rollout.h"

namespace lf {
inline namespace LF_TARGET {

// Takes the Euler step in the launch that prepares the rows, a warp to each.
template <class T>
struct SteppedRows {
  RowProblem<T> move;
  T* state;

  __device__ void operator()() const {
    apply_to_row<EulerStep, T, true, false>(move, kWarp, {{{state}}});
    __syncwarp();
  }
};

template <class T>
__global__ void __launch_bounds__(kPerRowThreads, 1)
    update_row(GapMatrix<T> matrix, RolloutStep<T> step) {
  const int64_t row = blockIdx.x;
  const StepUpdate<T> update(step, row);
  // After this, no thread reads the proposal.
  T* const scores = matrix.find_gaps(-1);
  if (update.restores_state()) {
    for (int64_t at = thread_index(); at < update.width; at += kPerRowThreads) {
      step.state[row * update.width + at] = step.last_state[row * update.width + at];
    }
  }
  const Curvature<T> curv = matrix.curvature();
  ArgMin<T> best_so_far;
  for (int64_t k = thread_index(); k < matrix.columns(); k += kPerRowThreads) {
    const T distance = curv.distance(scores[k]);
    const T score = update.score(distance, Element<T>{k});
    scores[k] = score;
    best_so_far = best_so_far + ArgMin<T>{distance, score, k};
  }
  best_so_far = sum_block<kPerRowThreads>(best_so_far);
  if (thread_index() == 0) update.finalize(best_so_far);
}

template <class T>
void rollout_step(Context& context, const RolloutStep<T>& step) {
  const auto run = [&](const auto& write_x) {
    BlockPerRowEngine<T>(context, step.pairs, {}, step.scores, write_x)
        .for_each_row(update_row<T>, step);
  };
  if (step.move.op == RowOps::index_of<EulerStep>())
    return run(SteppedRows<T>{step.move, step.state});
  rows(context, step.move, {{{step.state}}});
  run(GivenRows{});
}

template <class T>
void info_nce_on_either_engine(Context& context, const PairProblem<T>& problem,
                               const InfoNceOptions<T>& options, Reduction reduction, T* loss,
                               const PairGradients<T>& grads) {
  if (BlockPerRowEngine<T>::suits_loss(problem, options)) {
    info_nce_reduced<BlockPerRowEngine<T>>(context, problem, options, reduction, loss, grads);
  } else {
    info_nce_reduced<PairEngine<T>>(context, problem, options, reduction, loss, grads);
  }
}

template <class T>
Kernels<T> kernels() {
  return {.rows = rows<T>,
          .rows_backward = rows_backward<T>,
          .rows_jvp = rows_jvp<T>,
          .pairwise = pairwise<PairEngine<T>, T>,
          .pairwise_backward = pairwise_backward<PairEngine<T>, T>,
          .topk = topk<PairEngine<T>, T>,
          .info_nce = info_nce<PairEngine<T>, T>,
          .info_nce_backward = info_nce_backward<PairEngine<T>, T>,
          .info_nce_reduced = info_nce_on_either_engine<T>,
          .rollout_step = rollout_step<T>};
}

}  // namespace LF_TARGET

const Backend& cuda_backend() {
  static const Backend kBackend{.name = LF_TARGET_NAME,
                                .host_memory = false,
                                .reads_halves = true,
                                .mixes_formats = true,
                                .sums_broadcasts = false,
                                .f32 = kernels<float>(),
                                .f64 = kernels<double>(),
                                .flow = &kFlowBackend,
                                .tuning = &chosen_tuning};
  return kBackend;
}

}  // namespace lf

// The GPU's engine for work that is bound by launches: rollout steps, and small one-sided losses.
// It holds the N×M gaps, and a block finishes a whole row, so no partial result needs a launch to
// clear or merge it.
#pragma once

#include "kernels/cuda/pair/block_per_row_kernels.cuh"
#include "kernels/cuda/pair/engine_base.cuh"

namespace lf::inline LF_TARGET {

template <class T>
class BlockPerRowEngine : public EngineBase<T> {
  using Base = EngineBase<T>;
  using Base::context_, Base::problem_;

 public:
  static constexpr bool kFinalizesRows = true;
  static constexpr bool kOneSided = true;

  static bool suits_loss(const PairProblem<T>& p, const InfoNceOptions<T>& options) {
    const PairTuning& tuning = chosen_tuning;
    return !options.symmetric && max(p.n, p.m) <= tuning.per_row_max_side &&
           p.batch * p.n * p.m * max(p.dim, kWarp) <= tuning.per_row_max_work;
  }

  // The gaps go to `matrix` if it is given. Finding a centre would cost a launch.
  template <class WriteX = GivenRows>
  BlockPerRowEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options,
                    T* matrix = nullptr, const WriteX& write_x = {})
      : Base(context, problem, {.strict = options.strict}, path_for(problem), false),
        matrix_{Base::operands_, Base::threshold_,
                matrix ? matrix : allocate<T>(context, problem.batch * problem.n * problem.m),
                Base::path_ != Path::kChords} {
    Base::prepare(write_x);
    if (!matrix_.has_products) return;
    const Panel<T> panel{.batches = problem.batch,
                         .rows = static_cast<int>(problem.n),
                         .columns = static_cast<int>(problem.m),
                         .stride = static_cast<int>(problem.m),
                         .products = matrix_.gaps};
    if (Base::path_ == Path::kGemm) {
      Base::multiply(Blas(context), panel);
    } else if constexpr (kSingle<T>) {
      constexpr Products kFrom = Products::kTensorCores;
      Base::template walk<kFrom>(Base::grid_for(kFrom, panel), panel, NoEpilogue{});
    }
  }

  // Runs kernel(matrix, arguments...) with a block for each row of x.
  template <class Kernel, class... Arguments>
  void for_each_row(Kernel kernel, const Arguments&... arguments) const {
    launch(context_, kernel, blocks_for(problem_.batch * problem_.n, 1), kPerRowThreads, matrix_,
           arguments...);
  }

  template <class Finalize>
  void run_tiles(const SoftminEpilogue<T>& epilogue, int64_t /*first*/, int64_t /*count*/,
                 const Finalize& finalize) const {
    for_each_row(fold_softmax<T, Finalize>, epilogue, finalize);
  }

  // `ready` must call run_tiles.
  template <class Weights, class Ready>
  GradCurvSums backward(const Weights& weights, const PairGradients<T>& grads,
                        const Ready& ready) const {
    const int64_t rows = problem_.batch * problem_.n;
    ready(0, rows);
    const int64_t x_blocks = grads.x || grads.curv ? rows : 0;
    const GradCurvSums grad_curv_sums{grads.curv ? allocate<double>(context_, rows) : nullptr,
                                      grads.curv ? rows : 0};
    launch(context_, backward_row<T, Weights>,
           blocks_for(x_blocks + (grads.y ? problem_.batch * problem_.m : 0), 1), kPerRowThreads,
           matrix_, weights, grads, x_blocks, grad_curv_sums.data);
    return grad_curv_sums;
  }

 private:
  static Path path_for(const PairProblem<T>& p) {
    const PairTuning& tuning = chosen_tuning;
    const bool few =
        p.m <= tuning.chord_max_columns && p.batch * p.n * p.m * p.dim <= tuning.per_row_max_work;
    const bool gains_from_product = p.n > 1 && p.dim > kSoloRecomputeDim && !few;
    const bool one_panel = p.batch <= kMaxGridDepth && max(p.n, p.m) <= kMaxPanelSide;
    return gains_from_product && one_panel ? product_path<T>() : Path::kChords;
  }

  const GapMatrix<T> matrix_;
};

}  // namespace lf::inline LF_TARGET

// What the GPU's two pair engines share: the choice of a path, the operands that it needs, their
// product, and the loops over rows.
#pragma once

#include "kernels/cuda/common/blas.cuh"
#include "kernels/cuda/pair/forward.cuh"
#include "kernels/drivers/accessor.h"
#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

template <class F>
__global__ void __launch_bounds__(kBlock, 1) for_each_index(int64_t first, int64_t count, F body) {
  const int64_t index = int64_t{blockIdx.x} * kBlock + thread_index();
  if (index < count) body(first + index);
}

template <class T, class Epilogue>
struct AtRow {
  Epilogue epilogue;
  __device__ void operator()(int64_t row_id) const { epilogue(Element<T>{row_id}); }
};

inline constexpr int kTotalThreads = 512;

template <class Term, class Finish>
__global__ void __launch_bounds__(kTotalThreads)
    sum_terms(int64_t count, Term term, Finish finish) {
  Totals totals;
  for (int64_t index = thread_index(); index < count; index += kTotalThreads) {
    totals = totals + term(index);
  }
  totals = sum_block<kTotalThreads>(totals);
  if (thread_index() == 0) finish(totals);
}

// Where the products come from. With kChords there are none: every entry is recomputed.
enum class Path { kChords, kTensorCores, kGemm };

template <class T>
Path product_path() {
  if (!kSingle<T>) return Path::kGemm;
  // What counts is the GPU that the code was compiled for, which may be older than this one.
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, find_centres<T>));
  return code.ptxVersion >= chosen_tuning.tensor_cores_from ? Path::kTensorCores : Path::kGemm;
}

// cuBLAS may add in any order, so its error is bounded by giving it this many terms at a time.
template <class T>
inline constexpr int64_t kGemmRun = kSingle<T> ? 128 : 1024;

inline constexpr int64_t kMaxGridDepth = 65535;
inline constexpr int64_t kMaxPanelSide = int64_t{1} << 22;  // offsets within a tile fit an int

template <class T>
class EngineBase {
 public:
  template <class F>
  void each(int64_t first, int64_t count, const F& body) {
    launch(context_, for_each_index<F>, blocks_for(count, kBlock), kBlock, first, count, body);
  }
  template <class Epilogue>
  void each_row(int64_t first, int64_t count, const Epilogue& epilogue) {
    each(first, count, AtRow<T, Epilogue>{epilogue});
  }

  template <class Term, class Finish>
  void total(int64_t count, const Term& term, const Finish& finish) {
    launch(context_, sum_terms<Term, Finish>, dim3(1), kTotalThreads, count, term, finish);
  }

 protected:
  EngineBase(Context& context, const PairProblem<T>& problem, const PairOptions& options, Path path,
             bool centres)
      : context_(context),
        problem_(problem),
        tuning_(chosen_tuning),
        path_(path),
        threshold_(recompute_threshold<T>(path == Path::kTensorCores
                                              ? tensor_product_error(problem.dim)
                                              : blocked_sum_error<T>(problem.dim, kGemmRun<T>),
                                          options.strict)),
        operands_{operand(problem.x, problem.n, options),
                  operand(problem.y, problem.m, options),
                  static_cast<int>(problem.dim),
                  static_cast<int>(stride()),
                  problem.curv,
                  centres ? allocate<double>(context, problem.batch * problem.dim) : nullptr,
                  centres ? allocate<double>(context, problem.dim) : nullptr,
                  path == Path::kTensorCores ? high_low_rows() : HighLowRows{}} {}

  template <class WriteX>
  void prepare(const WriteX& write_x) const {
    if (operands_.centres) {
      launch(context_, find_centres<T>, blocks_for(problem_.batch, 1), kCentreThreads, operands_);
    }
    launch(context_, prepare_rows<T, WriteX>,
           blocks_for(problem_.batch * (problem_.n + problem_.m), kWarpsPerBlock), kBlock,
           operands_, write_x);
  }

  // Fills the panel's products, on the GEMM path.
  void multiply(const Blas& blas, const Panel<T>& panel) const {
    blas.multiply({panel.batches, panel.rows, panel.columns, problem_.dim},
                  x_rows(panel, operands_.x.z), y_rows(panel, operands_.y.z, true),
                  entries(panel, panel.products), false, kGemmRun<T>);
  }

  Products products() const {
    return path_ == Path::kTensorCores ? Products::kTensorCores : Products::kPanel;
  }

  // Near to square, so that the tiles in flight share their operands in L2.
  dim3 grid_for(Products from, const Panel<T>& panel, int64_t max_across = INT64_MAX) const {
    const int64_t side = tile_side(from);
    const int64_t blocks =
        ceil_div(tuning_.target_blocks * TensorProduct::kSide / side, panel.batches);
    const int64_t down = ceil_div(panel.rows, side);
    const auto square = static_cast<int64_t>(std::sqrt(double(blocks)));
    const int64_t across =
        min(min(ceil_div(panel.columns, side), max_across), max(square, blocks / down));
    return {static_cast<unsigned>(across),
            static_cast<unsigned>(min(down, ceil_div(blocks, across)))};
  }

  template <class Epilogue>
  void walk(Products from, dim3 grid, const Panel<T>& panel, const Epilogue& epilogue) const {
    if constexpr (kSingle<T>) {
      if (from == Products::kTensorCores)
        return walk<Products::kTensorCores>(grid, panel, epilogue);
    }
    walk<Products::kPanel>(grid, panel, epilogue);
  }
  template <Products From, class Epilogue>
  void walk(dim3 grid, const Panel<T>& panel, const Epilogue& epilogue) const {
    grid.z = static_cast<unsigned>(panel.batches);
    launch_with_shared(context_, walk_panel<T, Epilogue, From>, grid, Tile<T, From>::kThreads,
                       Tile<T, From>::kSharedBytes, operands_, panel, threshold_, epilogue);
  }

  // Tensor cores want rows that start on 16 bytes.
  int64_t stride() const { return round_up(problem_.dim, 8); }

  HighLowPlanes high_low_planes(int64_t count) const {
    return {allocate<__nv_bfloat16>(context_, count), allocate<__nv_bfloat16>(context_, count)};
  }

  // A panel's rows of x, or of y.
  template <class U>
  Matrix<U> x_rows(const Panel<T>& panel, U* data) const {
    return {data + (panel.first_batch * problem_.n + panel.first_row) * stride(), stride(),
            problem_.n * stride()};
  }
  template <class U>
  Matrix<U> y_rows(const Panel<T>& panel, U* data, bool transposed = false) const {
    return {data + (panel.first_batch * problem_.m + panel.first_column) * stride(), stride(),
            problem_.m * stride(), transposed};
  }
  template <class U>
  static Matrix<U> entries(const Panel<T>& panel, U* data, bool transposed = false) {
    return {data, panel.stride, int64_t{panel.rows} * panel.stride, transposed};
  }

  Context& context_;
  const PairProblem<T> problem_;
  const PairTuning tuning_;
  const Path path_;
  const T threshold_;
  const PairOperands<T> operands_;

 private:
  HighLowRows high_low_rows() const {
    const int64_t total_rows = problem_.batch * (problem_.n + problem_.m);
    const int64_t padded = round_up(problem_.dim, kStageDepth);
    return {
        allocate<__half>(context_, 2 * (padded * total_rows + TensorProduct::kSide * kStageDepth)),
        total_rows};
  }

  Operand<T> operand(const Strided<T>& rows, int64_t count, const PairOptions& options) const {
    if (problem_.dim > 1 << 30)
      throw std::runtime_error("lorentzflow: a row is too long for a GPU");
    Operand<T> out{Side<T>(context_, rows, problem_.batch, count, count)};
    const int64_t size = out.side.total_rows * stride();
    if (path_ == Path::kTensorCores) {
      out.unscale = allocate<float>(context_, out.side.total_rows);
      if (options.backward) out.planes = high_low_planes(size);
    } else if (path_ != Path::kChords) {
      out.z = allocate<T>(context_, size);
    }
    return out;
  }
};

}  // namespace lf::inline LF_TARGET

// What the GPU's two pair engines share: the choice of a path, the operands that it needs, their
// product, and the loops over lines.
#pragma once

#include "kernels/cuda/blas.cuh"
#include "kernels/cuda/pair_kernels.cuh"
#include "kernels/cursor.h"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

template <class F>
__global__ void __launch_bounds__(kBlock, 1) for_each_index(int64_t first, int64_t count, F body) {
  const int64_t index = int64_t{blockIdx.x} * kBlock + thread_index();
  if (index < count) body(first + index);
}

template <class T, class Job>
struct AtLine {
  Job job;
  __device__ void operator()(int64_t line) const { job(Element<T>{line}); }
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

// Where the products come from. With kChords there are none: every entry is redone.
enum class Path { kChords, kTensorCores, kGemm };

template <class T>
Path product_path() {
  if (!kSingle<T>) return Path::kGemm;
  // What counts is the GPU that the code was compiled for, which may be older than the one it is
  // on.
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
  template <class Job>
  void each_line(int64_t first, int64_t count, const Job& job) {
    each(first, count, AtLine<T, Job>{job});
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
        threshold_(redo_threshold<T>(path == Path::kTensorCores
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
                  path == Path::kTensorCores ? split_rows() : SplitRows{}} {}

  template <class WriteX>
  void prepare(const WriteX& write_x) const {
    if (operands_.centres) {
      launch(context_, find_centres<T>, blocks_for(problem_.batch, 1), kCentreThreads, operands_);
    }
    launch(context_, prepare_lines<T, WriteX>,
           blocks_for(problem_.batch * (problem_.n + problem_.m), kWarpsPerBlock), kBlock,
           operands_, write_x);
  }

  // Fills the panel's products, on the GEMM path.
  void multiply(const Blas& blas, const Panel<T>& panel) const {
    blas.multiply({panel.batches, panel.rows, panel.columns, problem_.dim},
                  x_lines(panel, operands_.x.z), y_lines(panel, operands_.y.z, true),
                  entries(panel, panel.products), false, kGemmRun<T>);
  }

  Products products() const {
    return path_ == Path::kTensorCores ? Products::kTensorCores : Products::kPanel;
  }

  // Near to square, so that the tiles in flight share their operands in L2.
  dim3 grid_for(Products from, const Panel<T>& panel, int64_t most_across = INT64_MAX) const {
    const int64_t side = tile_side(from);
    const int64_t wanted =
        ceil_div(tuning_.blocks_wanted * TensorProduct::kSide / side, panel.batches);
    const int64_t down = ceil_div(panel.rows, side);
    const auto square = static_cast<int64_t>(std::sqrt(double(wanted)));
    const int64_t across =
        least(least(ceil_div(panel.columns, side), most_across), most(square, wanted / down));
    return {static_cast<unsigned>(across),
            static_cast<unsigned>(least(down, ceil_div(wanted, across)))};
  }

  template <class Job>
  void walk(Products from, dim3 grid, const Panel<T>& panel, const Job& job) const {
    if constexpr (kSingle<T>) {
      if (from == Products::kTensorCores) return walk<Products::kTensorCores>(grid, panel, job);
    }
    walk<Products::kPanel>(grid, panel, job);
  }
  template <Products From, class Job>
  void walk(dim3 grid, const Panel<T>& panel, const Job& job) const {
    grid.z = static_cast<unsigned>(panel.batches);
    launch_with_shared(context_, walk_panel<T, Job, From>, grid, Tile<T, From>::kThreads,
                       Tile<T, From>::kSharedBytes, operands_, panel, threshold_, job);
  }

  // Tensor cores want rows that start on 16 bytes.
  int64_t stride() const { return round_up(problem_.dim, 8); }

  SplitPlanes split_planes(int64_t count) const {
    return {allocate<__nv_bfloat16>(context_, count), allocate<__nv_bfloat16>(context_, count)};
  }

  // A panel's lines of x, or of y.
  template <class U>
  Matrix<U> x_lines(const Panel<T>& panel, U* data) const {
    return {data + (panel.first_batch * problem_.n + panel.first_row) * stride(), stride(),
            problem_.n * stride()};
  }
  template <class U>
  Matrix<U> y_lines(const Panel<T>& panel, U* data, bool transposed = false) const {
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
  SplitRows split_rows() const {
    const int64_t lines = problem_.batch * (problem_.n + problem_.m);
    const int64_t padded = round_up(problem_.dim, kStageDepth);
    return {allocate<__half>(context_, 2 * (padded * lines + TensorProduct::kSide * kStageDepth)),
            lines};
  }

  Operand<T> operand(const Strided<T>& rows, int64_t count, const PairOptions& options) const {
    if (problem_.dim > 1 << 30)
      throw std::runtime_error("lorentzflow: a row is too long for a GPU");
    Operand<T> out{Side<T>(context_, rows, problem_.batch, count, count)};
    const int64_t size = out.side.lines * stride();
    if (path_ == Path::kTensorCores) {
      out.unscale = allocate<float>(context_, out.side.lines);
      if (options.backward) out.planes = split_planes(size);
    } else if (path_ != Path::kChords) {
      out.z = allocate<T>(context_, size);
    }
    return out;
  }
};

}  // namespace lf::inline LF_TARGET

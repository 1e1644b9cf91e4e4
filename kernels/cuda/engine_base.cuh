// What the GPU's two pair engines share: the choice of a path, the operands that it needs, their
// product from cuBLAS, and the loops over lines.
#pragma once

#include "kernels/cuda/blas.cuh"
#include "kernels/cuda/pair_operands.cuh"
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
enum class Path { kChords, kSharedMemory, kTensorCores, kGemm };

template <class T>
Path choose_path(const PairProblem<T>& p, Path if_small) {
  const PairTuning tuning = pair_tuning();
  const bool large = p.dim >= tuning.blas_min_dim && least(p.n, p.m) >= tuning.blas_min_side &&
                     p.batch * p.n * p.m * p.dim >= tuning.blas_min_work;
  if (!large || (kSingle<T> && !tuning.has_tensor_cores)) return if_small;
  return kSingle<T> ? Path::kTensorCores : Path::kGemm;
}

// Relative to an entry's scale; see redo_threshold.
template <class T>
double product_error(Path path, int64_t dim) {
  if (path == Path::kSharedMemory) return blocked_sum_error<T>(dim, kStageDepth<T>);
  if (path != Path::kTensorCores) return blocked_sum_error<T>(dim, dim);
  // Each term loses what lies 25 bits below the running sum, and the split operands keep 22 bits.
  return double(least(dim, kTensorRun)) * 0x1p-25 + blocked_sum_error<T>(dim / kTensorRun, dim) +
         0x1p-21;
}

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
        tuning_(pair_tuning()),
        path_(path),
        threshold_(redo_threshold<T>(product_error<T>(path, problem.dim), options.strict)),
        operands_{operand(problem.x, problem.n, options),
                  operand(problem.y, problem.m, options),
                  problem.dim,
                  stride(),
                  problem.curv,
                  centres ? allocate<double>(context, problem.batch * problem.dim) : nullptr} {}

  template <class WriteX>
  void prepare(const WriteX& write_x) const {
    if (operands_.centres) {
      launch(context_, find_centres<T>, blocks_for(problem_.batch, 1), kCentreThreads, operands_);
    }
    launch(context_, prepare_lines<T, WriteX>,
           blocks_for(problem_.batch * (problem_.n + problem_.m), kWarpsPerBlock), kBlock,
           operands_, write_x);
  }

  // Fills the panel's products.
  void multiply(const Blas& blas, const Panel<T>& panel) const {
    const auto run = [&](auto* x, auto* y, int64_t width, int64_t depth, bool accumulate) {
      blas.multiply({panel.batches, panel.rows, panel.columns, depth}, x_lines(panel, x, width),
                    y_lines(panel, y, width, true), entries(panel, panel.products), accumulate);
    };
    if (path_ == Path::kGemm) run(operands_.x.z, operands_.y.z, stride(), stride(), false);
    for (int64_t at = 0; path_ == Path::kTensorCores && at < stride(); at += kTensorRun) {
      run(operands_.x.tripled + 3 * at, operands_.y.tripled + 3 * at, 3 * stride(),
          3 * least(kTensorRun, stride() - at), at > 0);
    }
  }

  // Tensor cores want rows that start on 16 bytes.
  int64_t stride() const { return round_up(problem_.dim, 8); }

  SplitPlanes split_planes(int64_t count) const {
    return {allocate<__nv_bfloat16>(context_, count), allocate<__nv_bfloat16>(context_, count)};
  }

  // A panel's lines of x, or of y, within an operand whose rows are `width` long.
  template <class U>
  Matrix<U> x_lines(const Panel<T>& panel, U* data, int64_t width) const {
    return {data + (panel.first_batch * problem_.n + panel.first_row) * width, width,
            problem_.n * width};
  }
  template <class U>
  Matrix<U> y_lines(const Panel<T>& panel, U* data, int64_t width, bool transposed = false) const {
    return {data + (panel.first_batch * problem_.m + panel.first_column) * width, width,
            problem_.m * width, transposed};
  }
  template <class U>
  static Matrix<U> entries(const Panel<T>& panel, U* data, bool transposed = false) {
    return {data, panel.stride, panel.rows * panel.stride, transposed};
  }

  Context& context_;
  const PairProblem<T> problem_;
  const PairTuning tuning_;
  const Path path_;
  const T threshold_;
  const PairOperands<T> operands_;

 private:
  Operand<T> operand(const Strided<T>& rows, int64_t count, const PairOptions& options) const {
    Operand<T> out{Side<T>(context_, rows, problem_.batch, count, count)};
    const int64_t size = out.side.lines * stride();
    if (path_ == Path::kTensorCores) {
      out.tripled = allocate<__half>(context_, 3 * size);
      out.unscale = allocate<float>(context_, out.side.lines);
      if (options.backward) out.planes = split_planes(size);
    } else if (path_ != Path::kChords) {
      out.z = allocate<T>(context_, size);
    }
    return out;
  }
};

}  // namespace lf::inline LF_TARGET

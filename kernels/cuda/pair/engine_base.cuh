// The part of the GPU's pair engine that knows no panels: the choice of a path, the operands that
// it needs, and the loops over rows.
#pragma once

#include "kernels/cuda/common/blas.cuh"
#include "kernels/cuda/pair/backward.cuh"

namespace lf::inline LF_TARGET {

template <class F>
__global__ void __launch_bounds__(kBlock, 1) for_each_index(int64_t count, F body) {
  const int64_t index = int64_t{blockIdx.x} * kBlock + thread_index();
  if (index < count) body(index);
}

// Adjacent lanes, which share the splits of one row.
struct LaneGroup {
  int first;  // past every split in a group that has no row
  int step;

  template <class T>
  __device__ T sum(T value) const {
    return sum_across(value, step);
  }
  template <class T>
  __device__ T min(T value) const {
    return min_across(value, step);
  }
  __device__ bool leads() const { return first == 0; }
};

template <class T, class F>
__global__ void __launch_bounds__(kBlock, 1)
    for_each_row(int64_t first, int64_t count, int width, F body) {
  const int64_t index = (int64_t{blockIdx.x} * kBlock + thread_index()) >> (__ffs(width) - 1);
  const int lane = thread_index() & (width - 1);
  body(Element<T>{first + index}, LaneGroup{index < count ? lane : INT32_MAX, width});
}

inline constexpr int kTotalThreads = 512;

template <class Term, class Finish>
__global__ void __launch_bounds__(kTotalThreads)
    sum_terms(int64_t count, Term term, Finish finish) {
  decltype(term(0)) totals{};
  for (int64_t index = thread_index(); index < count; index += kTotalThreads) {
    totals = totals + term(index);
  }
  totals = sum_block<kTotalThreads>(totals);
  if (thread_index() == 0) finish(totals);
}

template <class T>
Products product_path() {
  if (!kSingle<T>) return Products::kPanel;
  // What counts is the GPU that the code was compiled for, which may be older than this one.
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, find_centres<T>));
  return code.ptxVersion >= chosen_tuning.tensor_cores_from ? Products::kTensorCores
                                                            : Products::kPanel;
}

// cuBLAS may add in any order, so its error is bounded by giving it this many terms at a time.
template <class T>
inline constexpr int64_t kGemmRun = kSingle<T> ? 128 : 1024;

template <class T>
class EngineBase {
 public:
  template <class F>
  void each(int64_t count, const F& body) {
    launch(context_, for_each_index<F>, blocks_for(count, kBlock), kBlock, count, body);
  }
  template <class F>
  void each_row(int64_t first, int64_t count, int64_t splits, const F& body) {
    constexpr int kSplitsPerLane = 4;
    int width = 1;
    while (width < kWarp && width * kSplitsPerLane < splits) width *= 2;
    launch(context_, for_each_row<T, F>, blocks_for(count, kBlock / width), kBlock, first, count,
           width, body);
  }

  template <class U>
  U* zeros(int64_t count) {
    U* data = allocate<U>(context_, count);
    check(
        cudaMemsetAsync(data, 0, count * sizeof(U), static_cast<cudaStream_t>(context_.stream())));
    return data;
  }

  template <class Term, class Finish>
  void total(int64_t count, const Term& term, const Finish& finish) {
    launch(context_, sum_terms<Term, Finish>, dim3(1), kTotalThreads, count, term, finish);
  }

 protected:
  // `write_x` is as in prepare_rows.
  template <class WriteX>
  EngineBase(Context& context, const PairProblem<T>& problem, const PairOptions& options,
             const WriteX& write_x)
      : context_(context),
        problem_(problem),
        from_(product_path<T>()),
        centred_(worth_centring(problem)),
        // Tensor cores want rows that start on 16 bytes.
        stride_(round_up(problem.dim + (!options.backward ? 0
                                        : centred_        ? kMaxCentres
                                                          : 1),
                         8)),
        operands_{
            .x = operand(problem.x, problem.n, options, true),
            .y = operand(problem.y, problem.m, options, false),
            .dim = static_cast<int>(problem.dim),
            .stride = static_cast<int>(stride_),
            .curv = problem.curv,
            .threshold = recompute_threshold<T>(
                on_tensor_cores() ? tensor_product_error(problem.dim)
                                  : blocked_sum_error<T>(problem.dim, kGemmRun<T>),
                options.strict),
            .centres = centred_ ? CentreTable(context, problem.batch, problem.dim) : CentreTable(),
            .halves = on_tensor_cores() ? high_low_rows() : HighLowRows{}} {
    if (centred_) {
      launch(context, find_centres<T>, blocks_for(problem.batch, 1), kCentreThreads,
             operands_.centres, problem.y, problem.m);
    }
    launch(context, prepare_rows<T, WriteX>,
           blocks_for(problem.batch * (problem.n + problem.m), kWarpsPerBlock), kBlock, operands_,
           write_x);
  }

  bool on_tensor_cores() const { return from_ == Products::kTensorCores; }

  HighLowPlanes high_low_planes(int64_t count) const {
    return {allocate<__nv_bfloat16>(context_, count), allocate<__nv_bfloat16>(context_, count)};
  }

  Context& context_;
  const PairProblem<T> problem_;
  const Products from_;
  const bool centred_;
  const int64_t stride_;
  const PairOperands<T> operands_;

 private:
  HighLowRows high_low_rows() const {
    const int64_t total_rows = problem_.batch * (problem_.n + problem_.m);
    const int64_t padded = round_up(problem_.dim, kStageDepth);
    return {
        allocate<__half>(context_, 2 * (padded * total_rows + TensorProduct::kSide * kStageDepth)),
        total_rows};
  }

  Operand<T> operand(const Strided<T>& rows, int64_t count, const PairOptions& options,
                     bool is_x) const {
    if (problem_.dim > 1 << 30)
      throw std::runtime_error("lorentzflow: a row is too long for a GPU");
    Operand<T> out{Side<T>(context_, rows, problem_.batch, count, count)};
    const int64_t size = out.side.total_rows * stride_;
    if (on_tensor_cores()) {
      out.unscale = allocate<float>(context_, out.side.total_rows);
      if (options.backward) out.planes = high_low_planes(size);
    } else {
      out.z = allocate<T>(context_, size);
    }
    if (centred_) out.memberships = {context_, out.side.total_rows, is_x};
    return out;
  }
};

}  // namespace lf::inline LF_TARGET

// Checked calls into the CUDA runtime, and what differs between GPUs.
#pragma once

#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels/api/context.h"
#include "kernels/api/tuning.h"
#include "kernels/target.h"

namespace lf::inline LF_TARGET {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("lorentzflow: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Build again with TORCH_CUDA_ARCH_LIST set to this GPU's compute capability";
  }
  throw std::runtime_error(message);
}

inline void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("lorentzflow: cuBLAS error: ") +
                           cublasGetStatusString(status));
}

template <class... Parameters, class... Arguments>
void launch_with_shared(Context& context, void (*kernel)(Parameters...), dim3 grid, int threads,
                        int shared_bytes, const Arguments&... arguments) {
  if (shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  auto* const stream = static_cast<cudaStream_t>(context.stream());
  kernel<<<grid, threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

template <class... Parameters, class... Arguments>
void launch(Context& context, void (*kernel)(Parameters...), dim3 grid, int threads,
            const Arguments&... arguments) {
  launch_with_shared(context, kernel, grid, threads, 0, arguments...);
}

// For __launch_bounds__, which may not ask for more threads than a multiprocessor has.
constexpr int resident_blocks(int threads, int blocks) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  constexpr int kResidentThreads = 2048;
#elif __CUDA_ARCH__ > 800
  constexpr int kResidentThreads = 1536;
#else
  constexpr int kResidentThreads = 1024;
#endif
  return blocks * threads <= kResidentThreads ? blocks : kResidentThreads / threads;
}

// Only tests and benchmarks change it.
inline PairTuning chosen_tuning;

}  // namespace lf::inline LF_TARGET

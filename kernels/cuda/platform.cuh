// Everything that the kernels take from CUDA. The emulator replaces this one header.
#pragma once

#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <stdexcept>
#include <string>

#include "kernels/backend.h"
#include "kernels/cuda/tuning.h"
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
void launch(Context& context, void (*kernel)(Parameters...), dim3 grid, int threads,
            const Arguments&... arguments) {
  kernel<<<grid, threads, 0, static_cast<cudaStream_t>(context.stream())>>>(arguments...);
  check(cudaGetLastError());
}

// Shared memory goes through get and set, where the emulator watches for races.
template <class T, int Size>
struct alignas(16) SharedArray {
  T items[Size];

  __device__ T get(int index) const { return items[index]; }
  __device__ void set(int index, T value) { items[index] = value; }
};

inline PairTuning pair_tuning() {
  int device = 0;
  int major = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  PairTuning tuning;
  tuning.has_tensor_cores = major >= 8;  // the backward pass needs bfloat16
  return tuning;
}

}  // namespace lf::inline LF_TARGET

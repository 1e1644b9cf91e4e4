// The Context of a call on the simulated GPU.
#pragma once

#include <deque>

#include "kernels/api/backend.h"
#include "tests/simulator/memory.h"
#include "tests/simulator/runtime.h"

namespace simulator {

// Each request is an allocation of its own, so that any overrun shows.
class Context final : public lf::Context {
 public:
  void* allocate(std::size_t bytes) override {
    bytes_allocated += bytes;
    return allocations_.emplace_back(bytes).data();
  }
  int threads() override { return 1; }
  void parallel_for(int64_t /*count*/, Task /*task*/, const void* /*closure*/) override {
    throw Fault("a GPU back end has no use for host threads");
  }
  void* stream() override { return current_stream(); }
  void* blas_handle() override { return &blas_; }

  // The handle is the caller's.
  void require_math_mode_restored() const {
    if (blas_.math_mode != kCallersMode) throw Fault("cuBLAS: the math mode was left changed");
  }

  std::size_t bytes_allocated = 0;

 private:
  static constexpr cublasMath_t kCallersMode = CUBLAS_TF32_TENSOR_OP_MATH;

  cublasContext blas_{current_stream(), kCallersMode};
  std::deque<Allocation> allocations_;
};

}  // namespace simulator

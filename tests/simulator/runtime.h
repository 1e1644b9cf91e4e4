// What the stand-ins for libcudart and libcublas offer besides those libraries' own functions.
#pragma once

#include <cublas_v2.h>

#include <string_view>

#include "tests/simulator/device.h"

// What a cublasHandle_t points to.
struct cublasContext {
  cudaStream_t stream;
  cublasMath_t math_mode;
};

namespace simulator {

// The one stream that work may go to. It is not the default stream.
cudaStream_t current_stream();
void require_current(cudaStream_t stream);

// The mangled names of all kernels that are linked in.
std::vector<std::string> kernel_names();
// The PTX module from which the chosen GPU runs this kernel.
std::string_view ptx_of(const std::string& name);
std::string demangled(const std::string& name);

}  // namespace simulator

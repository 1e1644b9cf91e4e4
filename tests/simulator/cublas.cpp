// Stands in for libcublas. Its sums run in order along the depth, which is their worst case.
#include <algorithm>
#include <cmath>

#include "tests/simulator/memory.h"
#include "tests/simulator/runtime.h"
#include "tests/simulator/tensor_core.h"

namespace simulator {
namespace {

// One operand as the product sees it. In memory it is column-major, perhaps transposed.
struct Matrix {
  const void* data;
  cudaDataType type;
  bool transposed;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batch_stride;

  int64_t element_bytes() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }
  int64_t index(int64_t batch, int64_t i, int64_t j) const {
    return batch * batch_stride + (transposed ? i * leading + j : j * leading + i);
  }
  template <class T>
  T& at(int64_t batch, int64_t i, int64_t j) const {
    return static_cast<T*>(const_cast<void*>(data))[index(batch, i, j)];
  }

  // Returns the bytes of its elements.
  int64_t check(int64_t batches) const {
    if (leading < (transposed ? columns : rows)) {
      throw Fault("cuBLAS: a leading dimension is too small");
    }
    const auto address = reinterpret_cast<uint64_t>(data);
    const bool is_half = element_bytes() == 2;
    // cuBLAS would take other half operands too, but not to its fast kernels.
    if (address % element_bytes() != 0 ||
        (is_half && (address | 2 * leading | 2 * batch_stride) % 16 != 0)) {
      throw Fault("cuBLAS: a misaligned operand");
    }
    global_memory().find(address,
                         (index(batches - 1, rows - 1, columns - 1) + 1) * element_bytes());
    return batches * rows * columns * element_bytes();
  }
};

// Each gives one batch entry's A·B, by rows.
template <class T>
std::vector<T> multiply_by_fma(const Matrix& a, const Matrix& b, int64_t batch) {
  std::vector<T> product(a.rows * b.columns);
  std::vector<T> right(b.columns);
  for (int64_t k = 0; k < a.columns; ++k) {
    for (int64_t j = 0; j < b.columns; ++j) right[j] = b.at<T>(batch, k, j);
    for (int64_t i = 0; i < a.rows; ++i) {
      const T left = a.at<T>(batch, i, k);
      T* const sums = &product[i * b.columns];
      for (int64_t j = 0; j < b.columns; ++j) sums[j] = std::fma(left, right[j], sums[j]);
    }
  }
  return product;
}

std::vector<float> multiply_on_tensor_cores(const Matrix& a, const Matrix& b, int64_t batch) {
  const HalfFormat format = a.type == CUDA_R_16F ? HalfFormat::kFloat16 : HalfFormat::kBfloat16;
  const int64_t strips = (b.columns + kMmaColumns - 1) / kMmaColumns;
  std::vector<MmaSums> sums(strips * a.rows);
  for (int64_t first = 0; first < a.columns; first += kMmaDepth) {
    std::vector<MmaOperand> left(a.rows);
    std::vector<MmaOperand> right(strips * kMmaColumns);
    for (int64_t k = 0; k < std::min<int64_t>(kMmaDepth, a.columns - first); ++k) {
      for (int64_t i = 0; i < a.rows; ++i) left[i][k] = a.at<uint16_t>(batch, i, first + k);
      for (int64_t j = 0; j < b.columns; ++j) right[j][k] = b.at<uint16_t>(batch, first + k, j);
    }
    for (int64_t strip = 0; strip < strips; ++strip) {
      const TensorCore core(device().gpu, format, &right[strip * kMmaColumns]);
      for (int64_t i = 0; i < a.rows; ++i) core.accumulate(left[i], sums[strip * a.rows + i]);
    }
  }
  std::vector<float> product;
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.columns; ++j) {
      product.push_back(sums[j / kMmaColumns * a.rows + i][j % kMmaColumns]);
    }
  }
  return product;
}

template <class T>
void store(const std::vector<T>& product, const void* alpha, const void* beta, const Matrix& c,
           int64_t batch) {
  const T kept = *static_cast<const T*>(beta);
  for (int64_t j = 0; j < c.columns; ++j) {
    for (int64_t i = 0; i < c.rows; ++i) {
      T& entry = c.at<T>(batch, i, j);
      entry = *static_cast<const T*>(alpha) * product[i * c.columns + j] +
              (kept == 0 ? 0 : kept * entry);
    }
  }
}

void require_full_precision(const cublasContext& handle, cudaDataType a, cudaDataType b,
                            cudaDataType c, cublasComputeType_t compute) {
  const bool is_double = a == CUDA_R_64F;
  const bool single = compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC;
  if (a != b || c != (is_double ? CUDA_R_64F : CUDA_R_32F) ||
      (is_double ? compute != CUBLAS_COMPUTE_64F : !single)) {
    throw Fault("cuBLAS: types that are not simulated");
  }
  if (a == CUDA_R_32F && handle.math_mode == CUBLAS_TF32_TENSOR_OP_MATH) {
    throw Fault("cuBLAS: the math mode lets a float32 product use TF32");
  }
}

}  // namespace
}  // namespace simulator

using namespace simulator;

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "no error"; }

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  *mode = handle->math_mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math_mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
    int n, int k, const void* alpha, const void* a_data, cudaDataType a_type, int lda,
    long long a_stride, const void* b_data, cudaDataType b_type, int ldb, long long b_stride,
    const void* beta, void* c_data, cudaDataType c_type, int ldc, long long c_stride, int batches,
    cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const std::lock_guard lock(device().mutex);
  require_current(handle->stream);
  require_full_precision(*handle, a_type, b_type, c_type, compute);
  if (std::min({m, n, k, batches}) <= 0) throw Fault("cuBLAS: an empty product");
  const Matrix a{a_data, a_type, a_operation != CUBLAS_OP_N, m, k, lda, a_stride};
  const Matrix b{b_data, b_type, b_operation != CUBLAS_OP_N, k, n, ldb, b_stride};
  const Matrix c{c_data, c_type, false, m, n, ldc, c_stride};
  const int64_t bytes = a.check(batches) + b.check(batches) + c.check(batches);
  if (batches > 1 && c_stride <= c.index(0, m - 1, n - 1)) throw Fault("cuBLAS: results overlap");

  for (int batch = 0; batch < batches; ++batch) {
    if (a_type == CUDA_R_64F) {
      store(multiply_by_fma<double>(a, b, batch), alpha, beta, c, batch);
    } else if (a_type == CUDA_R_32F) {
      store(multiply_by_fma<float>(a, b, batch), alpha, beta, c, batch);
    } else {
      store(multiply_on_tensor_cores(a, b, batch), alpha, beta, c, batch);
    }
  }
  device().launches.push_back(
      {.name = "cuBLAS", .tensor_macs = int64_t{batches} * m * n * k, .global_bytes = bytes});
  return CUBLAS_STATUS_SUCCESS;
}

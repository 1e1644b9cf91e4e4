// The matrix product of one tile, register-blocked. Its operands are packed once per call, its
// result stays in cache for the epilogue, and no matmul-precision setting can reach it.
#pragma once

#include "kernels/cpu/simd/vec.h"

namespace lf::inline LF_TARGET {

// Sums are taken in runs of this length: a strip of B then fits L1, and rounding stays bounded.
inline constexpr int64_t kGemmRun = 128;
inline constexpr int kGemmVectors = kVectorRegisters / 8;

// C[i][vector v] = Σ_k A[i·a_row + k·a_step] · B[v·b_vector + k·b_step]
template <class T>
struct Product {
  const T* a;
  int64_t a_row;
  int64_t a_step;
  const T* b;
  int64_t b_vector;
  int64_t b_step;
  T* c;
  int64_t c_row;
  // The last vector of B and C starts this much early, and so ends where their rows do.
  int64_t overlap = 0;
};

template <class T>
void multiply(const Product<T>& whole, int64_t rows, int64_t vectors, int64_t depth,
              bool accumulate);

}  // namespace lf::inline LF_TARGET

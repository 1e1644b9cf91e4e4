// Apart from the epilogues, whose scheduling flags would make it spill its sums.
#include "kernels/cpu/pair/gemm.h"

namespace lf::inline LF_TARGET {
namespace {

constexpr int kGemmRows = 6;
// One vector needs this many rows to hide the FMA's latency.
constexpr int kTallRows = 10;

template <class T, int Rows, int Vectors>
[[gnu::noinline]] void multiply_block(const Product<T>& p, int64_t depth, bool accumulate) {
  using V = Vec<T>;
  V sums[Rows][Vectors] = {};
  const T* a = p.a;
  const T* b = p.b;
  const auto back = [overlap = p.overlap](int v) { return v == Vectors - 1 ? overlap : 0; };
  for (int64_t k = 0; k < depth; ++k, a += p.a_step, b += p.b_step) {
    V right[Vectors];
    LF_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = V::load(b + (v * p.b_vector - back(v)));
    LF_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const V left = a[i * p.a_row];
      LF_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] = fma(left, right[v], sums[i][v]);
    }
  }
  T* const c = p.c;
  const int64_t c_row = p.c_row;
  const auto for_each_sum = [&](const auto& body) __attribute__((always_inline)) {
    LF_UNROLL
    for (int i = 0; i < Rows; ++i) {
      LF_UNROLL
      for (int v = 0; v < Vectors; ++v) body(sums[i][v], i, v * V::kLanes - back(v));
    }
  };
  if (accumulate)
    for_each_sum([=](V& sum, int i, int64_t at) { sum = sum + V::load(c + i * c_row + at); });
  for_each_sum([=](V& sum, int i, int64_t at) { sum.store(c + i * c_row + at); });
}

// Picks the block of the given size, which is at most Rows × Vectors.
template <class T, int Rows = kGemmRows, int Vectors = kGemmVectors>
void multiply_edge(const Product<T>& p, int64_t rows, int64_t vectors, int64_t depth, bool add) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_edge<T, Rows - 1, Vectors>(p, rows, vectors, depth, add);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_edge<T, Rows, Vectors - 1>(p, rows, vectors, depth, add);
  }
  multiply_block<T, Rows, Vectors>(p, depth, add);
}

}  // namespace

template <class T>
void multiply(const Product<T>& whole, int64_t rows, int64_t vectors, int64_t depth,
              bool accumulate) {
  for (int64_t k = 0; k < depth; k += kGemmRun) {
    const int64_t run = min(kGemmRun, depth - k);
    const bool adds = accumulate || k > 0;
    for (int64_t v = 0, width = 0; v < vectors; v += width) {
      // Two vectors that overlap must share a block.
      const int64_t left = vectors - v;
      width = left == kGemmVectors + 1 ? kGemmVectors - 1 : min(left, kGemmVectors);
      for (int64_t i = 0, height = 0; i < rows; i += height) {
        Product<T> block = whole;
        block.a += i * whole.a_row + k * whole.a_step;
        block.b += v * whole.b_vector + k * whole.b_step;
        block.c += i * whole.c_row + v * Vec<T>::kLanes;
        block.overlap = width == left ? whole.overlap : 0;
        if (width == 1 && rows - i >= kTallRows) {
          height = kTallRows;
          multiply_block<T, kTallRows, 1>(block, run, adds);
        } else {
          height = min(kGemmRows, rows - i);
          multiply_edge(block, height, width, run, adds);
        }
      }
    }
  }
}

template void multiply(const Product<float>&, int64_t, int64_t, int64_t, bool);
template void multiply(const Product<double>&, int64_t, int64_t, int64_t, bool);

}  // namespace lf::inline LF_TARGET

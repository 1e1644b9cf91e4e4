// A 128×128 tile of float32 products on the tensor cores of sm_80 and later.
//
// Each factor is the sum of two float16, and three of the four products are taken. Tensor cores
// truncate as they accumulate, so they sum only 16 terms at a time, and the rest is proper float32.
#pragma once

#include "kernels/cuda/common/collectives.cuh"

namespace lf::inline LF_TARGET {

inline constexpr int kMmaDepth = 16;
inline constexpr int kStageDepth = 32;

// Relative to ‖x‖·‖y‖, in units of the roundoff u:
// - 8: a low half is rounded by 2u on each side, and low·low, at most 4u, is left out.
// - min(dim, 16) + 4: an A100 cuts each term by u and each sum of 8 by 2u; an H100 by half as much.
// - 1: the same cuts in the two small products.
// - dim / 16: the additions in float32.
inline double tensor_product_error(int64_t dim) {
  const int64_t roundoffs = 8 + min(dim, kMmaDepth) + 4 + 1 + dim / kMmaDepth;
  return kRoundoff<float> * double(roundoffs);
}

// Rows split into halves, as (stages, rows, 2, kStageDepth), so that a tile's stage is one
// stretch. A tile reads whole stretches, so `data` has room for a tile's rows after its end.
struct HighLowRows {
  __half* data = nullptr;
  int64_t total_rows = 0;

  __device__ int64_t stage_size() const { return total_rows * 2 * kStageDepth; }
  __device__ __half* at(int64_t stage, int64_t row) const {
    return data + stage * stage_size() + row * 2 * kStageDepth;
  }
  __device__ void set(int64_t row, unsigned index, float value) const {
    const __half high = __float2half_rn(value);
    __half* const out = at(index / kStageDepth, row) + index % kStageDepth;
    out[0] = high;
    out[kStageDepth] = __float2half_rn(value - __half2float(high));
  }
};

// The block's eight warps lie 2×4, and each sums 64×32 entries, as 4×4 mma tiles of 16×8.
class TensorProduct {
 public:
  static constexpr int kSide = 128;
  static constexpr unsigned kHalfBytes = sizeof(__half);
  static constexpr int kRowBytes = 2 * kStageDepth * kHalfBytes;
  static constexpr int kStageBytes = 2 * kSide * kRowBytes;  // x's rows, then y's
  static constexpr int kSharedBytes = 2 * kStageBytes;

  struct Span {
    int64_t first;
    int count;
  };

  // `shared` is 128-byte aligned, and is free again on return. Entries past either count are junk.
  __device__ __forceinline__ TensorProduct(const HighLowRows& rows, const Span& x, const Span& y,
                                           int dim, void* shared) {
    const auto base = static_cast<unsigned>(__cvta_generic_to_shared(shared));
    // Half of the threads copy each side.
    const int copier = thread_index() % kSide;
    const bool copies_x = thread_index() < kSide;
    const __half* from = rows.at(0, copies_x ? x.first : y.first) + copier * kChunk / kHalfBytes;
    const unsigned to = base + swizzled(thread_index() - copier + copier / 8, copier % 8);
    const auto fetch_next = [&](unsigned buffer) {
      copy_rows(from, to + buffer);
      from += rows.stage_size();
    };
    // ldmatrix takes a row's address from each lane.
    const int lane = lane_index();
    const unsigned x_at = base + swizzled(top() + lane % 16, lane / 16);
    const unsigned y_at = base + swizzled(kSide + left() + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const bool inside = top() < x.count && left() < y.count;

    unsigned buffer = 0;
    fetch_next(buffer);
    for (int left_over = dim; left_over > 0; left_over -= kStageDepth, buffer ^= kStageBytes) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
      if (left_over > kStageDepth) fetch_next(buffer ^ kStageBytes);
      LF_KEEP_LOOP
      for (int k = 0; inside && k < min(kStageDepth, left_over); k += kMmaDepth) {
        accumulate((x_at + buffer) ^ k * kHalfBytes, (y_at + buffer) ^ k * kHalfBytes,
                   x.count - top());
      }
    }
    __syncthreads();
  }

  // Calls body(i, j, products) for each of this thread's pairs of entries (i, j) and (i, j + 1),
  // times row_scale(i) and column_scale(j).
  template <class RowScale, class ColumnScale, class F>
  __device__ __forceinline__ void for_each_pair(const RowScale& row_scale,
                                                const ColumnScale& column_scale,
                                                const F& body) const {
    const int first = left() + lane_index() % 4 * 2;
    float2 scales[kTiles];
    LF_UNROLL
    for (int n = 0; n < kTiles; ++n)
      scales[n] = {column_scale(first + 8 * n), column_scale(first + 8 * n + 1)};
    LF_UNROLL
    for (int m = 0; m < 2 * kTiles; ++m) {
      const int i = top() + 8 * m + lane_index() / 4;
      const float scale = row_scale(i);
      LF_UNROLL
      for (int n = 0; n < kTiles; ++n) {
        const float* pair = sums_[m / 2][n] + m % 2 * 2;
        body(i, first + 8 * n,
             float2{pair[0] * scale * scales[n].x, pair[1] * scale * scales[n].y});
      }
    }
  }

 private:
  static constexpr int kTiles = 4;
  static constexpr int kChunk = 16;                // bytes: a copy, and a row of ldmatrix
  static constexpr unsigned kLow = kRowBytes / 2;  // flips an address to the low halves

  static __device__ int top() { return thread_index() / (4 * kWarp) * 64; }
  static __device__ int left() { return thread_index() / kWarp % 4 * 32; }
  // Eight consecutive rows keep any one chunk in eight different groups of banks.
  static __device__ unsigned swizzled(int row, int chunk) {
    return row * kRowBytes + (chunk ^ row % 8) * kChunk;
  }

  static __device__ __forceinline__ void copy_rows(const __half* from, unsigned to) {
    LF_UNROLL
    for (int at = 0; at < kSide * kRowBytes; at += kSide * kChunk) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at),
                   "l"(from + at / kHalfBytes)
                   : "memory");
    }
  }

  static __device__ __forceinline__ void load_matrices(unsigned* to, unsigned from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
  }

  static __device__ __forceinline__ void mma(const unsigned* a, const unsigned* b, float* c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }

  __device__ __forceinline__ void accumulate(unsigned x_at, unsigned y_at, int rows) {
    unsigned y_high[2 * kTiles];
    unsigned y_low[2 * kTiles];
    LF_UNROLL
    for (int n = 0; n < kTiles; n += 2) {
      load_matrices(y_high + 2 * n, y_at + 8 * n * kRowBytes);
      load_matrices(y_low + 2 * n, (y_at ^ kLow) + 8 * n * kRowBytes);
    }
    LF_UNROLL
    for (int m = 0; m < kTiles; ++m) {
      // The branch also keeps ptxas from loading so far ahead that it has to spill.
      if (m > 0 && 16 * m >= rows) return;
      unsigned x_high[4];
      unsigned x_low[4];
      load_matrices(x_high, x_at + 16 * m * kRowBytes);
      load_matrices(x_low, (x_at ^ kLow) + 16 * m * kRowBytes);
      LF_UNROLL
      for (int n = 0; n < kTiles; ++n) {
        float run[4] = {};
        mma(x_low, y_high + 2 * n, run);
        mma(x_high, y_low + 2 * n, run);
        mma(x_high, y_high + 2 * n, run);
        LF_UNROLL
        for (int k = 0; k < 4; ++k) sums_[m][n][k] += run[k];
      }
    }
  }

  float sums_[kTiles][kTiles][4] = {};
};

}  // namespace lf::inline LF_TARGET

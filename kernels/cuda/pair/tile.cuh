// One tile of the pair engine on the GPU: its products in shared memory, and the walk over them.
//
// A block has two threads for each column, which take the upper and the lower half of the rows. A
// warp therefore holds 32 entries of one row.
#pragma once

#include "kernels/cuda/common/fast_math.cuh"
#include "kernels/cuda/pair/recompute.cuh"

namespace lf::inline LF_TARGET {

// Where a tile's products come from.
enum class Products { kTensorCores, kPanel };

constexpr int tile_side(Products from) {
  return from == Products::kTensorCores ? TensorProduct::kSide : 64;
}

// A thread takes this many rows at a time, so that their chains of operations overlap.
inline constexpr int kBatch = 4;

// `Terms` is GapTerms or AngleTerms.
template <class T, class Terms>
struct EntryBatch {
  int i;  // the first row
  int j;
  bool any_recomputed;  // in the whole warp
  bool valid[kBatch];   // inside the problem; other threads only keep the warp whole
  bool recomputed[kBatch];
  Polar<T> x[kBatch];
  Polar<T> y;
  Terms terms[kBatch];
};

template <class T, Products From>
class Tile {
 public:
  static constexpr int kSide = tile_side(From);
  static constexpr int kThreads = 2 * kSide;
  static constexpr int kHalfSide = kSide / 2;
  // A thread can read its own row 16 bytes at a time without bank conflicts.
  static constexpr int kStride = kSide + 16 / sizeof(T);
  static constexpr int kSharedBytes = kSide * kStride * sizeof(T);
  static_assert(From == Products::kPanel || kSharedBytes >= TensorProduct::kSharedBytes);

  const PairOperands<T>& operands;
  const Panel<T>& panel;
  const T threshold;
  const int64_t batch;
  const int top;  // within the panel
  const int left;
  const int rows;
  const int columns;

  __device__ __forceinline__ Tile(const PairOperands<T>& operands, const Panel<T>& panel,
                                  T threshold, int top, int left)
      : operands(operands),
        panel(panel),
        threshold(threshold),
        batch(panel.first_batch + blockIdx.z),
        top(top),
        left(left),
        rows(min(kSide, panel.rows - top)),
        columns(min(kSide, panel.columns - left)) {
    load_row_fields();
    if constexpr (From == Products::kPanel) {
      read_panel();
    } else {
      multiply();
    }
    __syncthreads();
    if constexpr (From == Products::kTensorCores) {
      if (panel.products) write_panel();
    }
  }

  // This thread's column, or in a pass along the rows its row; and which half of that it has.
  static __device__ int own() { return thread_index() % kSide; }
  static __device__ int half() { return thread_index() / kSide; }

  __device__ Curvature<T> curvature() const { return Curvature<T>(positive_value(operands.curv)); }
  __device__ int64_t row(int i) const { return panel.first_row + top + i; }
  __device__ int64_t column(int j) const { return panel.first_column + left + j; }
  __device__ int64_t x_id(int i) const { return batch * operands.x.side.count + row(i); }
  __device__ int64_t y_id(int j) const { return batch * operands.y.side.count + column(j); }
  __device__ int64_t in_panel(int i, int j) const {
    return (int64_t{blockIdx.z} * panel.rows + top + i) * panel.stride + left + j;
  }
  static __device__ T& at(int i, int j) {
    extern __shared__ __align__(128) char values[];
    return reinterpret_cast<T*>(values)[i * kStride + j];
  }

  // make(i) for each row, in shared memory, so that no entry waits for a load.
  template <class F>
  __device__ __forceinline__ const auto& per_row(const F& make) const {
    __shared__ __align__(16) decltype(make(0)) made[kSide];
    if (half() == 0) made[own()] = make(min(own(), rows - 1));
    __syncthreads();
    return made;
  }

  // Calls body(EntryBatch) down this thread's half of its column, in whole warps.
  template <class Terms, class F>
  __device__ __forceinline__ void for_each_batch(const F& body) const {
    if (own() / kWarp * kWarp >= columns) return;
    EntryBatch<T, Terms> entries;
    entries.j = own();
    entries.y = row_fields()[kSide + own()].polar();
    const int end = min(rows, (half() + 1) * kHalfSide);
    const int valid_end = own() < columns ? end : 0;
    LF_KEEP_LOOP
    for (entries.i = half() * kHalfSide; entries.i < end; entries.i += kBatch) {
      bool any = false;
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        entries.valid[k] = entries.i + k < valid_end;
        entries.x[k] = row_fields()[entries.i + k].polar();
        const T scale = PairTerms<T>(entries.x[k], entries.y).scale;
        entries.terms[k] = Terms(entries.x[k], entries.y, scale - at(entries.i + k, own()));
        entries.recomputed[k] = entries.valid[k] & entries.terms[k].cancelled(scale, threshold);
        any |= entries.recomputed[k];
      }
      entries.any_recomputed = __any_sync(kAllLanes, any) != 0;
      if (entries.any_recomputed) recompute(entries);
      body(entries);
    }
  }

  // The 32 values of row i from column j on, which is a multiple of 32.
  static __device__ __forceinline__ void read_row(int i, int j, T (&out)[kWarp]) {
    struct alignas(16) Piece {
      T values[16 / sizeof(T)];
    };
    LF_UNROLL
    for (int k = 0; k < kWarp; ++k) {
      constexpr int kCount = sizeof(Piece) / sizeof(T);
      out[k] = reinterpret_cast<const Piece*>(&at(i, j))[k / kCount].values[k % kCount];
    }
  }

 private:
  // The fields of Polar that an ordinary entry needs.
  struct alignas(16) RowFields {
    T fields[kKeyHigh];
    T unscale;

    __device__ Polar<T> polar() const {
      Polar<T> out{};
      LF_UNROLL
      for (int k = 0; k < kKeyHigh; ++k) out.field[k] = fields[k];
      return out;
    }
  };

  // The rows', then the columns'. Those past the end repeat the last.
  static __device__ RowFields* row_fields() {
    __shared__ RowFields all[2 * kSide];
    return all;
  }

  __device__ __forceinline__ void load_row_fields() const {
    const auto load = [](const Operand<T>& operand, int64_t index) {
      const Polar<T> polar = operand.side.polar(index);
      RowFields loaded;
      LF_UNROLL
      for (int k = 0; k < kKeyHigh; ++k) loaded.fields[k] = polar.field[k];
      loaded.unscale = From == Products::kTensorCores ? operand.unscale[index] : 1;
      row_fields()[thread_index()] = loaded;
    };
    if (half() == 0) {
      load(operands.x, x_id(min(own(), rows - 1)));
    } else {
      load(operands.y, y_id(min(own(), columns - 1)));
    }
  }

  __device__ __forceinline__ void multiply() const {
#if __CUDA_ARCH__ >= 800
    const TensorProduct product(operands.halves, {x_id(0), rows},
                                {operands.x.side.total_rows + y_id(0), columns}, operands.dim,
                                &at(0, 0));
    product.for_each_pair([](int i, int j, float2 pair) {
      const float row_scale = row_fields()[i].unscale;
      reinterpret_cast<float2&>(at(i, j)) = {
          pair.x * row_scale * row_fields()[kSide + j].unscale,
          pair.y * row_scale * row_fields()[kSide + j + 1].unscale};
    });
#else
    __trap();
#endif
  }

  // Entries past the end repeat the last: with no branch between them, the loads overlap.
  __device__ __forceinline__ void read_panel() const {
    const T* const products = panel.products + in_panel(0, min(own(), columns - 1));
    LF_UNROLL_BY(16)
    for (int k = 0; k < kHalfSide; ++k) {
      const int i = half() * kHalfSide + k;
      at(i, own()) = __ldg(products + min(i, rows - 1) * panel.stride);
    }
  }

  __device__ __forceinline__ void write_panel() const {
    T* to = panel.products + in_panel(half() * kHalfSide, own());
    const int end = own() < columns ? min(rows, (half() + 1) * kHalfSide) : 0;
    LF_UNROLL_BY(8)
    for (int i = half() * kHalfSide; i < end; ++i, to += panel.stride) *to = at(i, own());
  }

  // A real loop, which keeps one copy of the rare code; so the arrays are indexed by selection.
  template <class Terms>
  __device__ __forceinline__ void recompute(EntryBatch<T, Terms>& entries) const {
    LF_KEEP_LOOP
    for (int next = 0; next < kBatch; ++next) {
      bool needed = false;
      bool flipped = false;
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        needed |= k == next && entries.recomputed[k];
        flipped |= k == next && entries.terms[k].flipped();
      }
      const T angular =
          exact_angular(operands, batch, row(entries.i + next), column(own()), needed, flipped);
      LF_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (k == next && needed) entries.terms[k].recompute(angular);
      }
    }
  }
};

}  // namespace lf::inline LF_TARGET

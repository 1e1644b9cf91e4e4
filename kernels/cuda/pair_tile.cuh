// One 64×64 tile of the pair engine on the GPU, in shared memory: its products, formed here or read
// from a cuBLAS panel, and their conversion to gaps.
#pragma once

#include <algorithm>

#include "kernels/cuda/pair_entries.cuh"

namespace lf::inline LF_TARGET {

inline constexpr int kTile = 64;
// The odd stride lets a thread walk a row or a column without bank conflicts.
inline constexpr int kTileStride = kTile + 1;

struct NoColumn {
  __device__ int64_t operator()(int /*row*/) const { return -1; }
};

template <class T>
struct TileEntry : Entry<T> {
  int i;
  int j;
};

template <class T>
struct Tile {
  static constexpr int kSquare = 4;
  static constexpr int kStageStride = kTile + kSquare;
  static constexpr int kStage = kStageDepth<T> * kStageStride;
  // Holds a stage of x and one of y until the products are known.
  using Values = T[std::max(kTile * kTileStride, 2 * kStage)];
  using Polars = Polar<T>[2 * kTile];  // the rows', then the columns'

  const PairOperands<T>& operands;
  const Panel<T>& panel;
  Values& values;
  Polars& polars;
  Curvature<T> curv;
  T threshold;
  int64_t batch;
  int64_t top;  // within the panel
  int64_t left;
  int rows;
  int columns;

  __device__ int64_t row(int i) const { return panel.first_row + top + i; }
  __device__ int64_t column(int j) const { return panel.first_column + left + j; }
  __device__ int64_t x_line(int i) const { return batch * operands.x.side.count + row(i); }
  __device__ int64_t y_line(int j) const { return batch * operands.y.side.count + column(j); }
  __device__ int64_t in_panel(int i, int j) const {
    return ((batch - panel.first_batch) * panel.rows + top + i) * panel.stride + left + j;
  }
  __device__ int64_t in_matrix(int i, int j) const {
    return x_line(i) * operands.y.side.count + column(j);
  }
  __device__ T get(int i, int j) const { return values[i * kTileStride + j]; }
  __device__ void set(int i, int j, T value) const { values[i * kTileStride + j] = value; }

  __device__ Polar<T> x_polar(int i) const { return polars[i]; }
  __device__ Polar<T> y_polar(int j) const { return polars[kTile + j]; }

  template <bool FromPanel>
  __device__ __forceinline__ void load() const {
    for_lines([&](int i) { polars[i] = operands.x.side.polar(x_line(i)); },
              [&](int j) { polars[kTile + j] = operands.y.side.polar(y_line(j)); });
    if constexpr (FromPanel) {
      read_panel();
    } else {
      multiply_operands();
    }
    __syncthreads();
  }

  // make(i) for each row, in shared memory, so that no entry waits for a load.
  template <class F>
  __device__ __forceinline__ const auto& per_row(const F& make) const {
    __shared__ decltype(make(0)) made[kTile];
    if (thread_index() < rows) made[thread_index()] = make(thread_index());
    __syncthreads();
    return made;
  }

  // Calls body(entry, terms, product) for each of this thread's entries. A warp takes half a row at
  // a time, with all of its lanes.
  template <class F>
  __device__ __forceinline__ void for_each_product(const F& body) const {
    TileEntry<T> entry;
    entry.j = thread_index() % kTile;
    entry.column = column(entry.j);
    entry.valid = entry.j < columns;
    entry.y = y_polar(entry.valid ? entry.j : 0);
    LF_KEEP_LOOP
    for (entry.i = thread_index() / kTile; entry.i < rows; entry.i += kBlock / kTile) {
      entry.row = row(entry.i);
      entry.x = x_polar(entry.i);
      body(entry, PairTerms<T>(entry.x, entry.y), entry.valid ? get(entry.i, entry.j) : T(0));
    }
  }

  // Calls body(entry) with each gap. forced(i) is the column of row i that must be redone, if any.
  template <class Forced, class F>
  __device__ __forceinline__ void for_each_entry(const Forced& forced, const F& body) const {
    for_each_product([&](TileEntry<T>& entry, const PairTerms<T>& terms, T product) {
      entries().set_gap(entry, terms, product, forced(entry.i) == entry.column);
      body(entry);
    });
  }

  __device__ Entries<T> entries() const { return {operands, curv.value, threshold, batch}; }

  // Once every entry is done.
  template <class OfRow, class OfColumn>
  __device__ __forceinline__ void for_each_line(const OfRow& of_row,
                                                const OfColumn& of_column) const {
    __syncthreads();
    for_lines(of_row, of_column);
  }

 private:
  // Threads 0..63 take a row each, and 64..127 a column each.
  template <class OfRow, class OfColumn>
  __device__ __forceinline__ void for_lines(const OfRow& of_row, const OfColumn& of_column) const {
    const int thread = thread_index();
    if (thread < rows) of_row(thread);
    if (thread >= kTile && thread - kTile < columns) of_column(thread - kTile);
  }

  // Rows past the end repeat the last: with no branch between them, the loads overlap.
  __device__ __forceinline__ void read_panel() const {
    constexpr int kRowsAtOnce = kBlock / kTile;
    const int j = thread_index() % kTile;
    if (j >= columns) return;
    const T* products = panel.products + in_panel(0, j);
    const int stride = static_cast<int>(panel.stride);
    const float* x_unscale = kSingle<T> ? operands.x.unscale + x_line(0) : nullptr;
    const T y_unscale = kSingle<T> ? operands.y.unscale[y_line(j)] : 1;
    LF_KEEP_LOOP
    for (int first = thread_index() / kTile; first < rows; first += kTile / 2) {
      LF_UNROLL
      for (int step = 0; step < kTile / 2; step += kRowsAtOnce) {
        const int i = first + step < rows ? first + step : rows - 1;
        set(first + step, j, products[i * stride] * (kSingle<T> ? x_unscale[i] : 1) * y_unscale);
      }
    }
  }

  // Each thread sums a 4×4 square. The next stage is fetched while this one is multiplied.
  __device__ __forceinline__ void multiply_operands() const {
    constexpr int kDepth = kStageDepth<T>;
    constexpr int kLinesAtOnce = kBlock / kDepth;
    constexpr int kFetches = kTile / kLinesAtOnce;

    const int own_k = thread_index() % kDepth;
    const int own_line = thread_index() / kDepth;
    const T* x_z = operands.x.z + x_line(own_line) * operands.stride + own_k;
    const T* y_z = operands.y.z + y_line(own_line) * operands.stride + own_k;
    T x_next[kFetches];
    T y_next[kFetches];
    const auto fetch = [&](int64_t first) {
      LF_UNROLL
      for (int f = 0; f < kFetches; ++f) {
        const bool inside = first + own_k < operands.dim;
        const int line = own_line + f * kLinesAtOnce;
        const int64_t at = f * (kLinesAtOnce * operands.stride) + first;
        x_next[f] = inside && line < rows ? x_z[at] : T(0);
        y_next[f] = inside && line < columns ? y_z[at] : T(0);
      }
    };

    const int i = thread_index() / (kTile / kSquare) * kSquare;
    const int j = thread_index() % (kTile / kSquare) * kSquare;
    T sums[kSquare * kSquare] = {};
    fetch(0);
    for (int64_t first = 0; first < operands.dim; first += kDepth) {
      LF_UNROLL
      for (int f = 0; f < kFetches; ++f) {
        values[own_k * kStageStride + own_line + f * kLinesAtOnce] = x_next[f];
        values[kStage + own_k * kStageStride + own_line + f * kLinesAtOnce] = y_next[f];
      }
      __syncthreads();
      fetch(first + kDepth);
      if (i < rows && j < columns) {
        T run[kSquare * kSquare] = {};
        const int depth = static_cast<int>(least(kDepth, operands.dim - first));
        for (int k = 0; k < depth; ++k) {
          T x[kSquare];
          T y[kSquare];
          LF_UNROLL
          for (int a = 0; a < kSquare; ++a) {
            x[a] = values[k * kStageStride + i + a];
            y[a] = values[kStage + k * kStageStride + j + a];
          }
          LF_UNROLL
          for (int a = 0; a < kSquare * kSquare; ++a) {
            run[a] = fma(x[a / kSquare], y[a % kSquare], run[a]);
          }
        }
        LF_UNROLL
        for (int a = 0; a < kSquare * kSquare; ++a) sums[a] += run[a];
      }
      __syncthreads();
    }
    LF_UNROLL
    for (int a = 0; a < kSquare * kSquare; ++a) set(i + a / kSquare, j + a % kSquare, sums[a]);
  }
};

}  // namespace lf::inline LF_TARGET

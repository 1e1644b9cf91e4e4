// A block's rows of one tensor, as floats in shared memory. Rows of D+1 elements are not aligned,
// but a block's worth of them is, so they move to and from global memory in quads: four elements in
// one access.
#pragma once

#include "kernels/cuda/common/collectives.cuh"
#include "kernels/cuda/common/halves.cuh"

namespace lf::inline LF_TARGET {

inline constexpr int kTileThreads = 128;
inline constexpr int kQuad = 4;

// Where a tile's rows lie. Each ends at a multiple of the pitch.
struct TileLayout {
  static constexpr int kFractionBits = 20;

  int columns;  // the time column included
  int pitch;
  int swizzle;     // the bits of an index that `place` changes
  int reciprocal;  // of the quads in a row, in fixed point
  bool dense;      // the tile is a copy of one aligned stretch of global memory

  static TileLayout of(int columns, bool dense) {
    const int quads = static_cast<int>(ceil_div(columns, kQuad));
    const int pitch = dense ? columns : quads * kQuad;
    // Rows of an even number of quads would otherwise start in the same few banks.
    return {.columns = columns,
            .pitch = pitch,
            .swizzle = pitch % (2 * kQuad) == 0 ? 7 * kQuad : 0,
            .reciprocal = static_cast<int>(ceil_div(1 << kFractionBits, quads)),
            .dense = dense};
  }

  // Permutes the eight quads of each 128 bytes, in a pattern that repeats every 1,024.
  __device__ int place(int index) const { return index ^ (index >> 3 & swizzle); }
  __device__ bool has_aligned_rows() const { return pitch % kQuad == 0; }
};

LF_FN bool starts_quad(const void* data, Format format) {
  return (reinterpret_cast<std::uintptr_t>(data) & (kQuad * bytes_of<float>(format) - 1)) == 0;
}

// Each thread moves up to `Quads` quads.
template <int Quads>
class RowTile {
  static constexpr int kStep = kTileThreads * kQuad;

 public:
  using Fetched = float4[Quads];

  __device__ static float* cells() {
    __shared__ float4 quads[Quads * kTileThreads];
    return &quads[0].x;
  }
  __device__ static float4& quad_at(int place) {
    return *reinterpret_cast<float4*>(cells() + place);
  }

  // Starts to load the whole quads among `size` elements from `offset` on.
  __device__ __forceinline__ static void fetch(const Source& rows, int64_t offset, int size,
                                               Fetched& fetched) {
    if (rows.format == Format::kNative) {
      const auto* from = static_cast<const float*>(rows.data) + offset + own_quad();
      for_own_quads(size, [&](int k) { fetch_quad(from + k * kStep, fetched[k]); });
    } else {
      const auto* from = static_cast<const std::uint16_t*>(rows.data) + offset + own_quad();
      for_own_quads(size, [&](int k) { fetch_quad(from + k * kStep, fetched[k]); });
    }
  }

  // Finishes what `fetch` started. Only the last tile can end within a quad.
  __device__ __forceinline__ static void fill(const Source& rows, const TileLayout& layout,
                                              int64_t offset, int size, const Fetched& fetched) {
    const int place = layout.place(own_quad());
    with_format<float, true>(rows.data, rows.format, [&]<class U>(const U*) {
      for_own_quads(size, [&](int k) { quad_at(place + k * kStep) = widened_quad<U>(fetched[k]); });
    });
    if (const int at = (size & -kQuad) + thread_index(); at < size)
      cells()[layout.place(at)] = Cells<float, true>(rows, offset)[at];
  }

  // Fills the tile with rows that lie anywhere: ends[r] is the offset just past row r.
  __device__ __forceinline__ static void gather(const Source& rows, const TileLayout& layout,
                                                int size, const int64_t* ends, Fetched& fetched) {
    const Cells<float, true> source(rows, 0);
    source.with_fetch([&](const auto& fetch) {
      for_own_quads(size, [&](int k) {
        const int first = own_quad() + k * kStep;
        const int row = first / kQuad * layout.reciprocal >> TileLayout::kFractionBits;
        const int from_end = first - (row + 1) * layout.pitch;
        const int64_t offset = ends[row] + from_end;
        const auto guarded = [&](int at) {
          return from_end + layout.columns >= -at ? fetch(offset + at) : 0;
        };
        fetched[k] = {guarded(0), guarded(1), guarded(2), fetch(offset + 3)};
      });
    });
    source.with_widen([&](const auto& widen) {
      for_own_quads(size, [&](int k) {
        const float4 bits = fetched[k];
        fetched[k] = {widen(bits.x), widen(bits.y), widen(bits.z), widen(bits.w)};
      });
    });
    const int place = layout.place(own_quad());
    for_own_quads(size, [&](int k) { quad_at(place + k * kStep) = fetched[k]; });
  }

  // Writes the first `size` cells to `out`, from `offset` on, which is a whole number of quads.
  __device__ __forceinline__ static void drain(const Destination& out, const TileLayout& layout,
                                               int64_t offset, int size) {
    const int in_quads = starts_quad(out.data, out.format) ? size & -kQuad : 0;
    const int place = layout.place(own_quad());
    with_format<float, true>(out.data, out.format, [&](auto* to) {
      to += offset;
      for_own_quads(in_quads, [&](int k) {
        store_quad(quad_at(place + k * kStep), to + own_quad() + k * kStep);
      });
      LF_KEEP_LOOP
      for (int at = in_quads + thread_index(); at < size; at += kTileThreads)
        store_rounded(cells()[layout.place(at)], to + at);
    });
  }

 private:
  __device__ static int own_quad() { return thread_index() * kQuad; }

  template <class F>
  __device__ __forceinline__ static void for_own_quads(int size, const F& body) {
    const int remaining = size - own_quad();
    LF_UNROLL
    for (int k = 0; k < Quads; ++k) {
      if (k * kStep + kQuad > remaining) break;
      body(k);
    }
  }
};

}  // namespace lf::inline LF_TARGET

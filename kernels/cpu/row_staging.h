// Finds a block's rows for the row engine. Those in 16 bits, or stored by columns, pass through a
// copy that stays in cache.
#pragma once

#include <memory>

#include "kernels/cpu/halves.h"

namespace lf::inline LF_TARGET {

// Where a block's rows lie on the grid.
struct Places {
  int64_t outer;
  int64_t inner;
  int64_t wrap;  // the grid's inner size
  int count;

  bool is_one_run() const { return inner + count <= wrap; }
  void advance() {
    for (inner += count; inner >= wrap; inner -= wrap) ++outer;
  }

  // Calls body(row, its offset) for each row.
  template <class F>
  [[gnu::always_inline]] void for_each(const Source& rows, const F& body) const {
    Places at{outer, inner, wrap, 1};
    for (int row = 0; row < count; ++row, at.advance())
      body(row, offset_of(rows, at.outer, at.inner));
  }
};

// A block's part of an output, and the staging area that it may use.
struct Span {
  Destination out;
  int64_t first;
  int64_t count;
  int area;
};

template <class T>
class Staging {
  using V = Vec<Exact<T>>;
  static constexpr int kLanes = V::kLanes;

 public:
  Staging(int64_t area_size, int areas) : area_size_(area_size), areas_(areas) {}

  // Points `to` at each row's first space component. The spare lanes repeat the first row.
  [[gnu::noinline]] void locate(const Source& rows, const Places& places, int64_t dim,
                                int time_column, int area, const T** to) {
    const int64_t start = offset_of(rows, places.outer, places.inner);
    const auto evenly = [&](const T* first, int64_t stride) {
      if (places.count < kLanes) {
        for (int row = 0; row < kLanes; ++row)
          to[row] = first + (row < places.count ? row : 0) * stride;
        return;
      }
      LF_UNROLL
      for (int row = 0; row < kLanes; ++row) to[row] = first + row * stride;
    };
    if (rows.format == Format::kNative && rows.element_stride == 1) {
      const T* data = static_cast<const T*>(rows.data);
      if (places.is_one_run()) return evenly(data + start, rows.inner_stride);
      evenly(data + start, 0);
      places.for_each(rows, [=](int row, int64_t offset) { to[row] = data + offset; });
      return;
    }
    const int64_t width = dim + time_column;
    T* const copy = at(area);
    with_format<T, kConvertsHalves>(rows.data, rows.format, [&](const auto* data) {
      data -= time_column * rows.element_stride;
      if (rows.element_stride != 1) {
        copy_columns(data + start, rows.element_stride, places.count, width, copy);
      } else if (places.is_one_run() && rows.inner_stride == width) {
        convert<T>(data + start, copy, places.count * width);
      } else {
        places.for_each(rows, [&](int row, int64_t offset) {
          convert<T>(data + offset, copy + row * width, width);
        });
      }
    });
    evenly(copy + time_column, width);
  }

  [[gnu::noinline]] V one_per_row(const Source& values, const Places& places) const {
    V lanes = 0;
    with_format<T, kConvertsHalves>(values.data, values.format, [&]<class U>(const U* data) {
      if (places.is_one_run() && values.inner_stride == 1) {
        lanes = load_stored<V>(data + offset_of(values, places.outer, places.inner), places.count);
        return;
      }
      U gathered[kLanes] = {};
      places.for_each(values, [&](int row, int64_t offset) { gathered[row] = data[offset]; });
      lanes = load_stored<V>(gathered);
    });
    return lanes;
  }

  // Where to write a span, which is finished by `close`.
  T* open(const Span& span) {
    return span.out.format == Format::kNative ? static_cast<T*>(span.out.data) + span.first
                                              : at(span.area);
  }
  void close(const Span& span) {
    if (span.out.format != Format::kNative) round_out(span);
  }

 private:
  [[gnu::noinline]] T* at(int area) {
    if (!memory_) memory_.reset(new T[area_size_ * areas_]);
    return memory_.get() + area * area_size_;
  }

  [[gnu::noinline]] void round_out(const Span& span) {
    with_format<T, kConvertsHalves>(span.out.data, span.out.format, [&](auto* data) {
      convert<T>(at(span.area), data + span.first, span.count);
    });
  }

  template <class U>
  [[gnu::noinline, gnu::flatten]] static void copy_columns(const U* from, int64_t stride, int rows,
                                                           int64_t width, T* to) {
    for (int64_t first = 0; first < width; first += kLanes) {
      const int lanes = static_cast<int>(least(kLanes, width - first));
      const auto column = [=](int k) {
        const U* cells = from + (first + (k < lanes ? k : 0)) * stride;
        // Each column is a stream of its own: too many for the hardware's prefetcher.
        __builtin_prefetch(cells + 128 / sizeof(U));
        return load_stored<V>(cells, rows);
      };
      transpose_square<Exact<T>>(
          column, rows, [=](int row, V value) { value.store(to + row * width + first, lanes); });
    }
  }

  int64_t area_size_;
  int areas_;
  std::unique_ptr<T[]> memory_;
};

}  // namespace lf::inline LF_TARGET

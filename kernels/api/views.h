// Tensors as the kernels see them: pointers and strides, counted in elements.
#pragma once

#include "kernels/api/context.h"

namespace lf {

// Rows of shape (outer, inner, width). A stride of 0 broadcasts; a row's elements are adjacent.
template <class T>
struct Strided {
  const T* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;
};

// A constant, or (when `data` is set) values in device memory.
template <class T>
struct Scalar : Strided<T> {
  T constant = 0;
};

// kNative is the type computed in. The others go only to a float kernel that `reads_halves`.
enum class Format { kNative, kFloat16, kBfloat16 };

struct Source : Strided<void> {
  Format format = Format::kNative;
};

// Contiguous; null if it is not needed.
struct Destination {
  void* data = nullptr;
  Format format = Format::kNative;
};

// A copy from (batch, rows, columns) to (batch, columns, rows).
struct Transpose {
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  Source from;
  void* to = nullptr;  // contiguous, in the same format
};

}  // namespace lf

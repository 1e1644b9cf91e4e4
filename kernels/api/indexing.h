// Addressing and allocation over the structs of views.h.
#pragma once

#include <cmath>
#include <concepts>
#include <type_traits>

#include "kernels/api/views.h"
#include "kernels/target.h"

namespace lf::inline LF_TARGET {

LF_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LF_FN int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <std::integral A, std::integral B>
LF_FN std::common_type_t<A, B> min(A a, B b) {
  return a < b ? a : b;
}
template <std::integral A, std::integral B>
LF_FN std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}

template <class T>
LF_FN const T* row_at(const Strided<T>& rows, int64_t outer, int64_t inner) {
  return rows.data + outer * rows.outer_stride + inner * rows.inner_stride;
}

template <class T>
LF_FN Source as_source(const Strided<T>& rows) {
  return {{rows.data, rows.outer_stride, rows.inner_stride}};
}

// The bits of the two 16-bit formats.
enum class Float16 : std::uint16_t {};
enum class Bfloat16 : std::uint16_t {};

// Calls body(data), with `data` as a pointer to what `format` holds in a problem of type T.
template <class T, bool Halves, class Void, class F>
LF_FN void with_format(Void* data, Format format, const F& body) {
  constexpr bool kReads = std::is_const_v<Void>;
  if constexpr (Halves && sizeof(T) == 4) {
    if (format == Format::kFloat16)
      return body(static_cast<std::conditional_t<kReads, const Float16, Float16>*>(data));
    if (format == Format::kBfloat16)
      return body(static_cast<std::conditional_t<kReads, const Bfloat16, Bfloat16>*>(data));
  }
  body(static_cast<std::conditional_t<kReads, const T, T>*>(data));
}

template <class T>
LF_FN int64_t bytes_of(Format format) {
  return format == Format::kNative ? sizeof(T) : sizeof(Float16);
}

LF_FN int64_t offset_of(const Source& rows, int64_t outer, int64_t inner) {
  return outer * rows.outer_stride + inner * rows.inner_stride;
}

template <class T>
LF_FN T value_at(const Scalar<T>& scalar, int64_t outer = 0, int64_t inner = 0) {
  return scalar.data ? *row_at(scalar, outer, inner) : scalar.constant;
}

// A device cannot raise, so a bad curvature or temperature turns the results into NaN.
template <class T>
LF_FN T positive_value(const Scalar<T>& scalar) {
  const T value = value_at(scalar);
  return value > 0 && value < T(INFINITY) ? value : T(NAN);
}

template <class U>
U* allocate(Context& context, int64_t count) {
  return static_cast<U*>(context.allocate(count * sizeof(U)));
}

}  // namespace lf::inline LF_TARGET

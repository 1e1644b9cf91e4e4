// Addressing and allocation over the structs of backend.h.
#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/backend.h"
#include "kernels/target.h"

namespace lf::inline LF_TARGET {

LF_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LF_FN int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
LF_FN int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
LF_FN int64_t most(int64_t a, int64_t b) { return a < b ? b : a; }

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

// A label out of range has made the loss NaN already, and only has to stay within the table.
LF_FN int64_t class_of(const Labels& problem, int64_t row) {
  return most(0, least(problem.labels[row], problem.classes - 1));
}

template <class T>
LF_FN T value_of(const Factor<T>& factor) {
  return factor.weight * *factor.total + (factor.own ? *factor.own : T(0));
}

// Each row's upstream, when it comes as that of their mean.
template <class T>
LF_FN T share_of_mean(const RowProblem<T>& problem, const RowGradients<T>& grads) {
  return value_of(grads.of_mean) / T(problem.outer * problem.inner);
}

template <class U>
U* allocate(Context& context, int64_t count) {
  return static_cast<U*>(context.allocate(count * sizeof(U)));
}

}  // namespace lf::inline LF_TARGET

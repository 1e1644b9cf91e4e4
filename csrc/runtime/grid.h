// How a tensor's dimensions collapse into the two strides that a kernel takes.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace lf {

// Leading dimensions, seen by a kernel as two: those before `split` and the rest.
struct Grid {
  at::IntArrayRef shape;
  std::size_t split = 0;

  int64_t outer() const { return c10::multiply_integers(shape.slice(0, split)); }
  int64_t inner() const { return c10::multiply_integers(shape.slice(split)); }
  // The two strides of `tensor` broadcast over the grid, if two are enough. The tensor has
  // `trailing` more dimensions.
  std::optional<std::pair<int64_t, int64_t>> strides(const at::Tensor& tensor,
                                                     int64_t trailing) const;
};

inline at::DimVector with_trailing(at::IntArrayRef lead, at::IntArrayRef trailing) {
  at::DimVector sizes(lead);
  sizes.append(trailing.begin(), trailing.end());
  return sizes;
}

}  // namespace lf

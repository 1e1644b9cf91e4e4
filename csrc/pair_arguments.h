// What the pair operators share: x and y are tensors 0 and 1, curvature is scalar 0, and
// `space_only` is setting 0.
#pragma once

#include <algorithm>

#include "csrc/launch.h"

namespace lf {

Signature pair_signature(std::string name, std::size_t settings);

// Checks x and y, and returns the batch dimensions followed by x's rows.
c10::SymDimVector describe_rows(const Arguments& arguments);

// (cosh δ − 1)/κ, the distance and the exterior angle for every pair, from PyTorch ops in float64.
at::Tensor composite_gaps(const Arguments& arguments);
at::Tensor composite_distances(const Arguments& arguments);
// At each row of tensor `parents`, towards each row of the other.
at::Tensor composite_angles(const Arguments& arguments, int parents);

// Those three take an element that is not finite as 0, since its row's NaN would reach the other
// side's gradient even from entries that nothing uses. `spoil` then makes results NaN `where` they
// depend on such a row, and their gradients too, unless these are 0.
at::Tensor spoilt_rows(const Arguments& arguments, std::size_t side);
at::Tensor spoilt_entries(const Arguments& arguments);
at::Tensor spoil(const at::Tensor& values, const at::Tensor& where);

// Adds `rows` into a table of `count` rows at `indices`, in a fixed order.
at::Tensor scatter_rows(const at::Tensor& rows, const at::Tensor& indices, int64_t count);

// A pair problem as the kernels see it.
class PairLayout {
 public:
  // With `may_fold`, batch entries that share y become one, so y is prepared once.
  PairLayout(Launch& launch, bool may_fold);

  bool empty() const { return std::ranges::count(x_shape_, 0) > 0 || y_shape_.back() == 0; }
  Grid x_grid() const { return {x_shape_, folded_ ? 0 : x_shape_.size() - 1}; }

  // Of x (0) or y (1), broadcast as the kernels write its gradient.
  at::DimVector shape(int side) const {
    return with_trailing(side == 0 ? x_shape_ : y_shape_, width_);
  }

  template <class T>
  PairProblem<T> problem() const {
    const Arguments& arguments = launch_.arguments;
    const int time = arguments.setting(0) == 0;
    return {x_grid().outer(),
            x_grid().inner(),
            y_shape_.back(),
            width_ - time,
            launch_.strided<T>(arguments.tensor(0), x_grid(), time),
            launch_.strided<T>(arguments.tensor(1), {y_shape_, y_shape_.size() - 1}, time),
            launch_.scalar<T>(0)};
  }

  template <class T>
  PairGradients<T> gradients(Tensors& out) const {
    const Arguments& arguments = launch_.arguments;
    return {arguments.setting(0) != 0, launch_.gradient<T>(out, 0, shape(0)),
            launch_.gradient<T>(out, 1, shape(1)),
            launch_.gradient<T>(out, arguments.scalar_input(0), {}),
            launch_.gradient<T>(out, arguments.scalar_input(1), {})};
  }

 private:
  Launch& launch_;
  at::DimVector x_shape_;
  at::DimVector y_shape_;
  int64_t width_;
  bool folded_;
};

}  // namespace lf

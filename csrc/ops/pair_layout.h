// What the pair operators share: x and y are their first inputs, and `curv` their first scalar.
#pragma once

#include <algorithm>

#include "csrc/composite/composites.h"
#include "csrc/runtime/launch.h"

namespace lf {

enum PairInput : std::size_t { kX, kY };

inline std::size_t curv_input(const Arguments& arguments) {
  return arguments.call.op->inputs.size() - arguments.call.op->scalar_count;
}

// Checks x and y, and returns the batch dimensions followed by x's rows.
c10::SymDimVector describe_rows(const Arguments& arguments);

composite::Pairs composite_pairs(const Arguments& arguments);
// From the pairwise_dist op, whose own derivatives take little memory.
at::Tensor fused_distances(const composite::Pairs& pairs);

// A range of rows, for a Term.
struct Rows {
  int64_t first;
  int64_t count;

  at::Tensor of(const at::Tensor& tensor, int64_t dim) const {
    return tensor.narrow(dim, first, count);
  }
};
std::vector<Rows> cut(int64_t count, int64_t each);
// For terms that hold all entries of their rows, which are those of `side`.
std::vector<Rows> strips(const Arguments& arguments, PairInput side = kX);

// A pair problem as the kernels see it.
class PairLayout {
 public:
  // With `may_fold`, batch entries that share y become one, so y is prepared once.
  PairLayout(Launch& launch, bool may_fold);

  bool empty() const { return std::ranges::count(x_shape_, 0) > 0 || y_shape_.back() == 0; }
  Grid x_grid() const { return {x_shape_, folded_ ? 0 : x_shape_.size() - 1}; }

  // Of x or y, broadcast as the kernels write its gradient.
  at::DimVector shape(std::size_t side) const {
    return with_trailing(side == kX ? x_shape_ : y_shape_, width_);
  }

  template <class T>
  PairProblem<T> problem() const {
    const Arguments& arguments = launch_.arguments;
    const int time = !arguments.flag("space_only");
    return {.batch = x_grid().outer(),
            .n = x_grid().inner(),
            .m = y_shape_.back(),
            .dim = width_ - time,
            .x = launch_.strided<T>(arguments.tensor(kX), x_grid(), time),
            .y = launch_.strided<T>(arguments.tensor(kY), {y_shape_, y_shape_.size() - 1}, time),
            .curv = launch_.scalar<T>(curv_input(arguments))};
  }

  // Allocates those of x, y and curv that are needed.
  template <class T>
  PairGradients<T> gradients(Tensors& grads) const {
    return {.space_only = launch_.arguments.flag("space_only"),
            .x = launch_.grad<T>(grads, kX, shape(kX)),
            .y = launch_.grad<T>(grads, kY, shape(kY)),
            .curv = launch_.grad<T>(grads, curv_input(launch_.arguments), {})};
  }

 private:
  Launch& launch_;
  at::DimVector x_shape_;
  at::DimVector y_shape_;
  int64_t width_;
  bool folded_;
};

}  // namespace lf

#include "csrc/pair_arguments.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include "csrc/wide.h"
#include "kernels/math/special.h"

namespace lf {
namespace {

// The same quantity for the rows of x and of y.
struct Both {
  at::Tensor x;
  at::Tensor y;

  template <class F>
  Both map(const F& f) const {
    return {f(x), f(y)};
  }
  Both operator-(const Both& other) const { return {x - other.x, y - other.y}; }
  Both rounded(double grid) const {
    return map([grid](const at::Tensor& value) { return (value.detach() / grid).round() * grid; });
  }
};

// (a.x_i − a.y_j)·(b.x_i − b.y_j) for every i and j.
at::Tensor difference_products(const Both& a, const Both& b) {
  return (a.x * b.x).sum(-1, true) + (a.y * b.y).sum(-1, true).mT() - a.x.matmul(b.y.mT()) -
         b.x.matmul(a.y.mT());
}

// ‖x_i − y_j‖²/2 for vectors no longer than 1. Even float64 cancels here for close pairs far out,
// and a composite cannot pick entries to redo, so the vectors are cut into parts on grids so coarse
// that the products which cancel are exact.
at::Tensor half_squared_distances(const Both& vectors) {
  // Centring spares the gradients the same cancellation.
  const at::Tensor centre = vectors.y.detach().nanmean(-2, true).nan_to_num(0, 0, 0);
  const Both whole = vectors - Both{centre, centre}.rounded(0x1p-20);
  const Both high = whole.rounded(0x1p-20);
  const Both middle = (whole - high).rounded(0x1p-40);
  const Both low = whole - high - middle;
  const Both midway = whole - low.map([](const at::Tensor& part) { return part / 2; });
  const at::Tensor sum = difference_products(high, high) / 2 + difference_products(high, middle) +
                         difference_products(middle, middle) / 2 + difference_products(low, midway);
  // Equal vectors leave only the last term's rounding, which must come out as 0.
  const c10::SymInt width = vectors.x.sym_size(-1);
  return sum - at::where(sum * 0x1p93 < width * width, sum.detach(), 0.0);
}

// The space components, on the hyperboloid of curvature 1. See `spoil`.
Both unit_curvature_rows(const Arguments& arguments) {
  const at::Tensor scale = arguments.wide_scalar(0).sqrt();
  return Both{arguments.tensor(0), arguments.tensor(1)}.map([&](const at::Tensor& rows) {
    return wide_space(rows, arguments.setting(0) == 0).nan_to_num(0, 0, 0) * scale;
  });
}

at::Tensor length(const at::Tensor& rows) {
  return root(Wide(rows.square().sum(-1, true))).tensor();
}

}  // namespace

Signature pair_signature(std::string name, std::size_t settings) {
  return {std::move(name),
          {{"x", Role::kValues}, {"y", Role::kValues}},
          {{"curv", Role::kPositive}},
          settings};
}

c10::SymDimVector describe_rows(const Arguments& arguments) {
  c10::SymDimVector shape;
  for (std::size_t k = 0; k < 2; ++k) {
    arguments.space_dim(k, arguments.setting(0) == 0, 2);
    arguments.broadcast(shape, arguments.name(k), arguments.tensor(k), 2);
  }
  shape.push_back(arguments.tensor(0).sym_size(-2));
  return shape;
}

at::Tensor spoilt_rows(const Arguments& arguments, std::size_t side) {
  return ~arguments.tensor(side).detach().slice(-1, arguments.setting(0) == 0).isfinite().all(-1);
}

at::Tensor spoilt_entries(const Arguments& arguments) {
  return spoilt_rows(arguments, 0).unsqueeze(-1) | spoilt_rows(arguments, 1).unsqueeze(-2);
}

at::Tensor spoil(const at::Tensor& values, const at::Tensor& where) {
  // These factors take any gradient but 0 to infinity. A factor of NaN would also spoil a 0.
  const at::Tensor factor = where.to(at::kDouble) * 1e300 + 1;
  return (values * factor * factor * factor) + at::where(where, NAN, 0.0);
}

// With a leading 1 on each row, cosh δ − 1 = ‖X‖‖Y‖ − X·Y.
at::Tensor composite_gaps(const Arguments& arguments) {
  const Both lifted = unit_curvature_rows(arguments).map([](const at::Tensor& rows) {
    return at::constant_pad_nd(rows, {1, 0}, 1.0);
  });
  const Both lengths = lifted.map(length);
  const at::Tensor apart = half_squared_distances({lifted.x / lengths.x, lifted.y / lengths.y});
  const at::Tensor scale = lengths.x * lengths.y.mT();
  // Past radius 21 a close pair cannot be resolved. That gives NaN, not a guess.
  return at::where((scale > 1e18) & (apart < 1e-17), NAN, apart) * scale / arguments.wide_scalar(0);
}

// As AngleTerms in kernels/math/polar.h.
at::Tensor composite_angles(const Arguments& arguments, int parents) {
  Both rows = unit_curvature_rows(arguments);
  if (parents == 1) std::swap(rows.x, rows.y);
  const Both norms = rows.map(length);
  const Both safe =
      norms.map([](const at::Tensor& norm) { return at::where(norm == 0, 1.0, norm); });
  const Both directions{rows.x / safe.x, rows.y / safe.y};
  const at::Tensor apart = half_squared_distances(directions);
  const at::Tensor together = half_squared_distances({directions.x, -directions.y});
  const at::Tensor y_norm = norms.y.mT();
  const at::Tensor outward =
      (y_norm.asinh() - norms.x.asinh()).sinh() - (1 + norms.x.square()).sqrt() * y_norm * apart;
  const at::Tensor sideways = y_norm * root(Wide(apart * together)).tensor();
  const at::Tensor undefined = (norms.x == 0) | (sideways + outward.abs() == 0);
  return (sideways * ~undefined).atan2(at::where(undefined, 1.0, outward));
}

at::Tensor composite_distances(const Arguments& arguments) {
  return root(squared_distance_of_gap(Wide(composite_gaps(arguments)),
                                      Wide(arguments.wide_scalar(0))))
      .tensor();
}

at::Tensor scatter_rows(const at::Tensor& rows, const at::Tensor& indices, int64_t count) {
  at::Tensor table = at::zeros({count, rows.size(-1)}, rows.options());
  // Each of these uses atomics on the other's device.
  return rows.is_cpu() ? table.index_add_(0, indices, rows)
                       : table.index_put_({indices}, rows, true);
}

PairLayout::PairLayout(Launch& launch, bool may_fold)
    : launch_(launch), width_(launch.arguments.tensor(0).size(-1)) {
  const at::Tensor& y = launch.arguments.tensor(1);
  const c10::SymDimVector shape = describe_rows(launch.arguments);
  x_shape_ = at::DimVector(C10_AS_INTARRAYREF_SLOW(c10::SymIntArrayRef(shape)));
  folded_ = may_fold && y.numel() == y.size(-2) * width_;
  y_shape_ = folded_ ? at::DimVector(y.dim() - 1, 1) : x_shape_;
  y_shape_.back() = y.size(-2);
  for (const int side : {0, 1}) launch.require_addressable(this->shape(side));
}

}  // namespace lf

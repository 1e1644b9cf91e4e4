// The composites of the pair ops.
#include <ATen/ops/constant_pad_nd.h>

#include "csrc/composite/composites.h"
#include "csrc/composite/tensor_number.h"
#include "kernels/math/scalar/special.h"

namespace lf::composite {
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

Both at_unit_curvature(const Both& rows, const at::Tensor& curv) {
  return rows.map([scale = curv.sqrt()](const at::Tensor& side) { return side * scale; });
}

at::Tensor nan_where(const at::Tensor& values, const at::Tensor& bad) {
  // These factors take any gradient but 0 to infinity. A factor of NaN would also spoil a 0.
  const at::Tensor factor =
      (bad.to(at::kDouble) * 1e30).pow(10) + 1;  // ONNX keeps constants in float32
  return (values * factor * factor * factor) + at::where(bad, NAN, 0.0);
}

at::Tensor length(const at::Tensor& rows) {
  return safe_sqrt(TensorNumber(rows.square().sum(-1, true))).tensor();
}

}  // namespace

Pairs::Pairs(const at::Tensor& x_rows, const at::Tensor& y_rows, at::Tensor curvature,
             bool space_only)
    : x(space_f64(x_rows, !space_only)),
      y(space_f64(y_rows, !space_only)),
      curv(std::move(curvature)),
      x_is_bad(~x.detach().isfinite().all(-1)),
      y_is_bad(~y.detach().isfinite().all(-1)) {
  for (at::Tensor* rows : {&x, &y}) *rows = rows->nan_to_num(0, 0, 0);
}

Pairs Pairs::swapped() const {
  Pairs out = *this;
  std::swap(out.x, out.y);
  std::swap(out.x_is_bad, out.y_is_bad);
  return out;
}

at::Tensor Pairs::with_nans(const at::Tensor& entries) const {
  return nan_where(entries, x_is_bad.unsqueeze(-1) | y_is_bad.unsqueeze(-2));
}

at::Tensor Pairs::cross_entropy(const at::Tensor& logits, const Targets& targets,
                                double smoothing) const {
  const at::Tensor counts = targets.match_counts();
  const at::Tensor counted = counts.to(at::kBool);
  at::Tensor log_p;
  at::Tensor mean;
  at::Tensor bad;
  if (targets.excluded.defined()) {
    // An ignored row may have no entry left, and its NaN would reach the gradients.
    const at::Tensor excluded = targets.excluded & counted.unsqueeze(-1);
    log_p = at::where(excluded, 0.0, at::where(excluded, -INFINITY, logits).log_softmax(-1));
    mean = log_p.sum(-1) / (~excluded).sum(-1);
    bad = x_is_bad | (y_is_bad.unsqueeze(-2) & ~excluded).any(-1);
  } else {
    log_p = logits.log_softmax(-1);
    mean = log_p.mean(-1);
    bad = x_is_bad | y_is_bad.any(-1, true);
  }
  at::Tensor at_target;
  if (targets.matches.defined()) {
    at_target = at::where(targets.matches, log_p, 0.0).sum(-1) / counts.clamp_min(1);
  } else if (logits.sym_size(-1) == 0) {
    at_target = log_p.sum(-1);
  } else {
    const at::Tensor columns = targets.columns.clamp(0, logits.sym_size(-1) - 1);
    at_target = log_p.gather(-1, columns.unsqueeze(-1)).squeeze(-1);
    bad = bad | (targets.columns >= logits.sym_size(-1));
  }
  return at::where(counted, nan_where((smoothing - 1) * at_target - smoothing * mean, bad), 0.0);
}

// With a leading 1 on each row, cosh δ − 1 = ‖X‖‖Y‖ − X·Y.
at::Tensor Pairs::gaps() const {
  const Both lifted = at_unit_curvature({x, y}, curv).map([](const at::Tensor& rows) {
    return at::constant_pad_nd(rows, {1, 0}, 1.0);
  });
  const Both lengths = lifted.map(length);
  const at::Tensor apart = half_squared_distances({lifted.x / lengths.x, lifted.y / lengths.y});
  const at::Tensor scale = lengths.x * lengths.y.mT();
  // Past radius 21 a close pair cannot be resolved. That gives NaN, not a guess.
  return at::where((scale > 1e18) & (apart < 1e-17), NAN, apart) * scale / curv;
}

// As AngleTerms in kernels/math/pair/angle.h.
at::Tensor Pairs::angles_at_y() const {
  const Both rows = at_unit_curvature({y, x}, curv);
  const Both norms = rows.map(length);
  const Both safe =
      norms.map([](const at::Tensor& norm) { return at::where(norm == 0, 1.0, norm); });
  const Both directions{rows.x / safe.x, rows.y / safe.y};
  const at::Tensor apart = half_squared_distances(directions);
  const at::Tensor together = half_squared_distances({directions.x, -directions.y});
  const at::Tensor y_norm = norms.y.mT();
  const at::Tensor outward =
      (y_norm.asinh() - norms.x.asinh()).sinh() - (1 + norms.x.square()).sqrt() * y_norm * apart;
  const at::Tensor sideways = y_norm * safe_sqrt(TensorNumber(apart * together)).tensor();
  const at::Tensor undefined = (norms.x == 0) | (sideways + outward.abs() == 0);
  return (sideways * ~undefined).atan2(at::where(undefined, 1.0, outward)).mT();
}

at::Tensor Pairs::distances() const {
  return safe_sqrt(squared_distance_of_gap(TensorNumber(gaps()), TensorNumber(curv))).tensor();
}

}  // namespace lf::composite

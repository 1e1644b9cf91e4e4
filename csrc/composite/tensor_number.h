// A float64 tensor as a number type for kernels/math, which turns each formula into ATen ops.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <utility>

#include "kernels/math/scalar/number.h"

namespace lf {

// Constants stay on the host, and the zeros and ones that formulas are full of cost no op.
class TensorNumber {
 public:
  using Precision = double;

  TensorNumber(double constant = 0) : constant_(constant) {}
  explicit TensorNumber(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  // A constant becomes a 0-dim CPU tensor, which arithmetic accepts beside any device's.
  at::Tensor tensor(at::Device device = at::kCPU) const {
    return tensor_.defined() ? tensor_
                             : at::scalar_tensor(constant_, at::device(device).dtype(at::kDouble));
  }

  friend TensorNumber operator+(const TensorNumber& a, const TensorNumber& b) {
    if (b.is(0)) return a;
    if (a.is(0)) return b;
    return combine(a, b, [](const auto& u, const auto& v) { return u + v; });
  }
  friend TensorNumber operator-(const TensorNumber& a, const TensorNumber& b) {
    return b.is(0) ? a : combine(a, b, [](const auto& u, const auto& v) { return u - v; });
  }
  friend TensorNumber operator-(const TensorNumber& a) { return a * -1; }
  friend TensorNumber operator*(const TensorNumber& a, const TensorNumber& b) {
    if (a.is(0) || b.is(1)) return a;
    if (b.is(0) || a.is(1)) return b;
    return combine(a, b, [](const auto& u, const auto& v) { return u * v; });
  }
  friend TensorNumber operator/(const TensorNumber& a, const TensorNumber& b) {
    return b.tensor_.defined() ? TensorNumber(a.tensor() / b.tensor_) : a * (1 / b.constant_);
  }

  friend at::Tensor operator<(const TensorNumber& a, const TensorNumber& b) {
    return a.tensor() < b.tensor();
  }
  friend at::Tensor operator<=(const TensorNumber& a, const TensorNumber& b) {
    return a.tensor() <= b.tensor();
  }
  friend at::Tensor operator>(const TensorNumber& a, const TensorNumber& b) { return b < a; }

  friend TensorNumber where(const at::Tensor& condition, const TensorNumber& yes,
                            const TensorNumber& no) {
    // `where` would copy a CPU constant to the device, and wait for that.
    return TensorNumber(
        at::where(condition, yes.tensor(condition.device()), no.tensor(condition.device())));
  }
  friend TensorNumber fma(const TensorNumber& a, const TensorNumber& b, const TensorNumber& c) {
    return a * b + c;
  }
  friend TensorNumber detach(const TensorNumber& x) { return TensorNumber(x.tensor().detach()); }
  friend TensorNumber sqrt(const TensorNumber& x) { return TensorNumber(x.tensor().sqrt()); }
  friend TensorNumber exp(const TensorNumber& x) { return TensorNumber(x.tensor().exp()); }
  friend TensorNumber log1p(const TensorNumber& x) { return TensorNumber(x.tensor().log1p()); }
  friend TensorNumber atan2(const TensorNumber& y, const TensorNumber& x) {
    return TensorNumber(y.tensor().atan2(x.tensor()));
  }

 private:
  bool is(double value) const { return !tensor_.defined() && constant_ == value; }

  template <class F>
  static TensorNumber combine(const TensorNumber& a, const TensorNumber& b, const F& op) {
    if (a.tensor_.defined()) {
      return TensorNumber(b.tensor_.defined() ? op(a.tensor_, b.tensor_)
                                              : op(a.tensor_, b.constant_));
    }
    if (b.tensor_.defined()) return TensorNumber(op(a.tensor(), b.tensor_));
    return op(a.constant_, b.constant_);
  }

  at::Tensor tensor_;
  double constant_ = 0;
};

// The space components of `rows`, in float64. Equal rows get equal sums only in the same layout.
inline at::Tensor space_f64(const at::Tensor& rows, int time_columns) {
  return rows.slice(-1, time_columns).to(at::kDouble).contiguous();
}

}  // namespace lf

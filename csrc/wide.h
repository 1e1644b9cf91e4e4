// A float64 tensor as a number type for kernels/math, which turns each formula into PyTorch ops.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <utility>

#include "kernels/math/number.h"

namespace lf {

// Constants stay on the host, and the zeros and ones that formulas are full of cost no op.
class Wide {
 public:
  using Precision = double;

  Wide(double constant = 0) : constant_(constant) {}
  explicit Wide(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  // A constant becomes a 0-dim CPU tensor, which arithmetic accepts beside any device's.
  at::Tensor tensor(at::Device device = at::kCPU) const {
    return tensor_.defined() ? tensor_
                             : at::scalar_tensor(constant_, at::device(device).dtype(at::kDouble));
  }

  friend Wide operator+(const Wide& a, const Wide& b) {
    if (b.is(0)) return a;
    if (a.is(0)) return b;
    return combine(a, b, [](const auto& u, const auto& v) { return u + v; });
  }
  friend Wide operator-(const Wide& a, const Wide& b) {
    return b.is(0) ? a : combine(a, b, [](const auto& u, const auto& v) { return u - v; });
  }
  friend Wide operator-(const Wide& a) { return a * -1; }
  friend Wide operator*(const Wide& a, const Wide& b) {
    if (a.is(0) || b.is(1)) return a;
    if (b.is(0) || a.is(1)) return b;
    return combine(a, b, [](const auto& u, const auto& v) { return u * v; });
  }
  friend Wide operator/(const Wide& a, const Wide& b) {
    return b.tensor_.defined() ? Wide(a.tensor() / b.tensor_) : a * (1 / b.constant_);
  }

  friend at::Tensor operator<(const Wide& a, const Wide& b) { return a.tensor() < b.tensor(); }
  friend at::Tensor operator<=(const Wide& a, const Wide& b) { return a.tensor() <= b.tensor(); }
  friend at::Tensor operator>(const Wide& a, const Wide& b) { return b < a; }

  friend Wide choose(const at::Tensor& condition, const Wide& yes, const Wide& no) {
    // `where` would copy a CPU constant to the device, and wait for that.
    return Wide(
        at::where(condition, yes.tensor(condition.device()), no.tensor(condition.device())));
  }
  friend Wide fma(const Wide& a, const Wide& b, const Wide& c) { return a * b + c; }
  friend Wide detach(const Wide& x) { return Wide(x.tensor().detach()); }
  friend Wide sqrt(const Wide& x) { return Wide(x.tensor().sqrt()); }
  friend Wide exp(const Wide& x) { return Wide(x.tensor().exp()); }
  friend Wide log1p(const Wide& x) { return Wide(x.tensor().log1p()); }
  friend Wide atan2(const Wide& y, const Wide& x) { return Wide(y.tensor().atan2(x.tensor())); }

 private:
  bool is(double value) const { return !tensor_.defined() && constant_ == value; }

  template <class F>
  static Wide combine(const Wide& a, const Wide& b, const F& op) {
    if (a.tensor_.defined()) {
      return Wide(b.tensor_.defined() ? op(a.tensor_, b.tensor_) : op(a.tensor_, b.constant_));
    }
    if (b.tensor_.defined()) return Wide(op(a.tensor(), b.tensor_));
    return op(a.constant_, b.constant_);
  }

  at::Tensor tensor_;
  double constant_ = 0;
};

// The space components of `rows`, in float64. Equal rows get equal sums only in the same layout.
inline at::Tensor wide_space(const at::Tensor& rows, int time_columns) {
  return rows.slice(-1, time_columns).to(at::kDouble).contiguous();
}

}  // namespace lf

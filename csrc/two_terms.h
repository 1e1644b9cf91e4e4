// Runs a loss that is the mean of a row op plus a contrastive term, straight on the kernels.
#pragma once

#include "csrc/contrast_operators.h"
#include "kernels/access.h"
#include "kernels/math/row_ops.h"

namespace lf {

// Such an op starts with these scalars. Its one setting is the contrastive term's gradient mask.
enum CommonScalar : std::size_t { kCurv, kTemperature, kWeight };

// What follows the losses in the outputs: the contrastive term's gradients, then the points made.
enum Saved : std::size_t { kSavedX = kContrastGradients, kSavedY };

// The kernels of one call, on matrices of points.
template <class T>
class TwoTerms {
 public:
  // `row_term` is that term's place in the losses, 1 or 2.
  TwoTerms(Launch& launch, const Kernels<T>& kernels, int64_t dim, int row_term)
      : launch_(launch),
        kernels_(kernels),
        rows_(launch.arguments.tensor(0).size(0)),
        dim_(dim),
        row_term_(row_term),
        weights_{1, 1, static_cast<T>(launch.arguments.call.numbers[kWeight])} {}

  Source input(std::size_t index, int time_columns = 1) const {
    const at::Tensor& tensor = launch_.arguments.tensor(index);
    return launch_.source(tensor, {tensor.sizes().slice(0, 1)}, time_columns);
  }
  Strided<T> points(const T* data) const { return {data + 1, 0, dim_ + 1}; }
  Strided<T> points(const at::Tensor& tensor) const {
    return launch_.strided<T>(tensor, {tensor.sizes().slice(0, 1)}, 1);
  }
  T* scratch_points(int64_t count) const { return allocate<T>(launch_, count * (dim_ + 1)); }

  template <class Op>
  RowProblem<T> problem(int64_t count, Source first, Source second, Scalar<T> param = {}) const {
    return {RowOps::index_of<Op>(),   1,    count, dim_, false, {first, second},
            launch_.scalar<T>(kCurv), param};
  }

  // Writes x with `make_x`, then the losses and the contrastive term's gradients.
  void finish(const RowProblem<T>& make_x, const RowProblem<T>& row_term, Strided<T> y,
              int64_t classes, const int64_t* labels, Tensors& outputs) const {
    T* const terms = allocate<T>(launch_, rows_);
    const at::Tensor& x = outputs[1 + kSavedX];
    const std::array passes{RowPass<T>{make_x, destination(x)}, RowPass<T>{row_term, {terms}}};
    const auto taken = [&](int k) {
      return outputs[1 + k].numel() > 0 ? outputs[1 + k].mutable_data_ptr<T>() : nullptr;
    };
    T* const losses = outputs[0].mutable_data_ptr<T>();
    kernels_.reduced_loss(launch_, passes, {1, rows_, classes, dim_, points(x), y, row_term.curv},
                          {labels, INT64_MIN, launch_.scalar<T>(kTemperature)},
                          {true, losses + contrast_term(), terms, losses + row_term_, losses,
                           weights_[contrast_term()], weights_[row_term_]},
                          {false, taken(kOfX), taken(kOfY), taken(kOfCurv), taken(kOfTemperature)});
  }

  // Curvature's gradient gets a term from the contrastive loss, one per row from the row term, and
  // `later` more, which are returned. They are summed on the way out.
  T* begin_backward(const at::Tensor& upstream, int64_t later, Tensors& gradients) {
    const Arguments& arguments = launch_.arguments;
    upstream_ = launch_.contiguous<T>(upstream);
    of_total_alone_ = upstream.dim() == 0;
    curv_ = launch_.gradient<T>(gradients, arguments.scalar_input(kCurv), 1 + rows_ + later);
    temperature_ = launch_.gradient<T>(gradients, arguments.scalar_input(kTemperature), {});
    return curv_ ? curv_ + 1 + rows_ : nullptr;
  }

  RowPassBackward<T> row_term_backward(const RowProblem<T>& row_term, Destination first,
                                       Destination second, T* param = nullptr) const {
    return {row_term, {{}, factor(row_term_), {first, second}, curv_ ? curv_ + 1 : nullptr, param}};
  }

  // `added` is as for scale_taken. The passes, if given, come before and after.
  void contrast_backward(at::TensorList saved, int64_t classes, T* of_x, T* of_y, int added,
                         const RowPassBackward<T>* before = nullptr,
                         const RowPassBackward<T>* after = nullptr) const {
    scale_taken<T>(launch_, kernels_, saved, factor(contrast_term()),
                   {of_x, of_y, curv_, temperature_}, {{}, rows_, classes, dim_, before, after},
                   added);
  }

 private:
  int contrast_term() const { return 3 - row_term_; }
  Factor<T> factor(int term) const {
    return {upstream_, weights_[term], of_total_alone_ ? nullptr : upstream_ + term};
  }

  Launch& launch_;
  const Kernels<T>& kernels_;
  int64_t rows_;
  int64_t dim_;
  int row_term_;
  T weights_[3];  // in the total
  const T* upstream_ = nullptr;
  bool of_total_alone_ = false;
  T* temperature_ = nullptr;
  T* curv_ = nullptr;
};

}  // namespace lf

// The two losses of Hyperbolic Flow Matching. Each is a row term and a contrastive term, run on the
// engines within one op, and returns (total, first term, second term) as one tensor.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>

#include <ATen/ops/stack.h>

#include "csrc/two_terms.h"

namespace lf {
namespace {

class TwoTermLoss : public Operator {
 public:
  using Operator::Operator;

  bool returns_terms() const override { return true; }

 protected:
  // The last two tensors.
  static std::size_t prototypes(const Arguments& arguments) {
    return arguments.op.signature.tensors.size() - 2;
  }
  static const at::Tensor& target(const Arguments& arguments) {
    return arguments.tensor(prototypes(arguments) + 1);
  }

  // The outputs up to kSavedX, for a contrastive term between points of these shapes.
  static Outputs outputs_for(const Arguments& arguments, const c10::SymDimVector& x,
                             const c10::SymDimVector& y) {
    LF_REQUIRE(ValueError, arguments, !arguments.scalar_tensor(kWeight), "weight must be a float");
    LF_REQUIRE(ValueError, arguments,
               target(arguments).dim() == 1 && target(arguments).sym_size(0) == x[0],
               "target must have one label per row, shape [", x[0], "], got shape ",
               target(arguments).sym_sizes());
    LF_REQUIRE(ValueError, arguments, y[0] > 0 || x[0] == 0,
               "prototypes has no rows for target to index");
    const at::ScalarType dtype = arguments.compute_type;
    Outputs outputs{{{3}, dtype}};
    for (int k = 0; k < kContrastGradients; ++k) {
      const at::Tensor* scalar = k > kOfY ? arguments.scalar_tensor(k - kOfCurv) : nullptr;
      c10::SymDimVector sizes{0};
      if ((arguments.setting(0) >> k & 1) != 0) {
        if (k <= kOfY) sizes = k == kOfX ? x : y;
        if (scalar) sizes = c10::SymDimVector(scalar->sym_sizes());
      }
      outputs.push_back({std::move(sizes), dtype});
    }
    outputs.push_back({x, dtype});
    return outputs;
  }

  static c10::SymDimVector matrix_shape(const Arguments& arguments, std::size_t index,
                                        int time_columns) {
    const c10::SymInt dim = arguments.space_dim(index, time_columns, 2);
    const at::Tensor& rows = arguments.tensor(index);
    LF_REQUIRE(ValueError, arguments, rows.dim() == 2, arguments.name(index),
               " must have two dimensions, got shape ", rows.sym_sizes());
    return {rows.sym_size(0), dim + 1};
  }

  // Returns the labels; or null for a batch with no rows, whose outputs are then written.
  static const int64_t* begin_forward(Launch& launch, Tensors& outputs) {
    const Arguments& arguments = launch.arguments;
    const at::Tensor& labels = target(arguments);
    launch.require_addressable(arguments.tensor(prototypes(arguments)).sizes());
    if (labels.numel() > 0)
      return checked_labels(launch, labels, {labels.sizes()}, prototypes(arguments), {});
    for (at::Tensor& output : outputs) output.zero_();
    outputs[0].fill_(NAN);
    return nullptr;
  }

  // Every label counts, so none can equal ignore_index.
  static at::Tensor composite_contrast(const Arguments& arguments, const at::Tensor& x,
                                       const at::Tensor& y) {
    return nested_composite("info_nce with target", arguments, {x, y, target(arguments)},
                            {kCurv, kTemperature, kZeroScalar}, {0, 0, kMean, INT64_MIN, 0});
  }

  static Tensors composite_losses(const Arguments& arguments, const at::Tensor& first,
                                  const at::Tensor& second) {
    return {at::stack({first.add(second, arguments.call.numbers[kWeight]), first, second})};
  }
};

class FlowLoss final : public TwoTermLoss {
 public:
  FlowLoss()
      : TwoTermLoss({"flow_loss",
                     {{"x", Role::kValues},
                      {"f", Role::kValues},
                      {"x_next", Role::kValues},
                      {"prototypes", Role::kValues},
                      {"target", Role::kIntegers}},
                     {{"curv", Role::kPositive},
                      {"temperature", Role::kPositive},
                      {"weight", Role::kNonNegative},
                      {"step", Role::kPerRow}},
                     1}) {}

  Outputs describe(const Arguments& arguments) const override {
    const c10::SymDimVector x = matrix_shape(arguments, kX, 1);
    for (const std::size_t k : {kField, kNext}) {
      LF_REQUIRE(ValueError, arguments, matrix_shape(arguments, k, 1) == x, arguments.name(k),
                 " must have the shape of x, ", c10::SymIntArrayRef(x), ", got ",
                 arguments.tensor(k).sym_sizes());
    }
    const at::Tensor* step = arguments.scalar_tensor(kStep);
    LF_REQUIRE(ValueError, arguments, !step || at::is_expandable_to(step->sym_sizes(), x),
               "step must be one value, or one per row of x, got shape ", step->sym_sizes());
    return outputs_for(arguments, x, matrix_shape(arguments, kPrototypes, 1));
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    const int64_t* labels = begin_forward(launch, outputs);
    if (!labels) return;
    const at::Tensor& moved = outputs[1 + kSavedX];
    const at::Tensor& classes = launch.arguments.tensor(kPrototypes);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const TwoTerms<T> terms(launch, kernels, moved.size(1) - 1, 1);
      terms.finish(move(launch, terms), error(terms, moved), terms.points(classes), classes.size(0),
                   labels, outputs);
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                Tensors& gradients) const override {
    const Arguments& arguments = launch.arguments;
    const at::Tensor& moved = saved[kSavedX];
    const at::Tensor& classes = arguments.tensor(kPrototypes);
    const Grid grid{moved.sizes().slice(0, 1)};
    const bool moves = launch.wants(kX) || launch.wants(kField) ||
                       launch.wants(arguments.scalar_input(kCurv)) ||
                       launch.wants(arguments.scalar_input(kStep));
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      TwoTerms<T> terms(launch, kernels, moved.size(1) - 1, 1);
      T* const curv = terms.begin_backward(upstream, grid.inner(), gradients);
      // The step's upstream lies where f's gradient will, which keeps a small loss within L2.
      const Destination of_field = launch.row_gradient(gradients, kField, grid);
      const bool in_place = of_field.data && of_field.format == Format::kNative;
      T* const of_moved = in_place ? static_cast<T*>(of_field.data)
                          : moves  ? terms.scratch_points(grid.inner())
                                   : nullptr;
      const RowPassBackward<T> of_error = terms.row_term_backward(
          error(terms, moved), {of_moved}, launch.row_gradient(gradients, kNext, grid));
      RowPassBackward<T> of_move;
      if (moves) {
        of_move = {
            move(launch, terms),
            {{as_source(terms.points(of_moved))},
             {},
             {launch.row_gradient(gradients, kX, grid), of_field},
             curv,
             launch.gradient<T>(gradients, arguments.scalar_input(kStep), {grid.inner(), 1})}};
      }
      terms.contrast_backward(saved, classes.size(0), of_moved,
                              launch.gradient<T>(gradients, kPrototypes, classes.sizes()),
                              1 << kOfX, moves || launch.wants(kNext) ? &of_error : nullptr,
                              moves ? &of_move : nullptr);
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const at::Tensor moved = nested_composite(
        "euler_step", arguments, {arguments.tensor(kX).to(at::kDouble), arguments.tensor(kField)},
        {kCurv, kStep}, {0});
    const at::Tensor errors =
        nested_composite("sqdist", arguments, {moved, arguments.tensor(kNext)}, {kCurv}, {0});
    return composite_losses(arguments, errors.mean(),
                            composite_contrast(arguments, moved, arguments.tensor(kPrototypes)));
  }

 private:
  enum Input : int { kX, kField, kNext, kPrototypes };
  static constexpr std::size_t kStep = kWeight + 1;

  template <class T>
  static RowProblem<T> move(Launch& launch, const TwoTerms<T>& terms) {
    const Grid grid{target(launch.arguments).sizes()};
    return terms.template problem<EulerStep>(grid.inner(), terms.input(kX), terms.input(kField),
                                             launch.scalar<T>(kStep, grid));
  }
  template <class T>
  static RowProblem<T> error(const TwoTerms<T>& terms, const at::Tensor& moved) {
    return terms.template problem<SquaredDistance>(moved.size(0), as_source(terms.points(moved)),
                                                   terms.input(kNext));
  }
};

class AlignmentLoss final : public TwoTermLoss {
 public:
  AlignmentLoss()
      : TwoTermLoss({"alignment_loss",
                     {{"features", Role::kValues},
                      {"prototypes", Role::kValues},
                      {"target", Role::kIntegers}},
                     {{"curv", Role::kPositive},
                      {"temperature", Role::kPositive},
                      {"weight", Role::kNonNegative},
                      {"min_radius", Role::kNonNegative},
                      {"image_scale", Role::kPositive},
                      {"text_scale", Role::kPositive}},
                     1}) {}

  Outputs describe(const Arguments& arguments) const override {
    const c10::SymDimVector x = matrix_shape(arguments, 0, 0);
    const c10::SymDimVector y = matrix_shape(arguments, 1, 0);
    Outputs outputs = outputs_for(arguments, x, y);
    outputs.push_back({y, arguments.compute_type});
    return outputs;
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    const int64_t* labels = begin_forward(launch, outputs);
    if (!labels) return;
    const at::TensorList saved = at::TensorList(outputs).slice(1);
    const at::Tensor& y = saved[kSavedY];
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const TwoTerms<T> terms(launch, kernels, y.size(1) - 1, 2);
      kernels.rows(launch, lift(launch, terms, 1), destination(y));
      terms.finish(lift(launch, terms, 0), cones(launch, kernels, terms, saved), terms.points(y),
                   y.size(0), labels, outputs);
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                Tensors& gradients) const override {
    const Arguments& arguments = launch.arguments;
    const int64_t counts[] = {saved[kSavedX].size(0), saved[kSavedY].size(0)};
    const int64_t width = saved[kSavedX].size(1);
    const auto reaches = [&](int side) {
      return launch.wants(side) || launch.wants(arguments.scalar_input(kCurv)) ||
             launch.wants(arguments.scalar_input(kImageScale + side));
    };
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      TwoTerms<T> terms(launch, kernels, width - 1, 2);
      T* const curv = terms.begin_backward(upstream, counts[0] + counts[1], gradients);
      T* const of_points[] = {reaches(0) ? terms.scratch_points(counts[0]) : nullptr,
                              reaches(1) ? terms.scratch_points(counts[1]) : nullptr};
      T* const of_parents = reaches(1) ? terms.scratch_points(counts[0]) : nullptr;
      T* const of_radius =
          launch.gradient<T>(gradients, arguments.scalar_input(kMinRadius), counts[0]);
      if (of_parents || of_points[0] || of_radius) {
        const RowPassBackward<T> of_cones = terms.row_term_backward(
            cones(launch, kernels, terms, saved), {of_parents}, {of_points[0]}, of_radius);
        kernels.rows_backward(launch, of_cones.problem, of_cones.grads);
      }
      if (of_parents)
        kernels.sum_by_label(launch, labelled(launch, saved), of_parents, of_points[1]);
      terms.contrast_backward(saved, counts[1], of_points[0], of_points[1], 1 << kOfX | 1 << kOfY);
      for (const int side : {0, 1}) {
        if (!reaches(side)) continue;
        kernels.rows_backward(
            launch, lift(launch, terms, side),
            {{as_source(terms.points(of_points[side]))},
             {},
             {launch.row_gradient(gradients, side, {counts[side]})},
             curv ? curv + side * counts[0] : nullptr,
             launch.gradient<T>(gradients, arguments.scalar_input(kImageScale + side),
                                counts[side])});
      }
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const auto lifted = [&](int side) {
      return nested_composite("scaled_expmap0", arguments, {arguments.tensor(side).to(at::kDouble)},
                              {kCurv, kImageScale + side}, {0});
    };
    const at::Tensor x = lifted(0);
    const at::Tensor y = lifted(1);
    const at::Tensor contrastive = composite_contrast(arguments, x, y);
    const at::Tensor parents = y.index_select(0, target(arguments).to(at::kLong));
    return composite_losses(
        arguments, contrastive,
        nested_composite("entailment_loss", arguments, {parents, x}, {kCurv, kMinRadius}, {0})
            .mean());
  }

 private:
  enum ScalarIndex : std::size_t { kMinRadius = kWeight + 1, kImageScale };

  static Labels labelled(Launch& launch, at::TensorList saved) {
    return {saved[kSavedX].size(0), saved[kSavedY].size(0), saved[kSavedY].size(1),
            launch.contiguous<int64_t>(target(launch.arguments))};
  }
  template <class T>
  static RowProblem<T> lift(Launch& launch, const TwoTerms<T>& terms, int side) {
    return terms.template problem<ScaledExpmap0>(launch.arguments.tensor(side).size(0),
                                                 terms.input(side, 0), {},
                                                 launch.scalar<T>(kImageScale + side));
  }
  template <class T>
  static RowProblem<T> cones(Launch& launch, const Kernels<T>& kernels, const TwoTerms<T>& terms,
                             at::TensorList saved) {
    const Labels rows = labelled(launch, saved);
    T* const parents = terms.scratch_points(rows.count);
    kernels.pick_by_label(launch, rows, launch.contiguous<T>(saved[kSavedY]), parents);
    return terms.template problem<EntailmentLoss>(rows.count, as_source(terms.points(parents)),
                                                  as_source(terms.points(saved[kSavedX])),
                                                  launch.scalar<T>(kMinRadius));
  }
};

}  // namespace

void add_hfm_operators(Operators& operators) {
  operators.push_back(std::make_unique<FlowLoss>());
  operators.push_back(std::make_unique<AlignmentLoss>());
}

}  // namespace lf

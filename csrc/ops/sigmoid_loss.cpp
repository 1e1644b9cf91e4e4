// sigmoid_loss: a logistic loss on every pair.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/where.h>

#include "csrc/ops/pair_loss.h"

namespace lf {
namespace {

constexpr IdInputs kPositives{kY + 1};
enum SigmoidScalar : std::size_t { kCurv = kY + 3, kTemperature, kBias };

// For composites: (..., N, M), or these rows of it.
at::Tensor matches_of(const Arguments& arguments, const std::optional<Rows>& rows = {}) {
  if (kPositives.given(arguments)) return kPositives.equal(arguments, kX, rows);
  const auto indices = [&](PairInput side) {
    return at::arange(arguments.tensor(side).sym_size(-2),
                      at::device(arguments.device).dtype(at::kLong));
  };
  return (rows ? rows->of(indices(kX), 0) : indices(kX)).unsqueeze(-1) == indices(kY);
}

at::Tensor sum_of_terms(const Arguments& arguments, const at::Tensor& distances,
                        const at::Tensor& matches) {
  const at::Tensor past_bias =
      distances / arguments.scalar_f64(kTemperature) - arguments.scalar_f64(kBias);
  constexpr double kLinearFrom = 40;  // where softplus is its argument, in float64
  return at::softplus(at::where(matches, past_bias, -past_bias), 1, kLinearFrom).sum();
}

c10::SymInt row_count(const Arguments& arguments) {
  c10::SymInt count = 1;
  for (const c10::SymInt& size : describe_rows(arguments)) count *= size;
  return count;
}

class SigmoidLoss final : public PairLoss {
 public:
  SigmoidLoss()
      : PairLoss({.name = "sigmoid_loss",
                  .inputs = {{.name = "x", .core_dims = 2},
                             {.name = "y", .core_dims = 2},
                             per_row_integers("x_positives", "positives[0]"),
                             per_row_integers("y_positives", "positives[1]"),
                             {"curv", Role::kPositive},
                             {"temperature", Role::kPositive},
                             {"bias", Role::kFinite}},
                  .options = {{"bool", "space_only", "False"},
                              {"bool", "x_grad", "False"},
                              {"bool", "y_grad", "False"},
                              {"bool", "curv_grad", "False"},
                              {"bool", "temperature_grad", "False"},
                              {"bool", "bias_grad", "False"}},
                  .saved = {"unit_grad_x", "unit_grad_y", "unit_grad_curv", "unit_grad_temperature",
                            "unit_grad_bias"}}) {}

  Outputs describe(const Arguments& arguments) const override {
    const c10::SymDimVector rows = describe_rows(arguments);
    const at::Tensor& y = arguments.tensor(kY);
    kPositives.check(arguments);
    LF_REQUIRE(ValueError, arguments, kPositives.given(arguments) || rows.back() <= y.sym_size(-2),
               "positives=None pairs row i of x with row i of y, but x has shape ",
               arguments.tensor(kX).sym_sizes(), " and y has shape ", y.sym_sizes());
    Outputs outputs{{{}, arguments.compute_type}};
    describe_unit_grads(arguments, {c10::SymDimVector(1, 0), arguments.compute_type}, true,
                        outputs);
    return outputs;
  }

  bool broadcasts(const Arguments& /*arguments*/) const override { return false; }

  void forward(Launch& launch, Tensors& outputs) const override {
    const PairLayout layout(
        launch, kPositives.given(launch.arguments) && kPositives.y_is_shared(launch.arguments));
    if (layout.empty()) {
      for (at::Tensor& output : outputs) output.zero_();
      if (row_count(launch.arguments) == 0) outputs[0].fill_(NAN);
      return;
    }
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const SigmoidOptions<T> options{.positives = kPositives.for_kernels(launch, layout),
                                      .temperature = launch.scalar<T>(kTemperature),
                                      .bias = launch.scalar<T>(kBias)};
      with_unit_grads<T>(launch, layout, outputs, [&](const PairGradients<T>& grads) {
        kernels.sigmoid_loss(launch, layout.problem<T>(), options, outputs[0].mutable_data_ptr<T>(),
                             grads);
      });
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const composite::Pairs pairs = composite_pairs(arguments);
    const at::Tensor distances = pairs.with_nans(pairs.distances());
    return {sum_of_terms(arguments, distances, matches_of(arguments)) / row_count(arguments)};
  }

  // A term is a strip of rows.
  std::vector<Term> terms(const Arguments& arguments) const override {
    const int64_t count = row_count(arguments).expect_int();
    std::vector<Term> out;
    for (const Rows& rows : strips(arguments)) {
      const auto slice = [=](std::size_t k, const at::Tensor& whole) {
        return k == kX ? rows.of(whole, -2) : whole;
      };
      const auto value = [=, &arguments](const Arguments& strip) {
        const composite::Pairs pairs = composite_pairs(strip);
        const at::Tensor distances = pairs.with_nans(fused_distances(pairs));
        return sum_of_terms(strip, distances, matches_of(arguments, rows)) * strip.grad_output() /
               count;
      };
      out.push_back({slice, value});
    }
    return out;
  }
};

}  // namespace

void add_sigmoid_loss_operator(Operators& operators) {
  operators.push_back(std::make_unique<SigmoidLoss>());
}

}  // namespace lf

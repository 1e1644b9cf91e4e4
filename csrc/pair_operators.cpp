// The pair engine's operators: every entry, and each row's best entries.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "csrc/pair_arguments.h"

namespace lf {
namespace {

class Pairwise final : public Operator {
 public:
  Pairwise(const char* name, PairValue value)
      : Operator(signature_of(name, value)), value_(value) {}

  Outputs describe(const Arguments& arguments) const override {
    Output out{describe_rows(arguments), arguments.result_type};
    out.sizes.push_back(arguments.tensor(1).sym_size(-2));
    return {std::move(out)};
  }

  bool writes_halves() const override { return true; }

  void forward(Launch& launch, Tensors& outputs) const override {
    const PairLayout layout(launch, true);
    if (layout.empty()) return;
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      kernels.pairwise(launch, layout.problem<T>(), value_, destination(outputs[0]));
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList /*saved*/,
                Tensors& gradients) const override {
    const PairLayout layout(launch, true);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      kernels.pairwise_backward(launch, layout.problem<T>(), value_,
                                launch.stored_rows(upstream, layout.x_grid()),
                                layout.gradients<T>(gradients));
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    return {spoil(composite_entries(arguments), spoilt_entries(arguments)).contiguous()};
  }

 private:
  at::Tensor composite_entries(const Arguments& arguments) const {
    if (value_ == PairValue::kAngle) return composite_angles(arguments, 0);
    if (value_ == PairValue::kScore) return -composite_angles(arguments, 1).mT();
    if (value_ == PairValue::kDistance) return composite_distances(arguments);
    return -(composite_gaps(arguments) + arguments.wide_scalar(0).reciprocal());
  }

  // oxy_angle_eval passes its y first, and errors use its names.
  static Signature signature_of(const char* name, PairValue value) {
    Signature out = pair_signature(name, 1);
    if (value == PairValue::kScore) std::swap(out.tensors[0], out.tensors[1]);
    return out;
  }

  PairValue value_;
};

// Each row's k nearest or farthest columns: (distances, indices). Setting 1 is k.
class Select final : public Operator {
 public:
  Select(const char* name, bool largest) : Operator(pair_signature(name, 2)), largest_(largest) {}

  Outputs describe(const Arguments& arguments) const override {
    c10::SymDimVector sizes = describe_rows(arguments);
    const int64_t k = arguments.setting(1);
    const c10::SymInt m = arguments.tensor(1).sym_size(-2);
    LF_REQUIRE(ValueError, arguments, !largest_ || m >= 1, "x needs at least one point, got shape ",
               arguments.tensor(0).sym_sizes());
    LF_REQUIRE(ValueError, arguments, k >= 0 && m >= k, "k must be between 0 and the ", m,
               " rows of y, got ", k);
    sizes.emplace_back(k);
    return {{sizes, arguments.result_type}, {sizes, at::kLong}};
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    const PairLayout layout(launch, true);
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      kernels.select(launch, layout.problem<T>(), launch.arguments.setting(1), largest_,
                     outputs[0].mutable_data_ptr<T>(), outputs[1].mutable_data_ptr<int64_t>());
    });
  }

  // The chosen pairs go through the row engine.
  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                Tensors& gradients) const override {
    const Arguments& arguments = launch.arguments;
    const at::Tensor y = arguments.tensor(1).to(arguments.compute_type);
    const at::Tensor all_rows = y.reshape({-1, y.size(-1)});
    const at::Tensor first_rows = at::arange(0, all_rows.size(0), y.size(-2), saved[0].options())
                                      .view(with_trailing(y.sizes().slice(0, y.dim() - 2), {1, 1}));
    // On a GPU an index out of range is an assertion, after which the process can run nothing.
    const at::Tensor columns =
        launch.backend.host_memory ? saved[0] : saved[0].clamp(0, y.size(-2) - 1);
    const at::Tensor chosen = (columns + first_rows).flatten();
    const at::Tensor partners =
        all_rows.index_select(0, chosen).view(with_trailing(upstream.sizes(), y.size(-1)));

    const Call& pairs = arguments.call;
    Tensors inputs = pairs.inputs.vec();
    inputs[0] = inputs[0].unsqueeze(-2);
    inputs[1] = partners;
    gradients = run_backward_kernel({"dist", inputs, pairs.numbers, pairs.settings.slice(0, 2)},
                                    upstream, {}, launch.wanted);
    if (launch.wants(0)) gradients[0] = gradients[0].squeeze(-2);
    if (!launch.wants(1)) return;
    gradients[1] =
        scatter_rows(gradients[1].view({-1, y.size(-1)}), chosen, all_rows.size(0)).view(y.sizes());
  }

  Tensors composite(const Arguments& arguments) const override {
    const auto [values, indices] =
        spoil(composite_distances(arguments), spoilt_entries(arguments)).sort(true, -1, largest_);
    return {values.slice(-1, 0, arguments.setting(1)), indices.slice(-1, 0, arguments.setting(1))};
  }

 private:
  bool largest_;
};

}  // namespace

void add_pair_operators(Operators& operators) {
  operators.push_back(std::make_unique<Pairwise>("pairwise_dist", PairValue::kDistance));
  operators.push_back(std::make_unique<Pairwise>("pairwise_inner", PairValue::kInner));
  // Programs exported with an earlier oxy_angle_eval hold this one.
  operators.push_back(std::make_unique<Pairwise>("pairwise_angle", PairValue::kAngle));
  operators.push_back(std::make_unique<Pairwise>("pairwise_score", PairValue::kScore));
  operators.push_back(std::make_unique<Select>("nearest", false));
  operators.push_back(std::make_unique<Select>("diameter", true));
}

}  // namespace lf

// info_nce. The gradient of a mean or a sum is known up to a factor, so the forward kernel takes
// it, and the backward pass only scales it. An unreduced loss saves statistics instead.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "csrc/ops/pair_layout.h"

namespace lf {
namespace {

enum InfoNceInput : std::size_t { kTarget = kY + 1, kCurv, kTemperature, kInputs };

// Each input that has a gradient, and the option that asks the forward kernel for it.
constexpr std::pair<std::size_t, const char*> kEarlyGrads[] = {
    {kX, "x_grad"}, {kY, "y_grad"}, {kCurv, "curv_grad"}, {kTemperature, "temperature_grad"}};
constexpr std::size_t kFirstEarlyGrad = 2;  // among the outputs

Reduction reduction(const Arguments& arguments) {
  const std::string_view name = arguments.call.option("reduction").toStringView();
  LF_REQUIRE(ValueError, arguments, name == "none" || name == "mean" || name == "sum",
             "reduction must be 'none', 'mean' or 'sum', got '", name, "'");
  return name == "none" ? Reduction::kNone : name == "mean" ? Reduction::kMean : Reduction::kSum;
}
double label_smoothing(const Arguments& arguments) {
  return arguments.call.option("label_smoothing").toDouble();
}
int64_t ignore_index(const Arguments& arguments) {
  return arguments.call.option("ignore_index").toInt();
}

void check_options(const Arguments& arguments, const c10::SymDimVector& rows) {
  const at::Tensor& x = arguments.tensor(kX);
  const at::Tensor& y = arguments.tensor(kY);
  const bool symmetric = arguments.flag("symmetric");
  LF_REQUIRE(ValueError, arguments,
             label_smoothing(arguments) >= 0 && label_smoothing(arguments) <= 1,
             "label_smoothing must be a float between 0 and 1, got ", label_smoothing(arguments));
  if (!arguments.has(kTarget)) {
    LF_REQUIRE(ValueError, arguments,
               symmetric ? rows.back() == y.sym_size(-2) : rows.back() <= y.sym_size(-2),
               symmetric ? "symmetric=True" : "target=None",
               " pairs row i of x with row i of y, but x has shape ", x.sym_sizes(),
               " and y has shape ", y.sym_sizes());
    return;
  }
  LF_REQUIRE(ValueError, arguments, !symmetric,
             "symmetric=True pairs row i of x with row i of y, so target must be None");
  LF_REQUIRE(ValueError, arguments, y.sym_size(-2) > 0 || rows.back() == 0,
             "y has no rows for target to index: its shape is ", y.sym_sizes());
  const at::Tensor& target = arguments.tensor(kTarget);
  LF_REQUIRE(ValueError, arguments,
             target.dim() > 0 && target.sym_size(-1) == rows.back() &&
                 at::is_expandable_to(target.sym_sizes(), rows),
             "target must have one label per row of x, shape ", c10::SymIntArrayRef(rows),
             ", got shape ", target.sym_sizes());
}

// They are checked if the host can read them.
const int64_t* labels_on(Launch& launch, const Grid& grid) {
  const Arguments& arguments = launch.arguments;
  if (!arguments.has(kTarget)) return nullptr;
  const at::Tensor& target = arguments.tensor(kTarget);
  const int64_t* labels =
      launch.contiguous<int64_t>(target.sizes() == grid.shape ? target : target.expand(grid.shape));
  const int64_t count = arguments.tensor(kY).size(-2);
  const int64_t ignored = ignore_index(arguments);
  const int64_t readable = launch.backend.host_memory ? grid.outer() * grid.inner() : 0;
  for (int64_t row = 0; row < readable; ++row) {
    const int64_t label = labels[row];
    LF_REQUIRE(ValueError, arguments, label == ignored || (label >= 0 && label < count),
               "target has the label ", label, " in row ", row, ", but y has ", count, " rows",
               ignored == kIgnoreNothing ? "" : c10::str(" and ignore_index is ", ignored));
  }
  return labels;
}

template <class T>
InfoNceOptions<T> kernel_options(Launch& launch, const PairLayout& layout) {
  return {.target = labels_on(launch, layout.x_grid()),
          .ignore_index = ignore_index(launch.arguments),
          .temperature = launch.scalar<T>(kTemperature),
          .label_smoothing = static_cast<T>(label_smoothing(launch.arguments)),
          .symmetric = launch.arguments.flag("symmetric")};
}

// For composites: each row's column, or -1 if it is ignored.
at::Tensor columns_of(const Arguments& arguments) {
  const c10::SymDimVector rows = describe_rows(arguments);
  if (!arguments.has(kTarget))
    return at::arange(rows.back(), at::device(arguments.device).dtype(at::kLong))
        .expand_symint(rows);
  const at::Tensor target = arguments.tensor(kTarget).to(at::kLong).expand_symint(rows);
  // Any other negative label must stay out of range.
  return at::where(target == ignore_index(arguments), -1, at::where(target < 0, INT64_MAX, target));
}

// What multiplies each row's loss in one direction.
at::Tensor row_weight(const Arguments& arguments, const at::Tensor& columns) {
  const at::Tensor count = (columns >= 0).sum().to(at::kDouble);
  const at::Tensor divisor = reduction(arguments) == Reduction::kMean ? count : count.new_ones({});
  return (arguments.flag("symmetric") ? 0.5 : 1.0) / divisor;
}

class InfoNce final : public Operator {
 public:
  InfoNce()
      : Operator(
            {.name = "info_nce",
             .inputs =
                 {{.name = "x", .core_dims = 2},
                  {.name = "y", .core_dims = 2},
                  {.name = "target", .role = Role::kIntegers, .core_dims = 1, .optional = true},
                  {"curv", Role::kPositive},
                  {"temperature", Role::kPositive}},
             .options = {{"bool", "symmetric", "False"},
                         {"str", "reduction", "\"mean\""},
                         {"float", "label_smoothing", "0."},
                         {"int", "ignore_index", "-100"},
                         {"bool", "space_only", "False"},
                         {"bool", "x_grad", "False"},
                         {"bool", "y_grad", "False"},
                         {"bool", "curv_grad", "False"},
                         {"bool", "temperature_grad", "False"}},
             .saved = {"softmax_stats", "unit_grad_x", "unit_grad_y", "unit_grad_curv",
                       "unit_grad_temperature"}}) {}

  // An output that is not used has no elements.
  Outputs describe(const Arguments& arguments) const override {
    const c10::SymDimVector rows = describe_rows(arguments);
    check_options(arguments, rows);
    const bool reduces = reduction(arguments) != Reduction::kNone;
    Output unused{reduces ? c10::SymDimVector() : rows, arguments.compute_type};
    Outputs outputs{unused};
    unused.sizes.emplace_back(0);
    outputs.append(saved.size(), unused);
    if (!reduces)
      outputs[1].sizes.back() = kStatsPerSoftmax * (arguments.flag("symmetric") ? 2 : 1);
    for (std::size_t k = 0; reduces && k < std::size(kEarlyGrads); ++k) {
      const auto [input, option] = kEarlyGrads[k];
      if (arguments.has(input) && arguments.flag(option))
        outputs[kFirstEarlyGrad + k].sizes = c10::SymDimVector(arguments.tensor(input).sym_sizes());
    }
    return outputs;
  }

  void expect_backward(Call& call) const override {
    for (const auto& [input, option] : kEarlyGrads) {
      if (call.variables[input].defined() && call.variables[input].requires_grad())
        call.option(option) = true;
    }
  }

  bool broadcasts(const Arguments& arguments) const override {
    return reduction(arguments) == Reduction::kNone;
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    const Arguments& arguments = launch.arguments;
    const PairLayout layout(launch, arguments.has(kTarget));
    if (layout.empty()) {
      for (at::Tensor& output : outputs) output.zero_();
      if (reduction(arguments) == Reduction::kMean) outputs[0].fill_(NAN);
      return;
    }
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const PairProblem<T> problem = layout.problem<T>();
      const InfoNceOptions<T> options = kernel_options<T>(launch, layout);
      T* const loss = outputs[0].mutable_data_ptr<T>();
      if (reduction(arguments) == Reduction::kNone)
        return kernels.info_nce(launch, problem, options, loss, outputs[1].mutable_data_ptr<T>());

      // A side that was broadcast over the batch gets a gradient for each entry, summed below.
      Tensors grads(outputs.begin() + kFirstEarlyGrad, outputs.end());
      const auto data = [&](std::size_t k) -> T* {
        if (grads[k].numel() == 0) return nullptr;
        if (k <= kY && grads[k].sizes() != at::IntArrayRef(layout.shape(k)))
          grads[k] = launch.empty(layout.shape(k), arguments.compute_type);
        return grads[k].mutable_data_ptr<T>();
      };
      kernels.info_nce_reduced(launch, problem, options, reduction(arguments), loss,
                               {.space_only = arguments.flag("space_only"),
                                .x = data(0),
                                .y = data(1),
                                .curv = data(2),
                                .temperature = data(3)});
      for (const std::size_t side : {kX, kY}) {
        at::Tensor& output = outputs[kFirstEarlyGrad + side];
        if (!output.is_same(grads[side])) output = at::sum_to(grads[side], output.sizes());
      }
    });
  }

  void backward(Launch& launch, Tensors& grads) const override {
    const Arguments& arguments = launch.arguments;
    const Tensors& given = arguments.call.saved;
    if (reduction(arguments) == Reduction::kNone) {
      const PairLayout layout(launch, arguments.has(kTarget));
      return launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
        PairGradients<T> to = layout.gradients<T>(grads);
        to.temperature = launch.grad<T>(grads, kTemperature, {});
        kernels.info_nce_backward(launch, layout.problem<T>(), kernel_options<T>(launch, layout),
                                  launch.contiguous<T>(given[0]),
                                  launch.contiguous<T>(arguments.grad_output()), to);
      });
    }
    for (std::size_t k = 0; k < std::size(kEarlyGrads); ++k) {
      const auto [input, option] = kEarlyGrads[k];
      if (!launch.needs_grad(input)) continue;
      const at::Tensor& unit = given[kFirstEarlyGrad - 1 + k];
      LF_REQUIRE(ValueError, arguments,
                 unit.defined() && unit.sizes() == arguments.tensor(input).sizes(),
                 "the saved tensors do not fit: this gradient needs a forward call with ", option,
                 "=True");
      grads[input] = (unit * arguments.grad_output()).contiguous();
    }
  }

  Tensors composite(const Arguments& arguments) const override {
    const at::Tensor columns = columns_of(arguments);
    const composite::Pairs pairs = composite_pairs(arguments);
    const at::Tensor logits = -pairs.distances() / arguments.scalar_f64(kTemperature);
    at::Tensor each = pairs.cross_entropy(logits, columns, label_smoothing(arguments));
    if (arguments.flag("symmetric"))
      each = each + pairs.swapped().cross_entropy(logits.mT(), columns, label_smoothing(arguments));
    return {(reduction(arguments) == Reduction::kNone ? each : each.sum()) *
            row_weight(arguments, columns)};
  }

  // A term is a strip of rows in one direction.
  std::vector<Term> terms(const Arguments& arguments) const override {
    const at::Tensor columns = columns_of(arguments);
    const at::Tensor weight = row_weight(arguments, columns);
    const bool reduces = reduction(arguments) != Reduction::kNone;
    std::vector<Term> out;
    for (const PairInput side : {kX, kY}) {
      if (side == kY && !arguments.flag("symmetric")) break;
      for (const Rows& rows : strips(arguments)) {
        const auto slice = [=](std::size_t k, const at::Tensor& whole) {
          return k == side                  ? rows.of(whole, -2)
                 : k == kInputs && !reduces ? rows.of(whole, -1)
                                            : whole;
        };
        const auto value = [=](const Arguments& strip) {
          const composite::Pairs given = composite_pairs(strip);
          const composite::Pairs pairs = side == kX ? given : given.swapped();
          const at::Tensor logits = -fused_distances(pairs) / strip.scalar_f64(kTemperature);
          const at::Tensor losses =
              pairs.cross_entropy(logits, rows.of(columns, -1), label_smoothing(strip));
          return (losses * (strip.grad_output() * weight.clone())).sum();
        };
        out.push_back({slice, value});
      }
    }
    return out;
  }
};

}  // namespace

void add_info_nce_operator(Operators& operators) {
  operators.push_back(std::make_unique<InfoNce>());
}

}  // namespace lf

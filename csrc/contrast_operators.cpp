// info_nce, with and without labels.
#include "csrc/contrast_operators.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "csrc/pair_arguments.h"

namespace lf {
namespace {

class InfoNce final : public Operator {
 public:
  explicit InfoNce(bool labelled) : Operator(make_signature(labelled)), labelled_(labelled) {}

  Outputs describe(const Arguments& arguments) const override {
    const c10::SymDimVector rows = describe_rows(arguments);
    check_options(arguments, rows);
    const at::ScalarType dtype = arguments.compute_type;
    if (reduction(arguments) == kNoReduction) {
      c10::SymInt saved = arguments.setting(kSymmetric) != 0 ? 2 * kSavedPerLine : kSavedPerLine;
      for (const c10::SymInt& size : rows) saved *= size;
      return {{rows, dtype}, {{saved}, dtype}};
    }
    Outputs outputs{{{}, dtype}};
    for (int k = 0; k < kContrastGradients; ++k) {
      const int input = input_of(arguments, k);
      outputs.push_back({takes(arguments, k)
                             ? c10::SymDimVector(arguments.tensor(input).sym_sizes())
                             : c10::SymDimVector{0},
                         dtype});
    }
    return outputs;
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    const Arguments& arguments = launch.arguments;
    const PairLayout layout(launch, labelled_);
    if (layout.empty()) {
      for (at::Tensor& output : outputs) output.zero_();
      if (reduction(arguments) == kMean) outputs[0].fill_(NAN);
      return;
    }
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      const PairProblem<T> problem = layout.problem<T>();
      T* loss = outputs[0].mutable_data_ptr<T>();
      if (reduction(arguments) == kNoReduction) {
        kernels.line_losses(launch, problem, contrast<T>(launch, layout), loss,
                            outputs[1].mutable_data_ptr<T>());
        return;
      }
      // A side that was broadcast over the batch gets a gradient for each entry, summed below.
      at::Tensor taken[kContrastGradients];
      T* data[kContrastGradients] = {};
      for (int k = 0; k < kContrastGradients; ++k) {
        if (!takes(arguments, k)) continue;
        taken[k] = outputs[1 + k];
        if (k <= kOfY && taken[k].sizes() != at::IntArrayRef(layout.shape(k))) {
          taken[k] = launch.empty(layout.shape(k), arguments.compute_type);
        }
        data[k] = taken[k].mutable_data_ptr<T>();
      }
      kernels.reduced_loss(
          launch, {}, problem, contrast<T>(launch, layout), {reduction(arguments) == kMean, loss},
          {arguments.setting(0) != 0, data[kOfX], data[kOfY], data[kOfCurv], data[kOfTemperature]});
      for (const int k : {kOfX, kOfY}) {
        if (data[k]) outputs[1 + k] = at::sum_to(taken[k], outputs[1 + k].sizes());
      }
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                Tensors& gradients) const override {
    const Arguments& arguments = launch.arguments;
    launch.with_kernels([&]<class T>(const Kernels<T>& kernels) {
      if (reduction(arguments) != kNoReduction) {
        std::array<T*, kContrastGradients> to{};
        for (int k = 0; k < kContrastGradients; ++k) {
          const int input = input_of(arguments, k);
          if (input >= 0)
            to[k] = launch.gradient<T>(gradients, input, arguments.tensor(input).sizes());
        }
        const at::Tensor& x = arguments.tensor(0);
        const at::Tensor& y = arguments.tensor(1);
        LossBackward<T> loss;
        if (y.numel() == y.size(-2) * y.size(-1) && arguments.setting(kSymmetric) == 0)
          loss = {{}, x.numel() / x.size(-1), y.size(-2), x.size(-1) - (arguments.setting(0) == 0)};
        return scale_taken<T>(launch, kernels, saved, {launch.contiguous<T>(upstream)}, to, loss);
      }
      const PairLayout layout(launch, labelled_);
      kernels.line_losses_backward(launch, layout.problem<T>(), contrast<T>(launch, layout),
                                   launch.contiguous<T>(saved[0]), launch.contiguous<T>(upstream),
                                   layout.gradients<T>(gradients));
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const at::Tensor logits = -composite_distances(arguments) / arguments.wide_scalar(kTemperature);
    const c10::SymDimVector rows = describe_rows(arguments);
    const at::Tensor target =
        (labelled_ ? arguments.tensor(2).to(at::kLong)
                   : at::arange(rows.back(), logits.options().dtype(at::kLong)))
            .expand_symint(rows);
    const at::Tensor counted = target != (labelled_ ? arguments.setting(kIgnoreIndex) : -1);
    const at::Tensor column = at::where(counted, target, 0).unsqueeze(-1);
    const double smoothing = arguments.call.numbers[kSmoothing];
    const auto cross_entropy = [&](const at::Tensor& of) {
      const at::Tensor log_p = of.log_softmax(-1);
      return (smoothing - 1) * log_p.gather(-1, column).squeeze(-1) - smoothing * log_p.mean(-1);
    };
    at::Tensor loss = cross_entropy(logits);
    at::Tensor spoilt = spoilt_rows(arguments, 0);
    if (arguments.setting(kSymmetric) != 0) {
      loss = (loss + cross_entropy(logits.mT())) / 2;
      spoilt = spoilt.any(-1, true);
    }
    loss = at::where(counted, spoil(loss, spoilt | spoilt_rows(arguments, 1).any(-1, true)), 0.0);
    if (reduction(arguments) == kNoReduction) return {loss};
    return {reduction(arguments) == kSum ? loss.sum() : loss.sum() / counted.sum()};
  }

 private:
  enum ScalarIndex : std::size_t { kTemperature = 1, kSmoothing };
  enum SettingIndex : std::size_t { kSymmetric = 1, kReduction, kIgnoreIndex, kTaken, kSettings };

  static Signature make_signature(bool labelled) {
    Signature out = pair_signature(labelled ? "info_nce with target" : "info_nce", kSettings);
    if (labelled) out.tensors.push_back({"target", Role::kIntegers});
    out.scalars.push_back({"temperature", Role::kPositive});
    out.scalars.push_back({"label_smoothing", Role::kNonNegative});
    return out;
  }
  static Reduction reduction(const Arguments& arguments) {
    return static_cast<Reduction>(arguments.setting(kReduction));
  }

  static int input_of(const Arguments& arguments, int gradient) {
    return gradient <= kOfY ? gradient : arguments.scalar_input(gradient - kOfCurv);
  }
  static bool takes(const Arguments& arguments, int gradient) {
    return (arguments.setting(kTaken) >> gradient & 1) != 0 && input_of(arguments, gradient) >= 0;
  }

  void check_options(const Arguments& arguments, const c10::SymDimVector& rows) const {
    const at::Tensor& x = arguments.tensor(0);
    const at::Tensor& y = arguments.tensor(1);
    const bool symmetric = arguments.setting(kSymmetric) != 0;
    const double smoothing = arguments.call.numbers[kSmoothing];
    LF_REQUIRE(ValueError, arguments, !arguments.scalar_tensor(kSmoothing) && smoothing <= 1,
               "label_smoothing must be a float between 0 and 1, got ", smoothing);
    LF_REQUIRE(ValueError, arguments,
               arguments.setting(kReduction) >= 0 && arguments.setting(kReduction) <= 2,
               "unknown reduction ", arguments.setting(kReduction));
    if (!labelled_) {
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
    const at::Tensor& target = arguments.tensor(2);
    LF_REQUIRE(ValueError, arguments,
               target.dim() > 0 && target.sym_size(-1) == rows.back() &&
                   at::is_expandable_to(target.sym_sizes(), rows),
               "target must have one label per row of x, shape ", c10::SymIntArrayRef(rows),
               ", got shape ", target.sym_sizes());
  }

  template <class T>
  Contrast<T> contrast(Launch& launch, const PairLayout& layout) const {
    const Arguments& arguments = launch.arguments;
    Contrast<T> out{nullptr, arguments.setting(kIgnoreIndex), launch.scalar<T>(kTemperature),
                    static_cast<T>(arguments.call.numbers[kSmoothing]),
                    arguments.setting(kSymmetric) != 0};
    if (labelled_)
      out.target =
          checked_labels(launch, arguments.tensor(2), layout.x_grid(), 1, out.ignore_index);
    return out;
  }

  bool labelled_;
};

}  // namespace

Tensors with_taken(const Arguments& arguments, at::TensorList saved, int64_t wanted) {
  const Call& call = arguments.call;
  if ((wanted & ~call.settings.back()) == 0) return saved.vec();
  std::vector<int64_t> settings = call.settings.vec();
  settings.back() = wanted;
  const Tensors outputs = run_kernel({call.op, call.inputs, call.numbers, settings});
  return {outputs.begin() + 1, outputs.end()};
}

const int64_t* checked_labels(Launch& launch, const at::Tensor& target, const Grid& grid,
                              std::size_t classes, std::optional<int64_t> ignore_index) {
  const Arguments& arguments = launch.arguments;
  const int64_t* labels =
      launch.contiguous<int64_t>(target.sizes() == grid.shape ? target : target.expand(grid.shape));
  const int64_t count = arguments.tensor(classes).size(-2);
  const int64_t readable = launch.backend.host_memory ? grid.outer() * grid.inner() : 0;
  for (int64_t row = 0; row < readable; ++row) {
    const int64_t label = labels[row];
    LF_REQUIRE(ValueError, arguments, label == ignore_index || (label >= 0 && label < count),
               "target has the label ", label, " in row ", row, ", but ", arguments.name(classes),
               " has ", count, " rows",
               ignore_index ? c10::str(" and ignore_index is ", *ignore_index) : "");
  }
  return labels;
}

void add_contrast_operators(Operators& operators) {
  operators.push_back(std::make_unique<InfoNce>(false));
  operators.push_back(std::make_unique<InfoNce>(true));
}

}  // namespace lf

// The guided Euler step, and the measures of a path's steps.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "csrc/flow_arguments.h"
#include "csrc/wide.h"
#include "kernels/math/flow.h"

namespace lf {
namespace {

class GuidedStepOperator final : public Operator {
  enum Input { kZ, kCond, kUncond, kInputs };
  enum ScalarIndex { kDt, kGuidance, kRescale };

 public:
  GuidedStepOperator()
      : Operator({"guided_step",
                  {{"z", Role::kValues}, {"v_cond", Role::kValues}, {"v_uncond", Role::kValues}},
                  {{"dt", Role::kPerRow},
                   {"guidance", Role::kPerRow},
                   {"rescale", Role::kNonNegative}}}) {}

  Outputs describe(const Arguments& arguments) const override {
    const at::Tensor& z = arguments.tensor(kZ);
    LF_REQUIRE(ValueError, arguments, z.dim() > 0, "z must have shape (B, ...), got shape []");
    require_same_shapes(arguments, kInputs);
    for (const std::size_t k : {kDt, kGuidance}) {
      const at::Tensor* given = arguments.scalar_tensor(k);
      LF_REQUIRE(ValueError, arguments,
                 !given || given->dim() == 0 ||
                     (given->dim() == 2 &&
                      (given->sym_size(0) == 1 || given->sym_size(0) == z.sym_size(0))),
                 signature.scalars[k].name, " must be one value, or one for each of the ",
                 z.sym_size(0), " samples, got ", given->sym_numel());
    }
    return {{c10::SymDimVector(z.sym_sizes()), arguments.result_type}};
  }

  bool writes_halves() const override { return true; }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    const at::TensorList inputs = launch.arguments.call.inputs.slice(0, kInputs);
    const Samples z(launch, inputs[kZ], stored_together(launch, inputs));
    const Samples v(launch, inputs.slice(kCond), stored_together(launch, inputs.slice(kCond)));
    with_flow_kernels(launch, [&]<class T>(const FlowKernels<T>& kernels) {
      kernels.guided_step(launch, problem<T>(launch, z[0], v), destination(outputs[0]));
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList /*saved*/,
                Tensors& gradients) const override {
    const at::TensorList inputs = launch.arguments.call.inputs.slice(0, kInputs);
    const at::ScalarType z_type = stored_together(launch, inputs);
    const at::ScalarType v_type = stored_together(launch, inputs.slice(kCond));
    const Samples v(launch, inputs.slice(kCond), v_type);
    const Samples given(launch, upstream,
                        upstream.scalar_type() == z_type ? z_type : launch.arguments.compute_type);
    with_flow_kernels(launch, [&]<class T>(const FlowKernels<T>& kernels) {
      const auto of_scalar = [&](std::size_t k) {
        return launch.gradient<T>(gradients, launch.arguments.scalar_input(k),
                                  {upstream.size(0), 1});
      };
      kernels.guided_step_backward(launch, problem<T>(launch, {{}, format_of(z_type)}, v),
                                   {given[0], stored_gradient(launch, gradients, kZ, z_type),
                                    stored_gradient(launch, gradients, kCond, v_type),
                                    stored_gradient(launch, gradients, kUncond, v_type),
                                    of_scalar(kDt), of_scalar(kGuidance), of_scalar(kRescale)});
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const auto rows = [&](int k) {
      return arguments.tensor(k).to(at::kDouble).unsqueeze(-1).flatten(1);
    };
    const auto scalar = [&](std::size_t k) { return Wide(arguments.wide_scalar(k)); };
    const auto spread = [](const Wide& values) {
      const at::Tensor shifted = values.tensor() - values.tensor().slice(1, 0, 1);
      return Wide((shifted - shifted.mean(1, true)).square().sum(1, true));
    };
    const Wide cond(rows(kCond));
    const Wide velocity = guided(cond, Wide(rows(kUncond)), scalar(kGuidance));
    Wide factor = scalar(kDt);
    if (arguments.scalar_tensor(kRescale) || arguments.call.numbers[kRescale] != 0) {
      factor = step_factor(factor, scalar(kRescale), spread(cond), spread(velocity));
    }
    return {(rows(kZ) + (factor * velocity).tensor()).reshape_as(arguments.tensor(kZ))};
  }

 private:
  template <class T>
  static GuidedStep<T> problem(Launch& launch, const Source& state, const Samples& velocities) {
    const Arguments& arguments = launch.arguments;
    const at::Tensor& z = arguments.tensor(kZ);
    const Grid samples{z.sizes().slice(0, 1)};
    const Scalar<T> rescale = launch.scalar<T>(kRescale);
    LF_REQUIRE(ValueError, arguments, rescale.constant <= 1, "rescale must be from 0 to 1, got ",
               rescale.constant);
    return {z.size(0),
            z.numel() / z.size(0),
            state,
            velocities[0],
            velocities[1],
            launch.scalar<T>(kDt, samples),
            launch.scalar<T>(kGuidance, samples),
            rescale};
  }
};

// (kStepMeasures, T, B) for a whole path, where the chord is the last "step"; the same with T = 1
// for a window of three states; or (B,) for the length alone of one step. The setting says whether
// norms are the RMS over points.
class PathOperator final : public Operator {
  enum Window { kTo, kFrom, kBefore };

 public:
  enum Kind { kWhole = 1, kPair = 2, kWindow = 3 };  // by the number of tensors

  PathOperator(Kind kind, bool masked)
      : Operator(with_lengths(make_signature(kind), masked)), kind_(kind), whole_(kind == kWhole) {}

  Outputs describe(const Arguments& arguments) const override {
    const c10::SymIntArrayRef sizes = arguments.tensor(0).sym_sizes();
    bool fits = std::ssize(sizes) > batch_dim() + (is_rms(arguments) ? 2 : 0);
    for (int64_t k = 0; k < std::ssize(sizes); ++k) fits &= k == batch_dim() || sizes[k] > 0;
    LF_REQUIRE(ValueError, arguments, fits, arguments.name(0), " must have shape (",
               whole_ ? "T, " : "", is_rms(arguments) ? "B, frames, ..., xyz" : "B, ...",
               "), of which only B may be 0, got shape ", sizes);
    require_same_shapes(arguments, kind_);
    require_lengths(arguments, sizes.slice(batch_dim(), 1), batch_dim() + 1);
    if (kind_ == kPair) return {{{sizes[0]}, arguments.compute_type}};
    return {{{int64_t{kStepMeasures}, whole_ ? sizes[0] : 1, sizes[batch_dim()]},
             arguments.compute_type}};
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    const Arguments& arguments = launch.arguments;
    const at::TensorList inputs = arguments.call.inputs.slice(0, kind_);
    const Samples states(launch, inputs, stored_together(launch, inputs), batch_dim(),
                         batch_dim() + 1, Samples::kByRowsOrColumns);
    const Clips clips = clips_of(launch, batch_dim(), batch_dim() + 1);
    const int64_t point_size = is_rms(arguments) ? inputs[0].size(-1) : 0;
    with_flow_kernels(launch, [&]<class T>(const FlowKernels<T>& kernels) {
      T* out = outputs[0].mutable_data_ptr<T>();
      if (kind_ == kPair) {
        kernels.distance(launch, {clips, point_size, false, states[kTo], states[kFrom]}, out);
      } else if (whole_) {
        kernels.path_steps(launch, {clips, point_size, inputs[0].size(0), states[0]}, out);
      } else {
        kernels.path_steps(
            launch, {clips, point_size, 1, {}, states[kBefore], states[kFrom], states[kTo]}, out);
      }
    });
  }

  void backward(Launch& launch, const at::Tensor& /*upstream*/, at::TensorList /*saved*/,
                Tensors& /*gradients*/) const override {
    LF_REQUIRE(NotImplementedError, launch.arguments, false, "path statistics have no gradient");
  }

  Tensors composite(const Arguments& arguments) const override {
    const WideClips clips(arguments, batch_dim() + 1);
    const auto given = [&](int k) { return clips.masked(arguments.tensor(k).detach()); };
    const at::Tensor states = given(0);
    at::Tensor step;
    at::Tensor previous;
    if (whole_) {
      const at::Tensor first = states.slice(0, 0, 1);
      const at::Tensor none = at::zeros_like(first);
      const at::Tensor steps = states.slice(0, 1) - states.slice(0, 0, -1);
      step = at::cat({steps, states.slice(0, -1) - first});
      previous = at::cat({at::cat({none, steps}).slice(0, 0, -1), none});
    } else {
      const at::Tensor from = given(kFrom);
      step = (states - from).unsqueeze(0);
      previous = (from - (kind_ == kWindow ? given(kBefore) : from)).unsqueeze(0);
    }
    const auto dot = [](const at::Tensor& a, const at::Tensor& b) { return (a * b).sum({-2, -1}); };
    const at::Tensor change = step - previous;
    const at::Tensor bb = dot(step, step);
    const at::Tensor dd = dot(change, change);
    const at::Tensor turn = turn_angle(Wide(bb), Wide(dd), Wide(dot(step, change))).tensor();
    const at::Tensor one = clips.lengths.clamp_max(1);  // NaN for a length out of range
    const at::Tensor points =
        is_rms(arguments) ? clips.lengths * (states.sym_size(-1) / arguments.tensor(0).sym_size(-1))
                          : one;
    if (kind_ == kPair) return {(bb / points).sqrt().squeeze(0)};
    return {at::stack({(bb / points).sqrt(), turn * one, (dd / points).sqrt()})};
  }

 private:
  static Signature make_signature(Kind kind) {
    if (kind == kWhole) return {"path_stats", {{"states", Role::kValues}}, {}, 1};
    if (kind == kPair) return {"distance", {{"a", Role::kValues}, {"b", Role::kValues}}, {}, 1};
    return {"PathTracker",
            {{"state", Role::kValues},
             {"the last state", Role::kValues},
             {"the state before it", Role::kValues}},
            {},
            1};
  }

  static bool is_rms(const Arguments& arguments) { return arguments.setting(0) != 0; }
  int64_t batch_dim() const { return whole_ ? 1 : 0; }

  Kind kind_;
  bool whole_;
};

}  // namespace

void add_flow_operators(Operators& operators) {
  operators.push_back(std::make_unique<GuidedStepOperator>());
  for (const bool masked : {false, true}) {
    for (const auto kind : {PathOperator::kWhole, PathOperator::kPair, PathOperator::kWindow}) {
      operators.push_back(std::make_unique<PathOperator>(kind, masked));
    }
  }
}

}  // namespace lf

// The kinematic map, and the errors between joints.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "csrc/flow_arguments.h"
#include "csrc/wide.h"
#include "kernels/math/ground.h"

namespace lf {
namespace {

// Returns the joints, and the root's poses for the backward pass.
class RecoverOperator final : public Operator {
  enum Input { kData, kMean, kStd };
  enum Setting { kJoints, kReverseYaw, kSettings };

 public:
  explicit RecoverOperator(bool normalised)
      : Operator(make_signature(normalised)), normalised_(normalised) {}

  Outputs describe(const Arguments& arguments) const override {
    constexpr int64_t kMostFeatures = int64_t{1} << 30;  // a frame is indexed by an int
    const c10::SymIntArrayRef sizes = arguments.tensor(kData).sym_sizes();
    const int64_t joints = arguments.setting(kJoints);
    LF_REQUIRE(ValueError, arguments, joints >= 1 && joints < kMostFeatures,
               "joints_num must be a positive number of joints, got ", joints);
    const int64_t needed = kFirstJoint + 3 * (joints - 1);
    LF_REQUIRE(ValueError, arguments,
               sizes.size() >= 2 && sizes.back() >= needed && sizes.back() < kMostFeatures,
               "data must have shape (..., frames, features), with at least ", needed,
               " features for joints_num=", joints, ", got shape ", sizes);
    const bool mixed_up =
        (joints == 21 && sizes.back() == 263) || (joints == 22 && sizes.back() == 251);
    LF_REQUIRE(ValueError, arguments, !mixed_up, "joints_num is ", joints, " but data has ",
               sizes.back(), " features; HumanML3D has 22 and 263, and KIT has 21 and 251");
    for (std::size_t k = kMean; k < signature.tensors.size(); ++k) {
      const c10::SymIntArrayRef given = arguments.tensor(k).sym_sizes();
      LF_REQUIRE(ValueError, arguments, given == sizes.slice(sizes.size() - 1), arguments.name(k),
                 " must have one entry per feature, shape [", sizes.back(), "], got shape ", given);
    }

    const c10::SymDimVector lead(sizes.slice(0, sizes.size() - 2));
    const c10::SymInt& frames = sizes[sizes.size() - 2];
    Outputs out{{lead, arguments.result_type}, {lead, arguments.compute_type}};
    out[0].sizes.append({frames, joints, 3});
    out[1].sizes.append({int64_t{kPosePlanes}, frames});
    return out;
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    with_flow_kernels(launch, [&]<class T>(const FlowKernels<T>& kernels) {
      const at::Tensor data = used_features(launch);
      kernels.recover(launch, problem<T>(launch, data), outputs[1].mutable_data_ptr<T>(),
                      outputs[0].mutable_data_ptr<T>());
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                Tensors& gradients) const override {
    const Arguments& arguments = launch.arguments;
    const bool learns_statistics = normalised_ && (launch.wants(kMean) || launch.wants(kStd));
    const at::Tensor found = launch.empty(arguments.tensor(kData).sizes(), arguments.compute_type);
    with_flow_kernels(launch, [&]<class T>(const FlowKernels<T>& kernels) {
      const at::Tensor data = used_features(launch);
      const Motion<T> motion = problem<T>(launch, data);
      kernels.recover_backward(
          launch, motion,
          {launch.contiguous<T>(upstream), launch.contiguous<T>(saved[0]),
           learns_statistics ? nullptr : motion.std, found.mutable_data_ptr<T>()});
    });
    gradients[kData] = learns_statistics ? found * arguments.tensor(kStd) : found;
    if (!learns_statistics) return;
    gradients[kMean] = found;
    gradients[kStd] = (found * arguments.tensor(kData)).contiguous();
  }

  Tensors composite(const Arguments& arguments) const override {
    const int64_t others = arguments.setting(kJoints) - 1;
    at::Tensor data = arguments.tensor(kData).to(at::kDouble);
    if (normalised_) data = data * arguments.tensor(kStd) + arguments.tensor(kMean);
    const at::Tensor rates = data.narrow(-1, 0, kHeight);
    const at::Tensor delayed =
        at::cat({at::zeros_like(rates.slice(-2, 0, 1)), rates.slice(-2, 0, -1)}, -2);
    const auto rate = [&](Feature feature) { return delayed.narrow(-1, feature, 1); };

    const at::Tensor yaw = 2 * yaw_sign(arguments) * rate(kYawRate).cumsum(-2);
    const Heading<Wide> heading{Wide(yaw.cos()), Wide(yaw.sin())};
    const Planar<Wide> move = heading.turn({Wide(rate(kVelocityX)), Wide(rate(kVelocityZ))});
    const at::Tensor local = data.narrow(-1, kFirstJoint, 3 * others).unflatten(-1, {others, 3});
    const Planar<Wide> turned =
        heading.turn({Wide(local.select(-1, 0)), Wide(local.select(-1, 2))});
    const auto placed = [](const Wide& moves, const Wide& offsets) {
      const at::Tensor root = moves.tensor().cumsum(-2);
      return at::cat({root, root + offsets.tensor()}, -1);
    };
    const at::Tensor heights = at::cat({data.narrow(-1, kHeight, 1), local.select(-1, 1)}, -1);
    return {at::stack({placed(move.x, turned.x), heights, placed(move.z, turned.z)}, -1)};
  }

 private:
  static Signature make_signature(bool normalised) {
    if (!normalised) return {"recover_from_ric", {{"data", Role::kValues}}, {}, kSettings};
    return {"recover_from_ric with mean and std",
            {{"data", Role::kValues}, {"mean", Role::kValues}, {"std", Role::kValues}},
            {},
            kSettings};
  }

  static double yaw_sign(const Arguments& arguments) {
    return arguments.setting(kReverseYaw) != 0 ? -1 : 1;
  }

  // Only those that place the joints are copied, if any are.
  static at::Tensor used_features(Launch& launch) {
    const at::Tensor& data = launch.arguments.tensor(kData);
    if (data.stride(-1) == 1 && data.scalar_type() == launch.arguments.compute_type) return data;
    const at::Tensor used =
        data.narrow(-1, 0, kFirstJoint + 3 * (launch.arguments.setting(kJoints) - 1));
    return packed(launch, used, launch.stored_as(data.scalar_type()));
  }

  template <class T>
  Motion<T> problem(Launch& launch, const at::Tensor& data) const {
    const Arguments& arguments = launch.arguments;
    const std::size_t rank = data.dim();
    const Grid grid{data.sizes().slice(0, rank - 1), rank - 2};
    Motion<T> motion{grid.outer(),
                     grid.inner(),
                     arguments.tensor(kData).size(-1),
                     arguments.setting(kJoints),
                     yaw_sign(arguments),
                     launch.strided<T>(data, grid)};
    if (normalised_) {
      motion.mean = launch.contiguous<T>(arguments.tensor(kMean));
      motion.std = launch.contiguous<T>(arguments.tensor(kStd));
    }
    return motion;
  }

  bool normalised_;
};

class JointErrorOperator final : public Operator {
  enum Input { kJoints, kTarget, kInputs };

 public:
  JointErrorOperator(bool rms, bool masked)
      : Operator(with_lengths(
            {rms ? "rms" : "mpjpe", {{"joints", Role::kValues}, {"target", Role::kValues}}, {}},
            masked)),
        rms_(rms) {}

  Outputs describe(const Arguments& arguments) const override {
    const c10::SymIntArrayRef sizes = arguments.tensor(kJoints).sym_sizes();
    const int64_t frames = frame_dim(arguments);
    LF_REQUIRE(ValueError, arguments,
               frames >= 0 && sizes.back() == 3 && sizes[frames] > 0 && sizes[frames + 1] > 0,
               "joints must have shape (..., frames, joints, 3), with at least one frame and one "
               "joint, got shape ",
               sizes);
    require_same_shapes(arguments, kInputs);
    require_lengths(arguments, sizes.slice(0, frames), frames);
    return {{c10::SymDimVector(sizes.slice(0, frames)), arguments.compute_type}};
  }

  void forward(Launch& launch, Tensors& outputs) const override {
    if (outputs[0].numel() == 0) return;
    with_problem(launch, [&]<class T>(const FlowKernels<T>& kernels, const ClipDistance& problem,
                                      at::ScalarType /*stored*/) {
      kernels.distance(launch, problem, outputs[0].mutable_data_ptr<T>());
    });
  }

  void backward(Launch& launch, const at::Tensor& upstream, at::TensorList /*saved*/,
                Tensors& gradients) const override {
    with_problem(launch, [&]<class T>(const FlowKernels<T>& kernels, const ClipDistance& problem,
                                      at::ScalarType stored) {
      kernels.distance_backward(launch, problem, launch.contiguous<T>(upstream),
                                stored_gradient(launch, gradients, kJoints, stored),
                                stored_gradient(launch, gradients, kTarget, stored));
    });
  }

  Tensors composite(const Arguments& arguments) const override {
    const WideClips clips(arguments, frame_dim(arguments));
    const at::Tensor& joints = arguments.tensor(kJoints);
    const at::Tensor gaps = clips.masked(joints) - clips.masked(arguments.tensor(kTarget));
    const at::Tensor squared = gaps.reshape_as(joints).square().sum(-1);
    const auto mean = [&](const at::Tensor& values) {
      return values.mean(-1).sum(-1) / clips.lengths;
    };
    return {rms_ ? root(Wide(mean(squared))).tensor() : mean(root(Wide(squared)).tensor())};
  }

 private:
  static int64_t frame_dim(const Arguments& arguments) {
    return arguments.tensor(kJoints).dim() - 3;
  }

  template <class F>
  void with_problem(Launch& launch, const F& body) const {
    const at::TensorList inputs = launch.arguments.call.inputs.slice(0, kInputs);
    const int64_t frames = frame_dim(launch.arguments);
    const at::ScalarType stored = stored_together(launch, inputs);
    const Samples joints(launch, inputs, stored, 0, frames);
    const ClipDistance problem{clips_of(launch, 0, frames), 3, !rms_, joints[kJoints],
                               joints[kTarget]};
    with_flow_kernels(launch, [&](const auto& kernels) { body(kernels, problem, stored); });
  }

  bool rms_;
};

}  // namespace

void add_motion_operators(Operators& operators) {
  for (const bool option : {false, true}) {
    operators.push_back(std::make_unique<RecoverOperator>(option));
    operators.push_back(std::make_unique<JointErrorOperator>(false, option));
    operators.push_back(std::make_unique<JointErrorOperator>(true, option));
  }
}

}  // namespace lf

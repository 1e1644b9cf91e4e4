// The composites of the flow and motion ops.
#include "kernels/api/flow.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "csrc/composite/composites.h"
#include "csrc/composite/tensor_number.h"
#include "kernels/math/flow/steps.h"
#include "kernels/math/flow/yaw.h"

namespace lf::composite {
namespace {

using N = TensorNumber;

struct FrameMask {
  FrameMask(const at::Tensor& clips, const at::Tensor& given, int64_t frame_dim)
      : frame_dim(frame_dim) {
    const auto options = at::device(clips.device()).dtype(at::kDouble);
    const c10::SymInt frames = clips.dim() > frame_dim ? clips.sym_size(frame_dim) : 1;
    lengths = at::ones({}, options) * frames;
    if (!given.defined()) return;
    valid = (at::arange(frames, options) < given.unsqueeze(-1)).unsqueeze(-1);
    lengths = at::where((given >= 1) & (given <= lengths), given.to(at::kDouble), NAN);
  }

  // (..., frames, frame_size) in float64, with zeros for padding.
  at::Tensor masked(const at::Tensor& clips) const {
    at::Tensor values = clips.to(at::kDouble);
    while (values.dim() < frame_dim + 2) values = values.unsqueeze(-1);
    values = values.flatten(frame_dim + 1);
    return valid.defined() ? at::where(valid, values, 0.0) : values;
  }

  int64_t frame_dim;
  at::Tensor valid;    // (..., frames, 1); undefined without lengths
  at::Tensor lengths;  // with NaN for one out of range
};

}  // namespace

at::Tensor guided_step(const at::Tensor& z, const at::Tensor& v_cond, const at::Tensor& v_uncond,
                       const at::Tensor& dt, const at::Tensor& guidance,
                       const at::Tensor& rescale) {
  const auto rows = [](const at::Tensor& samples) {
    return N(samples.to(at::kDouble).unsqueeze(-1).flatten(1));
  };
  const auto spread = [](const N& values) {
    const at::Tensor shifted = values.tensor() - values.tensor().slice(1, 0, 1);
    return N((shifted - shifted.mean(1, true)).square().sum(1, true));
  };
  const N cond = rows(v_cond);
  const N velocity = guided(cond, rows(v_uncond), N(guidance));
  const N factor =
      rescale.defined() ? step_factor(N(dt), N(rescale), spread(cond), spread(velocity)) : N(dt);
  return (rows(z) + factor * velocity).tensor().reshape_as(z);
}

at::Tensor path_measures(at::TensorList states, const at::Tensor& lengths, bool rms) {
  const bool whole = states.size() == 1;
  const FrameMask mask(states[0], lengths, whole ? 2 : 1);
  const auto given = [&](std::size_t k) { return mask.masked(states[k].detach()); };
  const at::Tensor latest = given(0);
  at::Tensor step;
  at::Tensor previous;
  if (whole) {
    const at::Tensor first = latest.slice(0, 0, 1);
    const at::Tensor none = at::zeros_like(first);
    const at::Tensor steps = latest.slice(0, 1) - latest.slice(0, 0, -1);
    step = at::cat({steps, latest.slice(0, -1) - first});
    previous = at::cat({at::cat({none, steps}).slice(0, 0, -1), none});
  } else {
    const at::Tensor from = given(1);
    step = (latest - from).unsqueeze(0);
    previous = (from - given(states.size() - 1)).unsqueeze(0);
  }
  const auto dot = [](const at::Tensor& a, const at::Tensor& b) { return (a * b).sum({-2, -1}); };
  const at::Tensor change = step - previous;
  const at::Tensor bb = dot(step, step);
  const at::Tensor dd = dot(change, change);
  const at::Tensor turn = turn_angle(N(bb), N(dd), N(dot(step, change))).tensor();
  const at::Tensor one = mask.lengths.clamp_max(1);  // NaN for a length out of range
  const at::Tensor points =
      rms ? mask.lengths * (latest.sym_size(-1) / states[0].sym_size(-1)) : one;
  if (states.size() == 2) return (bb / points).sqrt().squeeze(0);
  return at::stack({(bb / points).sqrt(), turn * one, (dd / points).sqrt()});
}

at::Tensor recover_from_ric(const at::Tensor& data, const at::Tensor& mean, const at::Tensor& std,
                            int64_t joints, double yaw_sign) {
  const at::Tensor features =
      mean.defined() ? data.to(at::kDouble) * std + mean : data.to(at::kDouble);
  const at::Tensor rates = features.narrow(-1, 0, kHeight);
  const at::Tensor delayed =
      at::cat({at::zeros_like(rates.slice(-2, 0, 1)), rates.slice(-2, 0, -1)}, -2);
  const auto rate = [&](Feature feature) { return delayed.narrow(-1, feature, 1); };

  const at::Tensor yaw = 2 * yaw_sign * rate(kYawRate).cumsum(-2);
  const Heading<N> heading{N(yaw.cos()), N(yaw.sin())};
  const Planar<N> move = heading.turn({N(rate(kVelocityX)), N(rate(kVelocityZ))});
  const at::Tensor local =
      features.narrow(-1, kFirstJoint, 3 * (joints - 1)).unflatten(-1, {joints - 1, 3});
  const Planar<N> turned = heading.turn({N(local.select(-1, 0)), N(local.select(-1, 2))});
  const auto placed = [](const N& moves, const N& offsets) {
    const at::Tensor root = moves.tensor().cumsum(-2);
    return at::cat({root, root + offsets.tensor()}, -1);
  };
  const at::Tensor heights = at::cat({features.narrow(-1, kHeight, 1), local.select(-1, 1)}, -1);
  return at::stack({placed(move.x, turned.x), heights, placed(move.z, turned.z)}, -1);
}

at::Tensor joint_error(const at::Tensor& joints, const at::Tensor& target,
                       const at::Tensor& lengths, bool rms) {
  const FrameMask mask(joints, lengths, joints.dim() - 3);
  const at::Tensor squared =
      (mask.masked(joints) - mask.masked(target)).reshape_as(joints).square().sum(-1);
  const auto mean = [&](const at::Tensor& values) {
    return values.mean(-1).sum(-1) / mask.lengths;
  };
  return rms ? safe_sqrt(N(mean(squared))).tensor() : mean(safe_sqrt(N(squared)).tensor());
}

}  // namespace lf::composite

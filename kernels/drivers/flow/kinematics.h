// The kinematic map: scans along a clip give the root's poses, then each frame places its joints.
// The scans are in double, so a long clip does not drift. api/flow.h has a frame's layout.
#pragma once

#include "kernels/drivers/flow/thread_group.h"
#include "kernels/math/flow/yaw.h"

namespace lf::inline LF_TARGET {

// One de-normalised feature of the accessor's frames, which are `stride` apart from `frame` on.
template <class T, class At>
LF_DEVICE_FN auto feature_at(const Motion<T>& motion, const At& at, const T* frame, int64_t stride,
                             Feature feature) {
  const auto value = at.load(frame + feature, stride);
  return motion.mean ? value * motion.std[feature] + motion.mean[feature] : value;
}

// The accessor's de-normalised components of one frame's joints.
template <class T, class At>
LF_DEVICE_FN auto joints_at(const Motion<T>& motion, const At& at, const T* frame) {
  const auto value = at.load(frame + kFirstJoint);
  if (!motion.mean) return value;
  return value * at.load(motion.std + kFirstJoint) + at.load(motion.mean + kFirstJoint);
}

// The heading as an accessor on triples needs it: y is not turned.
template <class T, class At>
LF_DEVICE_FN auto heading_by_axis(const At& at, T cos, T sin) {
  return Heading<decltype(at.by_axis(cos, 1, cos))>{at.by_axis(cos, 1, cos),
                                                    at.by_axis(sin, 0, sin)};
}

// Frame t's rates give the pose of frame t + 1.
template <class T>
struct TraceRoot {
  Motion<T> motion;
  T* poses;

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t clip, int64_t /*piece*/) const {
    using N = typename Group::template Number<double>;
    const auto plane = [&](int k) { return poses + (clip * kPosePlanes + k) * motion.frames; };
    for (int k = 0; group.leads() && k < kPosePlanes; ++k) plane(k)[0] = k == kCos ? 1 : 0;

    const T* first = row_at(motion.data, clip, 0);
    N half_yaw(0);
    Planar<N> position{N(0), N(0)};
    group.in_order(motion.frames - 1, [&](const auto& at) {
      const auto read = [&](Feature feature) {
        return feature_at(motion, at, first, motion.data.inner_stride, feature);
      };
      const Planar<N> velocity{read(kVelocityX), read(kVelocityZ)};
      const Heading<N> heading =
          heading_of_half(group.scan(motion.yaw_sign * read(kYawRate), half_yaw));
      const Planar<N> move = heading.turn(velocity);
      at.store(heading.cos, plane(kCos) + 1);
      at.store(heading.sin, plane(kSin) + 1);
      at.store(group.scan(move.x, position.x), plane(kRootX) + 1);
      at.store(group.scan(move.z, position.z), plane(kRootZ) + 1);
    });
  }
};

template <class T>
struct PlaceJoints {
  Motion<T> motion;
  const T* poses;
  T* out;

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t clip, int64_t frame) const {
    const T* pose = poses + clip * kPosePlanes * motion.frames + frame;
    const T cos = pose[kCos * motion.frames];
    const T sin = pose[kSin * motion.frames];
    const T x = pose[kRootX * motion.frames];
    const T z = pose[kRootZ * motion.frames];
    const T* features = row_at(motion.data, clip, frame);
    T* root = out + (clip * motion.frames + frame) * motion.joints * 3;
    if (group.leads()) {
      root[0] = x;
      root[1] = feature_at(motion, Element<T>{0}, features, 1, kHeight);
      root[2] = z;
    }
    const auto local = [&](const auto& at) { return joints_at(motion, at, features); };
    group.template triples<T>(3 * (motion.joints - 1), [&](const auto& at) {
      const auto turned =
          heading_by_axis(at, cos, sin).turn(local(at), at.partner(local), at.by_axis(-1, 0, 1));
      at.store(turned + at.by_axis(x, 0, z), root + 3);
    });
  }
};

// The gradient of each frame's pose, as planes of `frames` values.
enum PoseGradPlane { kGradX, kGradZ, kGradYaw, kPoseGradPlanes };

// Writes a frame's whole gradient, with zeros where TraceRootBackward has the last word.
template <class T>
struct PlaceJointsBackward {
  Motion<T> motion;
  MotionGradients<T> grads;
  T* pose_grads;

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t clip, int64_t frame) const {
    using N = typename Group::template Number<T>;
    const T* pose = grads.poses + clip * kPosePlanes * motion.frames + frame;
    const T cos = pose[kCos * motion.frames];
    const T sin = pose[kSin * motion.frames];
    const T* features = row_at(motion.data, clip, frame);
    const T* root = grads.grad_output + (clip * motion.frames + frame) * motion.joints * 3;
    T* out = grads.data + (clip * motion.frames + frame) * motion.features;
    const int64_t count = 3 * (motion.joints - 1);

    const auto local = [&](const auto& at) { return joints_at(motion, at, features); };
    const auto grad_output = [&](const auto& at) { return at.load(root + 3); };
    Terms<N, kPoseGradPlanes> sums{};
    group.template triples<T>(count, [&](const auto& at) {
      const N side = at.by_axis(-1, 0, 1);
      const N grad = grad_output(at);
      const N back =
          heading_by_axis(at, cos, sin).inverse().turn(grad, at.partner(grad_output), side);
      at.store(grads.scale ? back * at.load(grads.scale + kFirstJoint) : back, out + kFirstJoint);
      sums =
          sums + Terms<N, kPoseGradPlanes>{{grad * at.by_axis(1, 0, 0), grad * at.by_axis(0, 0, 1),
                                            side * back * at.partner(local)}};
    });
    group.template each<T>(motion.features - kFirstJoint - count,
                           [&](const auto& at) { at.store(N(0), out + kFirstJoint + count); });

    const T x = group.total(sums[kGradX]);
    const T z = group.total(sums[kGradZ]);
    const T grad_yaw = group.total(sums[kGradYaw]);
    if (!group.leads()) return;
    T* grad = pose_grads + clip * kPoseGradPlanes * motion.frames + frame;
    grad[kGradX * motion.frames] = x + root[0];
    grad[kGradZ * motion.frames] = z + root[2];
    grad[kGradYaw * motion.frames] = grad_yaw;
    out[kYawRate] = out[kVelocityX] = out[kVelocityZ] = 0;
    out[kHeight] = grads.scale ? root[1] * grads.scale[kHeight] : root[1];
  }
};

// From the last frame back: frame t's rates get the gradient of every later pose.
template <class T>
struct TraceRootBackward {
  Motion<T> motion;
  MotionGradients<T> grads;
  const T* pose_grads;

  template <class Group>
  LF_DEVICE_FN void operator()(const Group& group, int64_t clip, int64_t /*piece*/) const {
    using N = typename Group::template Number<double>;
    const int64_t frames = motion.frames;
    const T* pose = grads.poses + clip * kPosePlanes * frames + frames - 1;
    const T* grad = pose_grads + clip * kPoseGradPlanes * frames + frames - 1;
    const T* features = row_at(motion.data, clip, frames - 2);
    T* out = grads.data + (clip * frames + frames - 2) * motion.features;

    Planar<N> later{N(0), N(0)};
    N later_yaw(0);
    group.in_order(frames - 1, [&](const auto& at) {
      const auto plane = [&](const T* planes, int k) { return at.load(planes + k * frames, -1); };
      const auto read = [&](Feature feature) {
        return feature_at(motion, at, features, -motion.data.inner_stride, feature);
      };
      const auto write = [&](Feature feature, const N& value) {
        at.store(grads.scale ? value * grads.scale[feature] : value, out + feature,
                 -motion.features);
      };
      const N x = group.scan(plane(grad, kGradX), later.x);
      const N z = group.scan(plane(grad, kGradZ), later.z);
      const Planar<N> back =
          Heading<N>{plane(pose, kCos), plane(pose, kSin)}.inverse().turn({x, z});
      const N grad_yaw =
          plane(grad, kGradYaw) + read(kVelocityX) * back.z - read(kVelocityZ) * back.x;
      write(kYawRate, 2 * motion.yaw_sign * group.scan(grad_yaw, later_yaw));
      write(kVelocityX, back.x);
      write(kVelocityZ, back.z);
    });
  }
};

}  // namespace lf::inline LF_TARGET

// The arguments and entry points of the kernels behind lorentzflow.flow and lorentzflow.motion.
#pragma once

#include "kernels/api/views.h"

namespace lf {

// Samples lie `inner_stride` apart in a Source. The velocities share a format. If that is 16-bit, z
// may have it too, and if z does, so may the result. A gradient has the format of its tensor.
template <class T>
struct GuidedStep {
  int64_t batch = 0;
  int64_t size = 0;
  Source z;  // the backward pass reads only its format
  Source cond;
  Source uncond;
  Scalar<T> dt;        // one per sample
  Scalar<T> guidance;  // one per sample
  Scalar<T> rescale;
};

// A null gradient is not needed. The scalars' gradients have one entry per sample.
template <class T>
struct GuidedGradients {
  Source grad_output;
  void* z = nullptr;
  void* cond = nullptr;
  void* uncond = nullptr;
  T* dt = nullptr;
  T* guidance = nullptr;
  T* rescale = nullptr;
};

// Clips of shape (batch, frames, frame_size). Frames past a clip's length are not read. The Sources
// of one problem share their format.
struct Clips {
  int64_t batch = 0;
  int64_t frames = 0;
  int64_t frame_size = 0;
  const int64_t* lengths = nullptr;  // (batch,); null means every frame
};

enum StepMeasure { kLength, kTurn, kAcceleration, kStepMeasures };

// The steps of a whole path and then its chord; or, when `states` is null, one step.
struct PathSteps {
  Clips clips;
  int64_t point_size = 0;  // when set, norms are the RMS over points of this many components
  int64_t count = 1;
  Source states = {};  // `count` batches of clips
  Source before = {};
  Source from = {};
  Source to = {};
};

// One distance between each clip of `a` and of `b`.
struct ClipDistance {
  Clips clips;
  int64_t point_size = 0;  // as in PathSteps
  bool mean = false;       // of the distances between points, of size 3, in place of their RMS
  Source a;
  Source b;
};

// A frame's features: half the yaw rate, the root's velocity and height, then the other joints.
enum Feature { kYawRate, kVelocityX, kVelocityZ, kHeight, kFirstJoint };
// The root's pose has one plane of `frames` values for each of these.
enum PosePlane { kCos, kSin, kRootX, kRootZ, kPosePlanes };

template <class T>
struct Motion {
  int64_t batch = 0;
  int64_t frames = 0;
  int64_t features = 0;
  int64_t joints = 0;
  double yaw_sign = 1;
  Strided<T> data;          // (batch, frames) rows
  const T* mean = nullptr;  // (features,); both or neither
  const T* std = nullptr;
};

template <class T>
struct MotionGradients {
  const T* grad_output = nullptr;  // (batch, frames, joints, 3)
  const T* poses = nullptr;        // from the forward pass
  const T* scale = nullptr;        // (features,): multiplies the de-normalised features' gradient
  T* data = nullptr;               // (batch, frames, features)
};

// Callers leave out empty problems.
template <class T>
struct FlowKernels {
  void (*guided_step)(Context&, const GuidedStep<T>&, Destination out);
  void (*guided_step_backward)(Context&, const GuidedStep<T>&, const GuidedGradients<T>&);
  // out: (kStepMeasures, count, batch)
  void (*path_steps)(Context&, const PathSteps&, T* out);
  void (*distance)(Context&, const ClipDistance&, T* out);
  // The gradients are contiguous, in the format of the clips, or null.
  void (*distance_backward)(Context&, const ClipDistance&, const T* grad_output, void* grad_a,
                            void* grad_b);
  // poses: (batch, kPosePlanes, frames); out: (batch, frames, joints, 3)
  void (*recover)(Context&, const Motion<T>&, T* poses, T* out);
  void (*recover_backward)(Context&, const Motion<T>&, const MotionGradients<T>&);
};

struct FlowBackend {
  FlowKernels<float> f32;
  FlowKernels<double> f64;
};

}  // namespace lf

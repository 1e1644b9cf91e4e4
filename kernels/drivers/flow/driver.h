// Hands the flow and motion functors to a back end's Engine, which
// kernels/drivers/flow/thread_group.h describes.
#pragma once

#include "kernels/drivers/entry_points.h"
#include "kernels/drivers/flow/clip_sums.h"
#include "kernels/drivers/flow/distances.h"
#include "kernels/drivers/flow/guided_step.h"
#include "kernels/drivers/flow/kinematics.h"

namespace lf::inline LF_TARGET {

template <class Engine, class T>
struct FlowDriver {
  // A frame's share of the scans, counted in elements.
  static constexpr int64_t kScanWork = 64;

  static bool rescales(const GuidedStep<T>& step) {
    return step.rescale.data || step.rescale.constant != 0;
  }

  // Calls body(S{}), where S is the type that `source` holds.
  template <class F>
  static void with_stored(const Source& source, const F& body) {
    with_format<T, Engine::kHalves>(source.data, source.format,
                                    [&]<class S>(const S*) { body(S{}); });
  }

  // Calls body(Z{}, V{}, R{}, `measures` as a constant).
  template <class F>
  static void with_guided_types(const GuidedStep<T>& step, Format result, bool measures,
                                const F& body) {
    const auto run = [&](auto... types) {
      measures ? body(types..., std::true_type{}) : body(types..., std::false_type{});
    };
    with_stored(step.cond, [&](auto velocity) {
      if (step.z.format == Format::kNative) return run(T{}, velocity, T{});
      if (result == Format::kNative) return run(velocity, velocity, T{});
      run(velocity, velocity, velocity);
    });
  }

  // A functor that takes no sums gets pieces of any size. Adjacent samples that share their
  // settings are then one long row, so that many short ones do not each occupy a group.
  template <class Functor>
  static void run_guided(Context& context, Functor functor, bool sums, const Source& third) {
    GuidedStep<T>& step = functor.step;
    const bool adjacent = step.cond.inner_stride == step.size &&
                          step.uncond.inner_stride == step.size && third.inner_stride == step.size;
    if (!sums && adjacent && step.dt.inner_stride == 0 && step.guidance.inner_stride == 0) {
      step.size *= step.batch;
      step.batch = 1;
    }
    functor.piece_size = sums ? step.size : min(step.size, Engine::kPiece);
    Engine::rows(context, step.batch, ceil_div(step.size, functor.piece_size),
                 3 * functor.piece_size, functor);
  }

  static void guided_step(Context& context, const GuidedStep<T>& step, Destination out) {
    with_guided_types(
        step, out.format, rescales(step), [&]<class Z, class V, class R, class M>(Z, V, R, M) {
          const GuidedForward<T, Z, V, R, M::value> functor{step, static_cast<R*>(out.data)};
          run_guided(context, functor, M::value, step.z);
        });
  }

  static void guided_step_backward(Context& context, const GuidedStep<T>& step,
                                   const GuidedGradients<T>& grads) {
    const bool measures = rescales(step) || grads.rescale;
    with_guided_types(step, grads.grad_output.format, measures,
                      [&]<class Z, class V, class R, class M>(Z, V, R, M) {
                        run_guided(context, GuidedBackward<T, Z, V, R, M::value>{step, grads},
                                   measures || grads.dt || grads.guidance, grads.grad_output);
                      });
  }

  template <class Measure>
  static void sum_clips(Context& context, const Clips& clips, const Measure& measure) {
    const int64_t size = clips.frames * clips.frame_size / Measure::kWidth;
    const int64_t chunk_size = min(size, Engine::kChunk);
    ClipSums<Measure> sums{measure, clips, chunk_size, ceil_div(size, chunk_size)};
    if (sums.chunks == 1) return Engine::sums(context, sums);
    const int64_t work = sums.chunks * Measure::kTerms * clips.batch;
    sums.partial = allocate<double>(context, measure.pieces() * work);
    Engine::sums(context, sums);
    Engine::rows(context, measure.pieces(), 1, work, sums);
  }

  static void path_steps(Context& context, const PathSteps& path, T* out) {
    constexpr int kRun = 4;
    const Source& layout = path.states.data ? path.states : path.to;
    with_stored(layout, [&]<class S>(S) {
      if (path.states.data) {
        sum_clips(context, path.clips, MeasureSteps<T, S, kRun>{path, out});
      } else {
        sum_clips(context, path.clips, MeasureSteps<T, S, 1>{path, out});
      }
    });
  }

  template <class F>
  static void with_measure(const ClipDistance& problem, T* out, const F& body) {
    with_stored(problem.a, [&]<class S>(S) {
      if (problem.mean) return body(MeasureDistance<T, S, true>{problem, out});
      body(MeasureDistance<T, S, false>{problem, out});
    });
  }

  static void distance(Context& context, const ClipDistance& problem, T* out) {
    with_measure(problem, out,
                 [&](const auto& measure) { sum_clips(context, problem.clips, measure); });
  }

  static void distance_backward(Context& context, const ClipDistance& problem, const T* grad_output,
                                void* grad_a, void* grad_b) {
    const int64_t size = problem.clips.frames * problem.clips.frame_size;
    const int64_t piece_size = problem.mean ? min(size, 3 * Engine::kPiece) : size;
    with_measure(problem, nullptr, [&]<class S, bool Mean>(const MeasureDistance<T, S, Mean>& of) {
      Engine::rows(context, problem.clips.batch, ceil_div(size, piece_size), 4 * piece_size,
                   DistanceBackward<T, S, Mean>{of, grad_output, static_cast<S*>(grad_a),
                                                static_cast<S*>(grad_b), piece_size});
    });
  }

  static void recover(Context& context, const Motion<T>& motion, T* poses, T* out) {
    Engine::rows(context, motion.batch, 1, kScanWork * motion.frames, TraceRoot<T>{motion, poses});
    Engine::frames(context, motion.batch, motion.frames, 3 * motion.joints,
                   PlaceJoints<T>{motion, poses, out});
  }

  static void recover_backward(Context& context, const Motion<T>& motion,
                               const MotionGradients<T>& grads) {
    T* pose_grads = allocate<T>(context, motion.batch * kPoseGradPlanes * motion.frames);
    Engine::frames(context, motion.batch, motion.frames, motion.features,
                   PlaceJointsBackward<T>{motion, grads, pose_grads});
    if (motion.frames == 1) return;
    Engine::rows(context, motion.batch, 1, kScanWork * motion.frames,
                 TraceRootBackward<T>{motion, grads, pose_grads});
  }

  static constexpr FlowKernels<T> kernels() {
    return {guided_step, guided_step_backward, path_steps, distance, distance_backward,
            recover,     recover_backward};
  }
};

}  // namespace lf::inline LF_TARGET

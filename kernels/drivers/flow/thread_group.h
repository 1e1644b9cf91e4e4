// The flow and motion kernels are functors, written once and run by a thread group: the lanes of a
// SIMD register on the CPU, and a block or a warp on the GPU. A group hands its functor an accessor
// `at`, which loads, prefetches and stores the group's current elements as a Group::Number<P> of
// precision P. They may be stored in 16 bits.
//
// Engine::rows(context, outer, inner, work, functor) calls functor(group, i, j) for each i and j:
//   group.each<P>(count, body)     body(at) for every element
//   group.sum<K>(count, body)      the totals, known to all, of the K Terms that body(at) returns
//   group.in_order(count, body)    body(at) on one tile after another, in double; it may call
//   group.scan(value, carry)       the inclusive running sum
//   group.leads()                  true for one member
//   group.first(row)               its first element, as a double
// An accessor on points reaches their xyz components as three accessors `at.part(k)`. `at.join`
// adds each point's three values, and `at.spread` turns one value for each point into three.
//
// Engine::frames is the same for short rows of xyz triples. Its group has `leads`, and
//   group.triples<P>(count, body)  where the accessor also has `by_axis` and `partner`
//   group.total(value)             the sum over the group
//
// Engine::sums(context, sums) runs the ClipSums of kernels/drivers/flow/clip_sums.h.
#pragma once

#include "kernels/api/flow.h"
#include "kernels/drivers/accessor.h"

namespace lf::inline LF_TARGET {

// An accessor on one component of a short row of triples.
template <class P>
struct Component : Element<P> {
  int axis;

  LF_FN explicit Component(int index) : Element<P>{index}, axis(index % 3) {}

  LF_FN P by_axis(P x, P y, P z) const { return axis == 0 ? x : axis == 1 ? y : z; }
  // read(accessor), with x and z exchanged.
  template <class F>
  LF_DEVICE_FN P partner(const F& read) const {
    return read(Element<P>{this->index + 2 - 2 * axis});
  }
};

template <class S>
LF_FN const S* sample_at(const Source& source, int64_t sample, int64_t outer = 0) {
  return static_cast<const S*>(source.data) + offset_of(source, outer, sample);
}

// A length out of range gives 0, and its results are NaN.
LF_FN int64_t valid_frames(const Clips& clips, int64_t clip) {
  const int64_t length = clips.lengths ? clips.lengths[clip] : clips.frames;
  return length < 1 || length > clips.frames ? 0 : length;
}
LF_FN int64_t valid_size(const Clips& clips, int64_t clip) {
  return valid_frames(clips, clip) * clips.frame_size;
}

}  // namespace lf::inline LF_TARGET

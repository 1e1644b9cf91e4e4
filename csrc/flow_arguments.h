// What the flow and motion ops share: their kernel table, and clips with lengths.
#pragma once

#include "csrc/launch.h"
#include "kernels/flow_backend.h"

namespace lf {

template <class F>
void with_flow_kernels(Launch& launch, const F& body) {
  if (launch.arguments.compute_type == at::kDouble) {
    body(launch.backend.flow->f64);
  } else {
    body(launch.backend.flow->f32);
  }
}

// The signature, or its twin "<name> with lengths", whose last tensor is the lengths.
Signature with_lengths(Signature signature, bool masked);
const at::Tensor* lengths_of(const Arguments& arguments);

// Tensors 1 to count − 1 must have the shape of tensor 0.
void require_same_shapes(const Arguments& arguments, std::size_t count);

// In the next three, the frames of tensor 0 lie along `frame_dim`.
void require_lengths(const Arguments& arguments, c10::SymIntArrayRef batch, int64_t frame_dim);
// The clips are dimensions [batch_dim, frame_dim). Lengths that the host can read are checked.
Clips clips_of(Launch& launch, int64_t batch_dim, int64_t frame_dim);

// Tensors of one shape as a kernel reads them: in place if it can, or else from copies held here.
// Each sample is the dimensions from `frame_dim` on, and dimension 0 is outer if batch_dim is 1.
class Samples {
 public:
  enum Order { kByRows, kByRowsOrColumns };

  Samples(Launch& launch, at::TensorList tensors, at::ScalarType dtype, int64_t batch_dim = 0,
          int64_t frame_dim = 1, Order order = kByRows);
  const Source& operator[](std::size_t k) const { return sources_[k]; }

 private:
  c10::SmallVector<Source, 3> sources_;
  c10::SmallVector<at::Tensor, 3> copies_;
};

// The one type in which a kernel reads all of `tensors`.
at::ScalarType stored_together(const Launch& launch, at::TensorList tensors);
// `tensor` in `dtype`, contiguous.
at::Tensor packed(Launch& launch, const at::Tensor& tensor, at::ScalarType dtype);
// Allocates gradients[input] if it is wanted, and returns its data or null.
void* stored_gradient(const Launch& launch, Tensors& gradients, int input, at::ScalarType dtype);

// For composites.
struct WideClips {
  WideClips(const Arguments& arguments, int64_t frame_dim);
  // (..., frames, frame_size) in float64, with zeros for padding.
  at::Tensor masked(const at::Tensor& clips) const;

  int64_t frame_dim;
  at::Tensor valid;    // (..., frames, 1); undefined without lengths
  at::Tensor lengths;  // in float64, with NaN for one out of range
};

}  // namespace lf

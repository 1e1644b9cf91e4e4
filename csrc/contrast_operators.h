// What info_nce shares with the losses that contain it. Its settings are: space_only, symmetric,
// reduction, ignore_index, and a mask of the gradients to take along with a reduced loss.
#pragma once

#include <array>

#include "csrc/launch.h"

namespace lf {

enum Reduction : std::int64_t { kNoReduction, kMean, kSum };

// Bits of the mask. The gradients follow the loss in the outputs, empty if they are not in it.
enum ContrastGradient : int { kOfX, kOfY, kOfCurv, kOfTemperature, kContrastGradients };

// The saved outputs of a loss whose last setting is that mask, with at least the gradients in
// `wanted`. A graph traced without gradients has taken none, and then the loss runs again.
Tensors with_taken(const Arguments& arguments, at::TensorList saved, int64_t wanted);

// Writes factor · each taken gradient to its place in `to`, unless that is null. Those in the mask
// `added` are added to what is there. `loss` has all but its scaling.
template <class T>
void scale_taken(Launch& launch, const Kernels<T>& kernels, at::TensorList saved, Factor<T> factor,
                 const std::array<T*, kContrastGradients>& to, LossBackward<T> loss,
                 int added = 0) {
  int64_t wanted = 0;
  for (int k = 0; k < kContrastGradients; ++k) wanted |= int64_t{to[k] != nullptr} << k;
  const Tensors taken = with_taken(launch.arguments, saved, wanted);
  loss.scaling.factor = factor;
  for (int k = 0; k < kContrastGradients; ++k) {
    if (to[k])
      loss.scaling.parts[k] = {launch.contiguous<T>(taken[k]), to[k], taken[k].numel(),
                               (added >> k & 1) != 0};
  }
  kernels.reduced_loss_backward(launch, loss);
}

// The labels in `target` over the grid, for the rows of tensor `classes`. They are checked if the
// host can read them.
const int64_t* checked_labels(Launch& launch, const at::Tensor& target, const Grid& grid,
                              std::size_t classes, std::optional<int64_t> ignore_index);

}  // namespace lf

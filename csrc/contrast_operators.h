// What info_nce shares with the losses that contain it. Its settings are: space_only, symmetric,
// reduction, ignore_index, and a mask of the gradients to take along with a reduced loss.
#pragma once

#include "csrc/launch.h"

namespace lf {

enum Reduction : std::int64_t { kNoReduction, kMean, kSum };

// Bits of the mask. The gradients follow the loss in the outputs, empty if they are not in it.
enum ContrastGradient : int { kOfX, kOfY, kOfCurv, kOfTemperature, kContrastGradients };

// The saved outputs of a loss whose last setting is that mask, with at least the gradients in
// `wanted`. A graph traced without gradients has taken none, and then the loss runs again.
Tensors with_taken(const Arguments& arguments, at::TensorList saved, int64_t wanted);

// The labels in `target` over the grid, for the rows of tensor `classes`. They are checked if the
// host can read them.
const int64_t* checked_labels(Launch& launch, const at::Tensor& target, const Grid& grid,
                              std::size_t classes, std::optional<int64_t> ignore_index);

}  // namespace lf

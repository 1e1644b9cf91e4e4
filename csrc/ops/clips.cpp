#include "csrc/ops/clips.h"

namespace lf {

void require_same_shapes(const Arguments& arguments, std::size_t count) {
  const c10::SymIntArrayRef shape = arguments.tensor(0).sym_sizes();
  for (std::size_t k = 1; k < count; ++k) {
    LF_REQUIRE(ValueError, arguments, arguments.tensor(k).sym_sizes() == shape, arguments.name(k),
               " must have the shape of ", arguments.name(0), ", ", shape, ", got shape ",
               arguments.tensor(k).sym_sizes());
  }
}

void require_lengths(const Arguments& arguments, c10::SymIntArrayRef batch, int64_t frame_dim) {
  const at::Tensor& lengths = lengths_of(arguments);
  if (!lengths.defined()) return;
  LF_REQUIRE(ValueError, arguments, arguments.tensor(0).dim() > frame_dim, arguments.name(0),
             " needs a dimension of frames after the batch, got shape ",
             arguments.tensor(0).sym_sizes());
  LF_REQUIRE(ValueError, arguments, lengths.sym_sizes() == batch,
             "lengths must have one entry per clip, shape ", batch, ", got shape ",
             lengths.sym_sizes());
}

Clips clips_of(Launch& launch, int64_t batch_dim, int64_t frame_dim) {
  const at::IntArrayRef sizes = launch.arguments.tensor(0).sizes();
  const int64_t batch = c10::multiply_integers(sizes.slice(batch_dim, frame_dim - batch_dim));
  const at::Tensor& lengths = lengths_of(launch.arguments);
  if (!lengths.defined()) return {batch, 1, c10::multiply_integers(sizes.slice(frame_dim))};

  const Clips clips{batch, sizes[frame_dim], c10::multiply_integers(sizes.slice(frame_dim + 1)),
                    launch.contiguous<int64_t>(lengths)};
  for (int64_t k = 0; launch.backend.host_memory && k < batch; ++k) {
    LF_REQUIRE(ValueError, launch.arguments,
               clips.lengths[k] >= 1 && clips.lengths[k] <= clips.frames,
               "lengths must be from 1 to the ", clips.frames, " frames, got ", clips.lengths[k],
               " for clip ", k);
  }
  return clips;
}

Samples::Samples(Launch& launch, at::TensorList tensors, at::ScalarType dtype, int64_t batch_dim,
                 int64_t frame_dim) {
  const at::IntArrayRef sizes = tensors[0].sizes();
  launch.require_addressable(sizes);
  const Grid grid{sizes.slice(batch_dim), static_cast<std::size_t>(frame_dim - batch_dim)};
  for (const at::Tensor& given : tensors) {
    const auto as_given = grid.strides(given, 0);
    const bool in_place =
        given.scalar_type() == dtype && as_given && (grid.inner() == 1 || as_given->second == 1);
    const at::Tensor& tensor = in_place ? given : copies_.emplace_back(launch.packed(given, dtype));
    sources_.push_back({{tensor.const_data_ptr(), batch_dim > 0 ? tensor.stride(0) : 0,
                         in_place ? as_given->first : grid.inner()},
                        format_of(dtype)});
  }
}

void* stored_grad(const Launch& launch, Tensors& grads, std::size_t input, at::ScalarType dtype) {
  if (!launch.needs_grad(input)) return nullptr;
  grads[input] = launch.empty(launch.arguments.tensor(input).sizes(), dtype);
  return grads[input].mutable_data_ptr();
}

}  // namespace lf

#include "csrc/flow_arguments.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

namespace lf {
namespace {

// As many dimensions as will merge count as columns, and then as rows.
std::optional<Repack> as_matrices(const at::Tensor& tensor, void* to) {
  const at::IntArrayRef sizes = tensor.sizes();
  for (std::size_t lead = 1; lead < sizes.size(); ++lead) {
    const Grid columns{sizes.slice(lead)};
    const auto along = columns.strides(tensor, 0);
    for (std::size_t split = 0; along && split < lead; ++split) {
      const Grid rows{sizes.slice(0, lead), split};
      const auto strides = rows.strides(tensor, std::ssize(columns.shape));
      if (!strides || (along->second != 1 && strides->second != 1)) continue;
      const Source from{{tensor.const_data_ptr(), strides->first, strides->second},
                        format_of(tensor.scalar_type()),
                        along->second};
      return Repack{rows.outer(), rows.inner(), columns.inner(), from, to};
    }
  }
  return std::nullopt;
}

}  // namespace

Signature with_lengths(Signature signature, bool masked) {
  if (masked) {
    signature.name += " with lengths";
    signature.tensors.push_back({"lengths", Role::kIntegers});
  }
  return signature;
}

const at::Tensor* lengths_of(const Arguments& arguments) {
  const std::vector<Parameter>& tensors = arguments.op.signature.tensors;
  return tensors.back().role == Role::kIntegers ? &arguments.tensor(tensors.size() - 1) : nullptr;
}

void require_same_shapes(const Arguments& arguments, std::size_t count) {
  const c10::SymIntArrayRef shape = arguments.tensor(0).sym_sizes();
  for (std::size_t k = 1; k < count; ++k) {
    LF_REQUIRE(ValueError, arguments, arguments.tensor(k).sym_sizes() == shape, arguments.name(k),
               " must have the shape of ", arguments.name(0), ", ", shape, ", got shape ",
               arguments.tensor(k).sym_sizes());
  }
}

void require_lengths(const Arguments& arguments, c10::SymIntArrayRef batch, int64_t frame_dim) {
  const at::Tensor* lengths = lengths_of(arguments);
  if (!lengths) return;
  LF_REQUIRE(ValueError, arguments, arguments.tensor(0).dim() > frame_dim, arguments.name(0),
             " needs a dimension of frames after the batch, got shape ",
             arguments.tensor(0).sym_sizes());
  LF_REQUIRE(ValueError, arguments, lengths->sym_sizes() == batch,
             "lengths must have one entry per clip, shape ", batch, ", got shape ",
             lengths->sym_sizes());
}

Clips clips_of(Launch& launch, int64_t batch_dim, int64_t frame_dim) {
  const at::IntArrayRef sizes = launch.arguments.tensor(0).sizes();
  const int64_t batch = c10::multiply_integers(sizes.slice(batch_dim, frame_dim - batch_dim));
  const at::Tensor* lengths = lengths_of(launch.arguments);
  if (!lengths) return {batch, 1, c10::multiply_integers(sizes.slice(frame_dim))};

  const Clips clips{batch, sizes[frame_dim], c10::multiply_integers(sizes.slice(frame_dim + 1)),
                    launch.contiguous<int64_t>(*lengths)};
  for (int64_t k = 0; launch.backend.host_memory && k < batch; ++k) {
    LF_REQUIRE(ValueError, launch.arguments,
               clips.lengths[k] >= 1 && clips.lengths[k] <= clips.frames,
               "lengths must be from 1 to the ", clips.frames, " frames, got ", clips.lengths[k],
               " for clip ", k);
  }
  return clips;
}

Samples::Samples(Launch& launch, at::TensorList tensors, at::ScalarType dtype, int64_t batch_dim,
                 int64_t frame_dim, Order order) {
  const at::IntArrayRef sizes = tensors[0].sizes();
  launch.require_addressable(sizes);
  const Grid grid{sizes.slice(batch_dim), static_cast<std::size_t>(frame_dim - batch_dim)};
  const auto in_place = [&](const at::Tensor& tensor) -> Source {
    const auto strides = grid.strides(tensor, 0);
    if (!strides || tensor.scalar_type() != dtype) return {{}, Format::kNative, 0};
    return {{tensor.const_data_ptr(), batch_dim > 0 ? tensor.stride(0) : 0, strides->first},
            format_of(dtype),
            grid.inner() == 1 ? 1 : strides->second};
  };
  bool by_columns =
      order == kByRowsOrColumns && launch.backend.reads_columns && !lengths_of(launch.arguments);
  for (const at::Tensor& tensor : tensors) {
    const Source& source = sources_.emplace_back(in_place(tensor));
    by_columns &= source.inner_stride == 1 && source.element_stride == sources_[0].element_stride;
  }
  for (std::size_t k = 0; !by_columns && k < tensors.size(); ++k) {
    if (sources_[k].element_stride == 1) continue;
    sources_[k] = in_place(copies_.emplace_back(packed(launch, tensors[k], dtype)));
  }
}

at::ScalarType stored_together(const Launch& launch, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dtype() != tensors[0].dtype()) return launch.arguments.compute_type;
  }
  return launch.stored_as(tensors[0].scalar_type());
}

at::Tensor packed(Launch& launch, const at::Tensor& tensor, at::ScalarType dtype) {
  at::Tensor out = launch.empty(tensor.sizes(), dtype);
  bool copied = false;
  with_flow_kernels(launch, [&](const auto& kernels) {
    if (!kernels.repack || tensor.scalar_type() != dtype) return;
    if (const std::optional<Repack> copy = as_matrices(tensor, out.mutable_data_ptr())) {
      kernels.repack(launch, *copy);
      copied = true;
    }
  });
  return copied ? out : out.copy_(tensor);
}

void* stored_gradient(const Launch& launch, Tensors& gradients, int input, at::ScalarType dtype) {
  if (!launch.wants(input)) return nullptr;
  gradients[input] = launch.empty(launch.arguments.tensor(input).sizes(), dtype);
  return gradients[input].mutable_data_ptr();
}

WideClips::WideClips(const Arguments& arguments, int64_t frame_dim) : frame_dim(frame_dim) {
  const at::Tensor& clips = arguments.tensor(0);
  const auto wide = at::device(arguments.device).dtype(at::kDouble);
  const c10::SymInt frames = clips.dim() > frame_dim ? clips.sym_size(frame_dim) : 1;
  lengths = at::ones({}, wide) * frames;
  if (const at::Tensor* given = lengths_of(arguments)) {
    valid = (at::arange(frames, wide) < given->unsqueeze(-1)).unsqueeze(-1);
    lengths = at::where((*given >= 1) & (*given <= lengths), given->to(at::kDouble), NAN);
  }
}

at::Tensor WideClips::masked(const at::Tensor& clips) const {
  at::Tensor wide = clips.to(at::kDouble);
  while (wide.dim() < frame_dim + 2) wide = wide.unsqueeze(-1);
  wide = wide.flatten(frame_dim + 1);
  return valid.defined() ? at::where(valid, wide, 0.0) : wide;
}

}  // namespace lf

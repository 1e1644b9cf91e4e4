#include "csrc/launch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "csrc/host_memory.h"
#include "kernels/math/row_ops.h"

#ifdef LF_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace lf {
namespace {

std::atomic<const Backend*> chosen_cpu_backend{cpu_backends()[0]};
std::atomic<bool> forces_composite{false};

const Backend& backend_for(const Arguments& arguments) {
  if (arguments.device.is_cpu()) return cpu_backend();
  LF_REQUIRE(Error, arguments, gpu_backend(), arguments.name(0), " is on device ", arguments.device,
             ", but lorentzflow was built without CUDA kernels; `python -m lorentzflow info` says"
             " why. To rebuild it, put torch's release of nvcc on PATH and run: pip install"
             " --no-build-isolation --no-deps --no-cache-dir --force-reinstall <its source folder,"
             " sdist or git+ URL>. That needs cmake, ninja and setuptools>=77.");
  return *gpu_backend();
}

// The stride that walks dimensions [begin, end) of the grid as one.
std::optional<int64_t> collapse(const Grid& grid, const at::Tensor& tensor, int64_t trailing,
                                std::size_t begin, std::size_t end) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  const int64_t shift = std::ssize(sizes) - trailing - std::ssize(grid.shape);
  int64_t stride = 0;
  int64_t covered = 1;
  for (std::size_t k = end; k-- > begin;) {
    if (grid.shape[k] == 1) continue;
    const int64_t own = static_cast<int64_t>(k) + shift;
    const int64_t step = own < 0 || sizes[own] == 1 ? 0 : strides[own];
    if (covered == 1) stride = step;
    if (step != stride * covered) return std::nullopt;
    covered *= grid.shape[k];
  }
  return stride;
}

// Drops what `expand` repeated, so that a copy does not write it out.
at::Tensor without_repeats(at::Tensor tensor, int64_t trailing) {
  for (int64_t k = 0; k < tensor.dim() - trailing; ++k) {
    if (tensor.stride(k) == 0 && tensor.size(k) > 1) tensor = tensor.narrow(k, 0, 1);
  }
  return tensor;
}

}  // namespace

const Backend& cpu_backend() { return *chosen_cpu_backend.load(); }
bool composite_forced() { return forces_composite; }

const Backend* gpu_backend() {
#ifdef LF_WITH_CUDA
  return &cuda_backend();
#else
  return nullptr;
#endif
}

void set_cpu_backend(const Backend* backend) {
  forces_composite = backend == nullptr;
  if (backend) chosen_cpu_backend = backend;
}

std::optional<std::pair<int64_t, int64_t>> Grid::strides(const at::Tensor& tensor,
                                                         int64_t trailing) const {
  const std::optional<int64_t> outer = collapse(*this, tensor, trailing, 0, split);
  const std::optional<int64_t> inner = collapse(*this, tensor, trailing, split, shape.size());
  if (!outer || !inner) return std::nullopt;
  return std::pair(*outer, *inner);
}

Launch::Launch(const Arguments& arguments, int64_t wanted)
    : arguments(arguments), backend(backend_for(arguments)), wanted(wanted) {
  if (!arguments.device.is_cpu()) guard_.reset_device(arguments.device);
  for (std::size_t k = 0; k < arguments.call.numbers.size(); ++k) {
    if (const std::optional<double> value = host_value(k)) arguments.check_value(k, *value);
  }
}

std::optional<double> Launch::host_value(std::size_t scalar) const {
  const at::Tensor* tensor = arguments.scalar_tensor(scalar);
  if (!tensor) return arguments.call.numbers[scalar];
  const bool readable = backend.host_memory || tensor->device() != arguments.device;
  if (!readable || tensor->numel() != 1) return std::nullopt;
  if (tensor->scalar_type() == at::kFloat) return *tensor->const_data_ptr<float>();
  return tensor->item<double>();
}

c10::Allocator* Launch::allocator() const {
#ifdef LF_WITH_CUDA
  if (arguments.device.is_cuda()) return c10::cuda::CUDACachingAllocator::get();
#endif
  return backend.host_memory ? host_allocator() : c10::GetCPUAllocator();
}

void* Launch::allocate(std::size_t bytes) {
  // A kernel asks for a dozen arrays, so the small ones are cut from one allocation.
  constexpr std::size_t kChunk = std::size_t{1} << 20;
  constexpr std::size_t kAlignment = 256;
  bool apart = bytes > kChunk / 2;
#ifdef LF_WITH_CUDA
  // Caching is turned off to let compute-sanitizer see overruns, which a chunk would hide.
  apart |= arguments.device.is_cuda() && !c10::cuda::CUDACachingAllocator::isEnabled();
#endif
  if (apart) return workspace_.emplace_back(allocator()->allocate(bytes)).get();
  bytes = (bytes / kAlignment + 1) * kAlignment;
  if (bytes > room_) {
    next_ = static_cast<char*>(workspace_.emplace_back(allocator()->allocate(kChunk)).get());
    room_ = kChunk;
  }
  room_ -= bytes;
  return std::exchange(next_, next_ + bytes);
}

at::Tensor Launch::empty(at::IntArrayRef sizes, at::ScalarType dtype) const {
  if (!arguments.device.is_cpu()) {
    return at::empty(sizes, at::device(arguments.device).dtype(dtype));
  }
  return at::detail::empty_generic(sizes, allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

void Launch::require_addressable(at::IntArrayRef sizes) const {
  double count = 1;
  for (const int64_t size : sizes) count *= static_cast<double>(size);
  if (count > 0x1p48) empty(sizes, arguments.compute_type);
}

at::ScalarType Launch::stored_as(at::ScalarType dtype) const {
  const bool as_it_is = backend.reads_halves && arguments.compute_type == at::kFloat &&
                        format_of(dtype) != Format::kNative;
  return as_it_is ? dtype : arguments.compute_type;
}

std::optional<Source> Launch::by_columns(const at::Tensor& tensor, const Grid& grid) const {
  const at::ScalarType dtype = tensor.scalar_type();
  if (!backend.reads_columns || tensor.stride(-1) <= 1 || stored_as(dtype) != dtype) return {};
  const auto strides = grid.strides(tensor, 1);
  if (!strides || strides->second != 1) return {};
  return Source{{tensor.const_data_ptr(), strides->first, 1}, format_of(dtype), tensor.stride(-1)};
}

at::Tensor Launch::packed_copy(const at::Tensor& tensor, at::ScalarType dtype) {
  at::Tensor copy = empty(tensor.sizes(), dtype);
  if (tensor.dim() < 2 || tensor.numel() == 0) return copy.copy_(tensor);
  const Grid grid{tensor.sizes().slice(0, tensor.dim() - 1),
                  static_cast<std::size_t>(tensor.dim() - 2)};
  const std::optional<Source> columns = by_columns(tensor, grid);
  if (!columns) return copy.copy_(tensor);
  // Without time columns `project` is a copy, and transposes several times faster than ATen.
  with_kernels([&]<class T>(const Kernels<T>& kernels) {
    kernels.rows(*this,
                 {RowOps::index_of<Project>(),
                  grid.outer(),
                  grid.inner(),
                  tensor.size(-1),
                  true,
                  {*columns},
                  {{}, 1},
                  {}},
                 destination(copy));
  });
  return copy;
}

Source Launch::stored_rows(const at::Tensor& tensor, const Grid& grid, int64_t trailing) {
  const at::ScalarType dtype = stored_as(tensor.scalar_type());
  return {view(tensor, grid, trailing, dtype), format_of(dtype)};
}

Source Launch::source(const at::Tensor& tensor, const Grid& grid, int64_t first, int64_t trailing) {
  const std::optional<Source> columns = trailing > 0 ? by_columns(tensor, grid) : std::nullopt;
  Source out = columns ? *columns : stored_rows(tensor, grid, trailing);
  const std::size_t size = at::elementSize(stored_as(tensor.scalar_type()));
  out.data = static_cast<const char*>(out.data) + first * out.element_stride * size;
  return out;
}

Destination Launch::row_gradient(Tensors& gradients, int input, const Grid& grid) const {
  if (!wants(input)) return {};
  const at::Tensor& of = arguments.tensor(input);
  const at::DimVector sizes = with_trailing(grid.shape, of.size(-1));
  // What was broadcast is summed before it is rounded.
  const bool whole = of.numel() == c10::multiply_integers(sizes);
  gradients[input] = empty(sizes, whole ? stored_as(of.scalar_type()) : arguments.compute_type);
  return destination(gradients[input]);
}

Format format_of(at::ScalarType dtype) {
  if (dtype == at::kHalf) return Format::kFloat16;
  return dtype == at::kBFloat16 ? Format::kBfloat16 : Format::kNative;
}

Destination destination(const at::Tensor& tensor) {
  return {tensor.mutable_data_ptr(), format_of(tensor.scalar_type())};
}

int Launch::threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void Launch::parallel_for(int64_t count, Task task, const void* closure) {
  at::parallel_for(0, count, 1, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(closure, index);
  });
}

void* Launch::stream() {
#ifdef LF_WITH_CUDA
  if (arguments.device.is_cuda()) return c10::cuda::getCurrentCUDAStream().stream();
#endif
  return nullptr;
}

void* Launch::blas_handle() {
#ifdef LF_WITH_CUDA
  if (arguments.device.is_cuda()) return at::cuda::getCurrentCUDABlasHandle();
#endif
  return nullptr;
}

Strided<void> Launch::view(const at::Tensor& tensor, const Grid& grid, int64_t trailing,
                           at::ScalarType dtype) {
  const at::Tensor* source = &tensor;
  const bool adjacent =
      trailing == 0 || tensor.dim() == 0 || tensor.size(-1) == 1 || tensor.stride(-1) == 1;
  if (!adjacent || tensor.scalar_type() != dtype) {
    source = &kept_.emplace_back(packed_copy(without_repeats(tensor, trailing), dtype));
  }
  auto strides = grid.strides(*source, trailing);
  if (!strides) {
    const at::DimVector sizes =
        with_trailing(grid.shape, tensor.sizes().slice(tensor.dim() - trailing));
    at::Tensor copy = empty(sizes, dtype).copy_(*source);
    source = &kept_.emplace_back(std::move(copy));
    const int64_t width = trailing > 0 ? sizes.back() : 1;
    strides = {grid.inner() * width, width};
  }
  return {source->const_data_ptr(), strides->first, strides->second};
}

}  // namespace lf

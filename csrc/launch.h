// One call into a back end: turns tensors into pointers, and lends it memory, threads and a stream.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <optional>

#include "csrc/arguments.h"
#include "csrc/interrupts.h"
#include "kernels/backend.h"

namespace lf {

const Backend& cpu_backend();
// For tests, which run each SIMD level and the simulator. Null sends every call to the composite.
void set_cpu_backend(const Backend* backend);
bool composite_forced();
// Null in a build without CUDA kernels.
const Backend* gpu_backend();

// Leading dimensions, seen by a kernel as two: those before `split` and the rest.
struct Grid {
  at::IntArrayRef shape;
  std::size_t split = 0;

  int64_t outer() const { return c10::multiply_integers(shape.slice(0, split)); }
  int64_t inner() const { return c10::multiply_integers(shape.slice(split)); }
  // The two strides of `tensor` broadcast over the grid, if two are enough. The tensor has
  // `trailing` more dimensions.
  std::optional<std::pair<int64_t, int64_t>> strides(const at::Tensor& tensor,
                                                     int64_t trailing) const;
};

class Launch final : public Context {
 public:
  explicit Launch(const Arguments& arguments, int64_t wanted = 0);

  void* allocate(std::size_t bytes) override;
  int threads() override;
  void parallel_for(int64_t count, Task task, const void* closure) override;
  void check_interrupt() override { interrupts_.check(); }
  void* stream() override;
  void* blas_handle() override;

  // Calls body(kernels) with the back end's table for the type computed in.
  template <class F>
  void with_kernels(const F& body) {
    if (arguments.compute_type == at::kDouble) {
      body(backend.f64);
    } else {
      body(backend.f32);
    }
  }

  bool wants(int input) const { return input >= 0 && (wanted >> input & 1) != 0; }
  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype) const;
  // Raises PyTorch's error for a shape so large that sizes derived from it would overflow.
  void require_addressable(at::IntArrayRef sizes) const;
  // Allocates gradients[input] if it is wanted, and returns its data or null.
  template <class T>
  T* gradient(Tensors& gradients, int input, at::IntArrayRef sizes) const {
    if (!wants(input)) return nullptr;
    gradients[input] = empty(sizes, arguments.compute_type);
    return gradients[input].mutable_data_ptr<T>();
  }

  // `tensor`'s rows (or single values, if `trailing` is 0) over the grid, from column `first` on.
  // It is copied only if its type or strides require.
  template <class T>
  Strided<T> strided(const at::Tensor& tensor, const Grid& grid, int64_t first = 0,
                     int64_t trailing = 1) {
    const Strided<void> found = view(tensor, grid, trailing, arguments.compute_type);
    return {static_cast<const T*>(found.data) + first, found.outer_stride, found.inner_stride};
  }

  // The type in which the row engine reads or writes a tensor of type `dtype`.
  at::ScalarType stored_as(at::ScalarType dtype) const;
  // As `strided`, but 16-bit rows stay as they are on a back end that reads them.
  Source stored_rows(const at::Tensor& tensor, const Grid& grid, int64_t trailing = 1);
  // As `strided` and `gradient`, for the row engine.
  Source source(const at::Tensor& tensor, const Grid& grid, int64_t first, int64_t trailing = 1);
  Destination row_gradient(Tensors& gradients, int input, const Grid& grid) const;

  template <class T>
  Scalar<T> scalar(std::size_t index, const Grid& grid = {}) {
    if (const std::optional<double> value = host_value(index)) return {{}, static_cast<T>(*value)};
    const at::Tensor& tensor = *arguments.scalar_tensor(index);
    return {strided<T>(tensor, tensor.numel() == 1 ? Grid{} : grid), 0};
  }

  // A contiguous copy if need be, alive until the launch ends.
  template <class T>
  const T* contiguous(const at::Tensor& tensor) {
    constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;
    if (tensor.scalar_type() == kType && tensor.is_contiguous()) {
      kept_.push_back(tensor);
    } else {
      kept_.push_back(tensor.to(kType).contiguous());
    }
    return kept_.back().template const_data_ptr<T>();
  }

  const Arguments& arguments;
  const Backend& backend;
  const int64_t wanted;  // bit k: input k needs its gradient

 private:
  Strided<void> view(const at::Tensor& tensor, const Grid& grid, int64_t trailing,
                     at::ScalarType dtype);
  // The rows of a transposed tensor, if the row engine can read them where they lie.
  std::optional<Source> by_columns(const at::Tensor& tensor, const Grid& grid) const;
  at::Tensor packed_copy(const at::Tensor& tensor, at::ScalarType dtype);
  c10::Allocator* allocator() const;
  // A single value that can be read without waiting for a device.
  std::optional<double> host_value(std::size_t scalar) const;

  Interrupts interrupts_;
  c10::OptionalDeviceGuard guard_;
  c10::SmallVector<at::Tensor, 8> kept_;
  c10::SmallVector<c10::DataPtr, 2> workspace_;
  char* next_ = nullptr;
  std::size_t room_ = 0;
};

Format format_of(at::ScalarType dtype);
Destination destination(const at::Tensor& tensor);

inline at::DimVector with_trailing(at::IntArrayRef lead, at::IntArrayRef trailing) {
  at::DimVector sizes(lead);
  sizes.append(trailing.begin(), trailing.end());
  return sizes;
}

}  // namespace lf

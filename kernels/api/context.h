// What a kernel borrows from its caller for the length of one call.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lf {

using std::int64_t;

class Context {
 public:
  using Task = void (*)(const void* closure, int64_t index);

  // Uninitialised device memory, 64-byte aligned, that lives as long as the context.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual int threads() = 0;
  virtual void parallel_for(int64_t count, Task task, const void* closure) = 0;
  // Throws if the user has asked to stop. Long loops on the host call it, from any thread.
  virtual void check_interrupt() {}
  virtual void* stream() = 0;       // cudaStream_t
  virtual void* blas_handle() = 0;  // cublasHandle_t, bound to stream()

 protected:
  ~Context() = default;
};

}  // namespace lf

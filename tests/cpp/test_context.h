// Memory for the tests' calls, in buffers of exactly the right size: AddressSanitizer sees a stray
// access by the CPU, and the simulator one by the GPU.
#pragma once

#include <deque>
#include <new>
#include <vector>

#include "kernels/api/backend.h"

#ifdef LF_WITH_CUDA
#include "tests/simulator/context.h"
#endif

namespace lf {

template <class T>
struct DeviceAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  T* allocate(std::size_t count) {
    void* data = ::operator new(count * sizeof(T), kAlignment);
#ifdef LF_WITH_CUDA
    simulator::global_memory().add(reinterpret_cast<std::uintptr_t>(data), count * sizeof(T), data);
#endif
    return static_cast<T*>(data);
  }
  void deallocate(T* data, [[maybe_unused]] std::size_t count) {
#ifdef LF_WITH_CUDA
    simulator::global_memory().remove(reinterpret_cast<std::uintptr_t>(data), count * sizeof(T));
#endif
    ::operator delete(data, kAlignment);
  }
  bool operator==(const DeviceAllocator&) const = default;
};

template <class T>
using Array = std::vector<T, DeviceAllocator<T>>;

// Its memory starts as NaN, and its three threads run backwards, one after another.
class TestContext final : public Context {
 public:
  void* allocate(std::size_t bytes) override { return buffers_.emplace_back(bytes, 0xFF).data(); }
  int threads() override { return 3; }
  void parallel_for(int64_t count, Task task, const void* closure) override {
    while (count > 0) task(closure, --count);
  }
#ifdef LF_WITH_CUDA
  void* stream() override { return gpu_.stream(); }
  void* blas_handle() override { return gpu_.blas_handle(); }

 private:
  simulator::Context gpu_;
#else
  void* stream() override { return nullptr; }
  void* blas_handle() override { return nullptr; }

 private:
#endif
  std::deque<Array<unsigned char>> buffers_;
};

// The simulated GPU, if the build has one, and then each SIMD level.
inline std::vector<const Backend*> all_backends() {
  std::vector<const Backend*> backends;
#ifdef LF_WITH_CUDA
  backends.push_back(&cuda_backend());
#endif
  for (const Backend* const* level = cpu_backends(); *level; ++level) backends.push_back(*level);
  return backends;
}

}  // namespace lf

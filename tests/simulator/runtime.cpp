// Stands in for libcudart: takes the kernels that nvcc's objects register, and launches them.
#include "tests/simulator/runtime.h"

#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <cstring>

#include "tests/simulator/scheduler.h"

namespace simulator {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;

// One source file's PTX, by the architecture that it was compiled for.
using Modules = std::map<int, std::string_view>;

struct Kernel {
  std::string name;
  const Modules* modules = nullptr;
  std::map<int, int> dynamic_shared_limits{};          // by architecture, once opted in to
  std::map<std::pair<int, bool>, Program> programs{};  // by architecture and contraction

  // As the driver does, takes the newest PTX that the GPU can run.
  const Modules::value_type& module() const {
    const auto after = modules->upper_bound(device().gpu.arch);
    if (after == modules->begin()) {
      throw Fault("the build has no uncompressed PTX for sm_" + std::to_string(device().gpu.arch));
    }
    return *std::prev(after);
  }
  const Program& program() {
    const std::pair key(device().gpu.arch, device().contracts);
    if (!programs.contains(key))
      programs[key] = decode(parse_entry(module().second, name), key.second);
    return programs[key];
  }
};

// By the address of each one's host function.
std::map<const void*, Kernel>& kernels() {
  static std::map<const void*, Kernel> all;
  return all;
}

Modules read_fat_binary(const char* binary) {
  // The file and each of its parts start with a header, whose own size lies at different places.
  const auto field = []<class T>(const char* at, T value) {
    std::memcpy(&value, at, sizeof value);
    return value;
  };
  constexpr uint16_t kPtx = 1;
  Modules modules;
  const char* part = binary + field(binary + 6, uint16_t{});
  for (const char* const end = part + field(binary + 8, uint64_t{}); part < end;) {
    const char* const payload = part + field(part + 4, uint32_t{});
    const uint64_t bytes = field(part + 8, uint64_t{});
    const bool compressed = field(part + 16, uint32_t{}) != 0;
    if (field(part, uint16_t{}) == kPtx && !compressed) {
      modules[field(part + 28, int{})] = {payload, strnlen(payload, bytes)};
    }
    part = payload + bytes;
  }
  return modules;
}

void require_legal(Kernel& kernel, const LaunchShape& shape) {
  const auto require = [](bool holds, const char* otherwise) {
    if (!holds) throw Fault(std::string("illegal launch: ") + otherwise);
  };
  const Program& program = kernel.program();
  const Gpu& gpu = device().gpu;
  const auto [x, y, z] = shape.grid;
  require(x > 0 && y > 0 && z > 0 && x <= INT32_MAX && y <= UINT16_MAX && z <= UINT16_MAX,
          "the grid is empty or too large");
  const uint64_t threads = uint64_t{shape.block.x} * shape.block.y * shape.block.z;
  require(threads > 0 && threads <= uint64_t(program.max_threads) && shape.block.z <= 64,
          "the block is empty, or larger than the kernel's launch bounds");
  require(program.max_threads * program.min_blocks <= gpu.threads_per_multiprocessor,
          "the launch bounds ask for more threads than a multiprocessor has");
  int64_t fixed = 0;
  for (const Placed& array : program.shared_arrays) fixed += static_cast<int64_t>(array.bytes);
  const auto opted = kernel.dynamic_shared_limits.find(gpu.arch);
  const int64_t limit =
      opted == kernel.dynamic_shared_limits.end() ? kDefaultSharedBytes - fixed : opted->second;
  require(int64_t(shape.dynamic_shared_bytes) <= limit && fixed + limit <= gpu.shared_per_block,
          "too much shared memory");
}

void launch(Kernel& kernel, const LaunchShape& shape, void** arguments, cudaStream_t stream) {
  const std::lock_guard lock(device().mutex);
  try {
    require_current(stream);
    require_legal(kernel, shape);
    device().launches.push_back(run_grid(kernel.program(), shape, arguments));
    device().launches.back().name = kernel.name;
  } catch (const Fault& fault) {
    throw Fault(fault.what() + (" of " + demangled(kernel.name)));
  }
}

// Between <<<...>>> and the host function that it calls.
thread_local LaunchShape pushed_shape;
thread_local cudaStream_t pushed_stream;

}  // namespace

cudaStream_t current_stream() { return reinterpret_cast<cudaStream_t>(&device()); }

void require_current(cudaStream_t stream) {
  if (stream != current_stream()) throw Fault("work on another stream than the current one");
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const auto& [function, kernel] : kernels()) names.push_back(kernel.name);
  return names;
}

std::string_view ptx_of(const std::string& name) {
  for (const auto& [function, kernel] : kernels()) {
    if (kernel.name == name) return kernel.module().second;
  }
  throw Fault("no kernel is named " + name);
}

std::string demangled(const std::string& name) {
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

}  // namespace simulator

using namespace simulator;

// A fault is thrown at once, with its cause, so every function that returns has succeeded.
// NOLINTBEGIN(bugprone-reserved-identifier): nvcc chooses the names.
extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  static std::deque<Modules> all;
  return reinterpret_cast<void**>(
      &all.emplace_back(read_fat_binary(static_cast<const char**>(wrapper)[1])));
}
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
void __cudaRegisterVar(void** /*handle*/, ...) {}
char __cudaInitModule(void** /*handle*/) { return 1; }
void __cudaRegisterFunction(void** handle, const char* function, char* name, ...) {
  kernels()[function] = {name, reinterpret_cast<const Modules*>(handle)};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_shape = {grid, block, shared};
  pushed_stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  *grid = pushed_shape.grid;
  *block = pushed_shape.block;
  *shared = pushed_shape.dynamic_shared_bytes;
  *static_cast<cudaStream_t*>(stream) = pushed_stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  launch(kernels().at(function), {grid, block, shared}, arguments, stream);
  return cudaSuccess;
}
// CUDA 13 launches through a handle.
cudaError_t __cudaGetKernel(const void** handle, const void* function) {
  *handle = function;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared, stream);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  const std::lock_guard lock(device().mutex);
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) throw Fault("unknown attribute");
  kernels().at(function).dynamic_shared_limits[device().gpu.arch] = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  const std::lock_guard lock(device().mutex);
  *attributes = {};
  attributes->ptxVersion = kernels().at(function).module().first;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  const std::lock_guard lock(device().mutex);
  require_current(stream);
  if (bytes > 0) global_memory().find(reinterpret_cast<uint64_t>(data), bytes);
  std::memset(data, value, bytes);
  device().launches.push_back({.name = "memset", .global_bytes = static_cast<int64_t>(bytes)});
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "no error"; }
}
// NOLINTEND(bugprone-reserved-identifier)

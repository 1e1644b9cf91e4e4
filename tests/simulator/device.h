// The simulated GPU: which one it is, and what it has been asked to do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace simulator {

using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

// Something that a GPU would refuse, or whose result CUDA leaves undefined.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Gpu {
  int arch;
  int threads_per_multiprocessor;
  int shared_per_block;  // bytes, for a kernel that opts in
  // A tensor core adds this many products at a time, each cut to this many bits below the largest.
  int tensor_group;
  int tensor_bits;
};

inline constexpr Gpu kA100{.arch = 80,
                           .threads_per_multiprocessor = 2048,
                           .shared_per_block = 163 << 10,
                           .tensor_group = 8,
                           .tensor_bits = 24};
inline constexpr Gpu kH100{.arch = 90,
                           .threads_per_multiprocessor = 2048,
                           .shared_per_block = 227 << 10,
                           .tensor_group = 16,
                           .tensor_bits = 25};

// A kernel, a memset or a cuBLAS call.
struct Launch {
  std::string name;  // a kernel's is mangled
  int threads = 0;   // to a block; 0 for a memset or cuBLAS
  int64_t shared_bytes = 0;
  int64_t instructions = 0;
  int64_t tensor_macs = 0;
  int64_t global_bytes = 0;
  int64_t bank_conflicts = 0;
};

struct Device {
  Gpu gpu = kH100;
  bool contracts = true;  // fuses every multiply and add that ptxas may fuse
  std::vector<Launch> launches;
  std::mutex mutex;  // held for the length of a launch
};

inline Device& device() {
  static Device instance;
  return instance;
}

}  // namespace simulator

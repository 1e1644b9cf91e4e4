// Global and shared memory, as regions with bounds and a history, and what an access costs.
#pragma once

#include <array>
#include <bit>
#include <map>

#include "tests/simulator/races.h"

namespace simulator {

inline constexpr int kLanes = 32;
using Mask = uint32_t;
template <class T>
using Lanes = std::array<T, kLanes>;

template <class F>
void for_each_lane(Mask mask, const F& body) {
  for (; mask != 0; mask &= mask - 1) body(std::countr_zero(mask));
}

// An allocation, or one shared array.
struct Region {
  uint64_t address;
  uint64_t bytes;
  char* data;
  AccessHistory history{bytes + address % 16};
  int owners = 1;

  bool holds(uint64_t first, uint64_t size) const {
    return first >= address && size <= bytes && first - address <= bytes - size;
  }
  // In `history`, where it keeps its alignment.
  uint64_t offset_of(uint64_t place) const { return place - address / 16 * 16; }
};

class AddressSpace {
 public:
  explicit AddressSpace(const char* name) : name_(name) {}

  // A region that is added twice must be removed twice.
  void add(uint64_t address, uint64_t bytes, void* data);
  void remove(uint64_t address, uint64_t bytes);
  // Faults unless one region holds all of the bytes.
  Region& find(uint64_t address, uint64_t bytes);

 private:
  const char* name_;
  std::map<std::pair<uint64_t, uint64_t>, Region> regions_;  // by address and size
};

// Its addresses are the host's. Hold the device's mutex to use it.
AddressSpace& global_memory();

// Lets kernels touch host memory for as long as this lives.
class Mapping {
 public:
  Mapping(const void* data, uint64_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

 private:
  uint64_t address_;
  uint64_t bytes_;
};

// Global memory whose every float starts as NaN. It is aligned as cudaMalloc's is.
class Allocation {
 public:
  explicit Allocation(uint64_t bytes);
  void* data() const { return data_.get(); }

 private:
  std::unique_ptr<void, void (*)(void*)> data_;
  Mapping mapping_;
};

// The bytes of the 32-byte sectors that a warp's request touches.
int sector_bytes(const Lanes<uint64_t>& addresses, Mask mask);
// The passes through shared memory that a warp's request takes beyond the fewest for its size.
int bank_conflicts(const Lanes<uint64_t>& addresses, Mask mask, int size);

}  // namespace simulator

// What an instruction acts on: a warp's registers, and the memory that it can reach.
#pragma once

#include <deque>
#include <type_traits>

#include "tests/simulator/memory.h"

namespace simulator {

// A register's index. It holds 32 bits in each lane; a wider value has its high half in the next.
using Slot = uint32_t;
struct alignas(64) Register : Lanes<uint32_t> {};

enum class Space { kGlobal, kShared, kLocal, kParam, kGeneric };

// Where the other spaces lie among generic addresses. No host pointer is so high.
constexpr uint64_t window_of(Space space) {
  return space == Space::kGlobal ? 0 : uint64_t(space) << 60;
}

struct Block {
  AddressSpace shared{"shared"};
  std::vector<char> parameters;
  uint64_t local_bytes = 0;  // of each thread
  Launch counts;
};

// A cp.async of one thread, whose data land when it is waited for.
struct AsyncCopy {
  int lane;
  uint64_t group;
  uint64_t to;
  int size;
  std::array<char, 16> data;
};

class Warp {
 public:
  Block* block = nullptr;
  Register* registers = nullptr;
  char* local = nullptr;
  int first_thread = 0;
  Mask lanes = 0;  // that have a thread
  Times times;
  std::deque<AsyncCopy> copies;
  Lanes<uint64_t> committed_groups{};

  template <class T>
  Lanes<T> read(Slot slot) const {
    Lanes<T> values;
    for (int lane = 0; lane < kLanes; ++lane) {
      if constexpr (sizeof(T) == 8) {
        values[lane] =
            std::bit_cast<T>(registers[slot][lane] | uint64_t{registers[slot + 1][lane]} << 32);
      } else if constexpr (sizeof(T) == 4) {
        values[lane] = std::bit_cast<T>(registers[slot][lane]);
      } else {
        values[lane] = static_cast<T>(registers[slot][lane]);
      }
    }
    return values;
  }

  template <class T>
  void write(Slot slot, Mask mask, const Lanes<T>& values) {
    for (unsigned half = 0; half < (sizeof(T) + 3) / 4; ++half) {
      Register& to = registers[slot + half];
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto word = static_cast<uint32_t>(bits_of(values[lane]) >> 32 * half);
        to[lane] = (mask & 1U << lane) != 0 ? word : to[lane];
      }
    }
  }

  // The lanes in which a predicate holds.
  Mask where(Slot predicate) const {
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= (registers[predicate][lane] & 1) << lane;
    return mask;
  }

  enum class Use { kRead, kWrite, kStartCopy };
  // Checks and counts one request of `size` bytes a lane, and returns where the bytes lie.
  Lanes<char*> access(Space space, const Lanes<uint64_t>& addresses, Mask mask, int size, Use use);
  // Lands the copies of these lanes, except for those in their `pending` newest groups.
  void wait_for_copies(Mask mask, uint64_t pending);

 private:
  // A narrow signed value is extended.
  template <class T>
  static auto bits_of(T value) {
    if constexpr (sizeof(T) < 4) {
      return static_cast<uint32_t>(value);
    } else {
      return std::bit_cast<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>(value);
    }
  }
};

}  // namespace simulator

// Finds races: two accesses to one place, at least one a write, with no barrier between them.
//
// Blocks run one after another and warps take turns, so a race never changes a result here. It is
// found from who touched each place last, and when.
#pragma once

#include <cstdlib>
#include <memory>

#include "tests/simulator/device.h"

namespace simulator {

// When a warp's launch and block began, and when it last passed each kind of barrier.
struct Times {
  uint64_t launch = 0;
  uint64_t block = 0;
  uint64_t block_barrier = 0;
  uint64_t warp_barrier = 0;  // either kind, and so also the time of the warp's accesses
};

// A later time than any before.
uint64_t tick();

// The last accesses to a stretch of memory.
class AccessHistory {
 public:
  explicit AccessHistory(uint64_t bytes) : bytes_(bytes) {}

  // `size` is a power of two that divides `offset`. Shared memory is new to each block, and must be
  // written before it is read.
  void read(uint64_t offset, int size, int thread, const Times& times, bool shared);
  void write(uint64_t offset, int size, int thread, const Times& times, bool shared);
  // A write whose data have not arrived: any access is a fault until `finish_copy`.
  void start_copy(uint64_t offset, int size, int thread, const Times& times);
  void finish_copy(uint64_t offset, int size, int thread, const Times& times);

 private:
  struct Access {
    uint64_t time : 48;
    uint64_t who : 16;  // a thread, or a constant of races.cpp
  };
  struct Cell {
    Access write;
    Access read;
  };
  struct Free {
    void operator()(Cell* cells) const { std::free(cells); }
  };

  template <class F>
  void for_each_cell(uint64_t offset, int size, const F& body);
  void refine(int shift);
  static bool precedes(Access earlier, int thread, const Times& times, bool shared);
  static void require_order(Access earlier, const char* what, int thread, const Times& times,
                            bool shared);

  uint64_t bytes_;
  int shift_ = 0;  // a cell covers 2^shift bytes, the smallest access so far
  std::unique_ptr<Cell[], Free> cells_;
};

}  // namespace simulator

#include "tests/simulator/races.h"

#include <bit>

namespace simulator {
namespace {

// Besides a thread's index, an access may be by several threads, or be a copy in flight.
constexpr unsigned kSeveralOfWarp = 1024;  // plus the index of the warp's first thread
constexpr unsigned kSeveralOfBlock = 2048;
constexpr unsigned kInFlight = 2049;

bool in_warp_of(unsigned who, int thread) {
  return who < kSeveralOfBlock && who % kSeveralOfWarp / 32 == unsigned(thread) / 32;
}

}  // namespace

uint64_t tick() {
  static uint64_t clock = 0;
  return ++clock;
}

template <class F>
void AccessHistory::for_each_cell(uint64_t offset, int size, const F& body) {
  if (!cells_ || size < 1 << shift_) refine(std::countr_zero(unsigned(size)));
  for (uint64_t k = offset >> shift_; k < (offset + size) >> shift_; ++k) body(cells_[k]);
}

void AccessHistory::refine(int shift) {
  const uint64_t count = (bytes_ >> shift) + 1;
  // calloc's pages cost nothing until they are touched.
  std::unique_ptr<Cell[], Free> finer(static_cast<Cell*>(std::calloc(count, sizeof(Cell))));
  if (!finer) throw std::bad_alloc();
  for (uint64_t k = 0; cells_ && k < count; ++k) finer[k] = cells_[k >> (shift_ - shift)];
  cells_ = std::move(finer);
  shift_ = shift;
}

bool AccessHistory::precedes(Access earlier, int thread, const Times& times, bool shared) {
  if (earlier.time < times.block) return shared || earlier.time < times.launch;
  if (earlier.who == kInFlight) return false;
  return earlier.time < times.block_barrier || earlier.who == unsigned(thread) ||
         (earlier.time < times.warp_barrier && in_warp_of(earlier.who, thread));
}

void AccessHistory::require_order(Access earlier, const char* what, int thread, const Times& times,
                                  bool shared) {
  if (precedes(earlier, thread, times, shared)) [[likely]] {
    return;
  }
  const std::string memory = shared ? "shared memory" : "global memory";
  if (earlier.time < times.block) throw Fault("race between blocks in " + memory + ": " + what);
  if (earlier.who == kInFlight) throw Fault("missing wait for a cp.async into " + memory);
  throw Fault("missing barrier in " + memory + ": " + what);
}

void AccessHistory::read(uint64_t offset, int size, int thread, const Times& times, bool shared) {
  for_each_cell(offset, size, [&](Cell& cell) {
    if (shared && cell.write.time < times.block) throw Fault("read of unwritten shared memory");
    require_order(cell.write, "a read after a write", thread, times, shared);
    // A later write must follow every read, so those that are unordered are merged.
    if (precedes(cell.read, thread, times, shared)) {
      cell.read = {times.warp_barrier, unsigned(thread)};
    } else if (cell.read.time >= times.block) {
      const bool one_warp = in_warp_of(cell.read.who, thread);
      cell.read = {times.warp_barrier, one_warp ? kSeveralOfWarp + thread : kSeveralOfBlock};
    }
  });
}

void AccessHistory::write(uint64_t offset, int size, int thread, const Times& times, bool shared) {
  for_each_cell(offset, size, [&](Cell& cell) {
    require_order(cell.write, "a write after a write", thread, times, shared);
    require_order(cell.read, "a write after a read", thread, times, shared);
    cell.write = {times.warp_barrier, unsigned(thread)};
  });
}

void AccessHistory::start_copy(uint64_t offset, int size, int thread, const Times& times) {
  write(offset, size, thread, times, true);
  for_each_cell(offset, size, [](Cell& cell) { cell.write.who = kInFlight; });
}

void AccessHistory::finish_copy(uint64_t offset, int size, int thread, const Times& times) {
  for_each_cell(offset, size, [&](Cell& cell) {
    cell.write = {times.warp_barrier, unsigned(thread)};
  });
}

}  // namespace simulator

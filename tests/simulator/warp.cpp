#include "tests/simulator/warp.h"

#include <cstring>

namespace simulator {

Lanes<char*> Warp::access(Space space, const Lanes<uint64_t>& addresses, Mask mask, int size,
                          Use use) {
  Lanes<char*> places;
  if (space == Space::kGeneric) {
    for (const Space own : {Space::kGlobal, Space::kShared, Space::kLocal, Space::kParam}) {
      Mask inside = 0;
      Lanes<uint64_t> offsets;
      for_each_lane(mask, [&](int lane) {
        offsets[lane] = addresses[lane] - window_of(own);
        inside |= Mask{offsets[lane] < window_of(Space::kShared)} << lane;
      });
      const Lanes<char*> found = access(own, offsets, inside, size, use);
      for_each_lane(inside, [&](int lane) { places[lane] = found[lane]; });
      mask &= ~inside;
    }
    if (mask != 0) throw Fault("out-of-bounds access to no memory at all");
    return places;
  }

  for_each_lane(mask, [&](int lane) {
    if ((addresses[lane] & (size - 1)) != 0) throw Fault("misaligned address");
  });
  if (space == Space::kLocal || space == Space::kParam) {
    const bool is_local = space == Space::kLocal;
    const uint64_t bytes = is_local ? block->local_bytes : block->parameters.size();
    for_each_lane(mask, [&](int lane) {
      if (addresses[lane] >= bytes) throw Fault("out-of-bounds access to a thread's own memory");
      places[lane] = (is_local ? local + lane * bytes : block->parameters.data()) + addresses[lane];
    });
    return places;
  }

  const bool shared = space == Space::kShared;
  Region* region = nullptr;
  for_each_lane(mask, [&](int lane) {
    const uint64_t address = addresses[lane];
    if (!region || !region->holds(address, size)) {
      region = &(shared ? block->shared : global_memory()).find(address, size);
    }
    const uint64_t offset = region->offset_of(address);
    const int thread = first_thread + lane;
    if (use == Use::kRead) region->history.read(offset, size, thread, times, shared);
    if (use == Use::kWrite) region->history.write(offset, size, thread, times, shared);
    if (use == Use::kStartCopy) region->history.start_copy(offset, size, thread, times);
    places[lane] = region->data + (address - region->address);
  });
  if (shared) {
    block->counts.bank_conflicts += bank_conflicts(addresses, mask, size);
  } else {
    block->counts.global_bytes += sector_bytes(addresses, mask);
  }
  return places;
}

void Warp::wait_for_copies(Mask mask, uint64_t pending) {
  std::erase_if(copies, [&](const AsyncCopy& copy) {
    if ((mask >> copy.lane & 1) == 0 || copy.group + pending >= committed_groups[copy.lane]) {
      return false;
    }
    Region& region = block->shared.find(copy.to, copy.size);
    region.history.finish_copy(region.offset_of(copy.to), copy.size, first_thread + copy.lane,
                               times);
    std::memcpy(region.data + (copy.to - region.address), copy.data.data(), copy.size);
    return true;
  });
}

}  // namespace simulator

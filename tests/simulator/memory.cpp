#include "tests/simulator/memory.h"

#include <algorithm>
#include <cstring>

namespace simulator {

void AddressSpace::add(uint64_t address, uint64_t bytes, void* data) {
  const auto [place, is_new] =
      regions_.try_emplace({address, bytes}, Region{address, bytes, static_cast<char*>(data)});
  if (!is_new) ++place->second.owners;
}

void AddressSpace::remove(uint64_t address, uint64_t bytes) {
  const auto place = regions_.find({address, bytes});
  if (--place->second.owners == 0) regions_.erase(place);
}

Region& AddressSpace::find(uint64_t address, uint64_t bytes) {
  const auto after = std::make_reverse_iterator(regions_.upper_bound({address, UINT64_MAX}));
  // Regions can overlap: two tensors may be made from parts of one NumPy array.
  for (auto place = after; place != regions_.rend(); ++place) {
    if (place->second.holds(address, bytes)) return place->second;
  }
  std::string message = std::string("out-of-bounds access to ") + name_ + " memory";
  if (after != regions_.rend()) {
    message += ": " + std::to_string(bytes) + " bytes at offset " +
               std::to_string(address - after->second.address) + " of " +
               std::to_string(after->second.bytes);
  }
  throw Fault(message);
}

AddressSpace& global_memory() {
  // Never destroyed: tensors can outlive static objects.
  static auto* const kMemory = new AddressSpace("global");
  return *kMemory;
}

Mapping::Mapping(const void* data, uint64_t bytes)
    : address_(reinterpret_cast<uint64_t>(data)), bytes_(bytes) {
  const std::lock_guard lock(device().mutex);
  global_memory().add(address_, bytes_, const_cast<void*>(data));
}

Mapping::~Mapping() {
  const std::lock_guard lock(device().mutex);
  global_memory().remove(address_, bytes_);
}

namespace {

void* allocate_poisoned(uint64_t bytes) {
  constexpr uint64_t kAlignment = 256;
  // The padding keeps an overrun from landing in the next allocation.
  void* data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 4) * kAlignment);
  if (!data) throw std::bad_alloc();
  return std::memset(data, 0xFF, bytes);
}

}  // namespace

Allocation::Allocation(uint64_t bytes)
    : data_(allocate_poisoned(bytes), std::free), mapping_(data_.get(), bytes) {}

int sector_bytes(const Lanes<uint64_t>& addresses, Mask mask) {
  constexpr int kSector = 32;
  Lanes<uint64_t> sectors;
  auto end = sectors.begin();
  for_each_lane(mask, [&](int lane) {
    const uint64_t sector = addresses[lane] / kSector;
    if (std::find(sectors.begin(), end, sector) == end) *end++ = sector;
  });
  return kSector * static_cast<int>(end - sectors.begin());
}

int bank_conflicts(const Lanes<uint64_t>& addresses, Mask mask, int size) {
  // A pass moves 128 bytes, so 8-byte accesses go by half warps and 16-byte ones by quarters. Each
  // access covers one group of banks, and those to the same place share a pass.
  const int width = std::max(size, 4);
  const int groups = 128 / width;
  const int shift = std::countr_zero(unsigned(width));
  int conflicts = 0;
  for (int first = 0; first < kLanes; first += groups) {
    Lanes<Lanes<uint64_t>> places;
    Lanes<int> counts{};
    int passes = 1;
    for_each_lane(mask & Mask((uint64_t{1} << groups) - 1) << first, [&](int lane) {
      const uint64_t place = addresses[lane] >> shift;
      const uint64_t group = place & (groups - 1);
      const auto end = places[group].begin() + counts[group];
      if (std::find(places[group].begin(), end, place) != end) return;
      *end = place;
      passes = std::max(passes, ++counts[group]);
    });
    conflicts += passes - 1;
  }
  return conflicts;
}

}  // namespace simulator

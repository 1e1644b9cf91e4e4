#include "csrc/host_memory.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lf {
namespace {

constexpr std::size_t kMegabyte = std::size_t{1} << 20;
constexpr std::size_t kSmallestKept = kMegabyte / 32;
// Buffers on either side of this size have a shelf each, so that small ones evict no large one.
constexpr std::size_t kSmallestLarge = kMegabyte / 2;
constexpr std::size_t kMostBytesKept = 512 * kMegabyte;
// Reusing pages that the system was free to reclaim costs a row op 10–15%, so the newest are
// spared.
constexpr std::size_t kMostBytesHeld = 256 * kMegabyte;
constexpr std::size_t kMostBuffersKept = 16;  // on each shelf

struct Buffer {
  c10::DataPtr memory;
  std::size_t bytes;
  bool reclaimable = false;
};

#ifdef __linux__
// Hints about the whole huge pages within a buffer. A refusal changes nothing but speed.
void advise(const Buffer& buffer, int advice) {
  constexpr std::size_t kHugePage = 2 * kMegabyte;
  void* data = buffer.memory.get();
  std::size_t bytes = buffer.bytes;
  if (bytes < 16 * kHugePage || !std::align(kHugePage, kHugePage, data, bytes)) return;
  madvise(data, bytes / kHugePage * kHugePage, advice);
}
void prefer_huge_pages(const Buffer& buffer) { advise(buffer, MADV_HUGEPAGE); }
void let_system_reclaim(const Buffer& buffer) { advise(buffer, MADV_FREE); }
#else
void prefer_huge_pages(const Buffer& /*buffer*/) {}
void let_system_reclaim(const Buffer& /*buffer*/) {}
#endif

// The lock is only ever tried, so a fork in mid-call cannot leave the child waiting on it.
class KeepingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes < kSmallestKept || bytes > kMostBytesKept)
      return c10::GetCPUAllocator()->allocate(bytes);
    std::unique_ptr<Buffer> buffer = take(bytes);
    if (!buffer) {
      buffer = std::make_unique<Buffer>(Buffer{c10::GetCPUAllocator()->allocate(bytes), bytes});
      prefer_huge_pages(*buffer);
    }
    void* data = buffer->memory.get();
    return {data, buffer.release(), keep, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return data.get_deleter() == keep || Allocator::is_simple_data_ptr(data);
  }

 private:
  struct Shelf {
    std::list<std::unique_ptr<Buffer>> buffers;  // newest first
    std::size_t bytes = 0;
  };
  Shelf& shelf_for(std::size_t bytes) { return shelves_[bytes >= kSmallestLarge]; }

  std::unique_ptr<Buffer> take(std::size_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    Shelf& shelf = shelf_for(bytes);
    const auto fit =
        std::find_if(shelf.buffers.begin(), shelf.buffers.end(), [bytes](const auto& buffer) {
          return buffer->bytes >= bytes && buffer->bytes <= bytes + bytes / 8;
        });
    if (fit == shelf.buffers.end()) return nullptr;
    std::unique_ptr<Buffer> buffer = std::move(*fit);
    shelf.buffers.erase(fit);
    shelf.bytes -= buffer->bytes;
    return buffer;
  }

  static void keep(void* context) {
    std::unique_ptr<Buffer> buffer(static_cast<Buffer*>(context));
    auto& self = *static_cast<KeepingAllocator*>(host_allocator());
    buffer->reclaimable = false;
    const std::unique_lock lock(self.mutex_, std::try_to_lock);
    if (!lock) return;
    Shelf& shelf = self.shelf_for(buffer->bytes);
    shelf.bytes += buffer->bytes;
    shelf.buffers.push_front(std::move(buffer));
    while (shelf.bytes > kMostBytesKept || shelf.buffers.size() > kMostBuffersKept) {
      shelf.bytes -= shelf.buffers.back()->bytes;
      shelf.buffers.pop_back();
    }
    if (shelf.bytes <= kMostBytesHeld) return;
    std::size_t held = 0;
    for (const auto& kept : shelf.buffers) {
      held += kept->bytes;
      if (held > kMostBytesHeld && !std::exchange(kept->reclaimable, true))
        let_system_reclaim(*kept);
    }
  }

  std::mutex mutex_;
  Shelf shelves_[2];
};

}  // namespace

c10::Allocator* host_allocator() {
  // Never destroyed: tensors can outlive static objects.
  static auto* const kAllocator = new KeepingAllocator;
  return kAllocator;
}

}  // namespace lf

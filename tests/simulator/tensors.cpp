#include "tests/simulator/tensors.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>

#include <deque>

#include "tests/simulator/memory.h"

namespace simulator {
namespace {

thread_local int ops_in_progress = 0;

class OpInProgress final : public at::ObserverContext {
 public:
  explicit OpInProgress(const at::RecordFunction& op) {
    ++ops_in_progress;
    for (const c10::IValue& argument : op.inputs()) {
      if (argument.isTensor()) map(argument.toTensor());
      if (!argument.isList()) continue;
      for (const c10::IValue& entry : argument.toListRef()) {
        if (entry.isTensor()) map(entry.toTensor());
      }
    }
  }
  ~OpInProgress() override { --ops_in_progress; }

 private:
  void map(const at::Tensor& tensor) {
    // The tensors of a tracer or a transform have no memory.
    constexpr c10::DispatchKeySet kTraced(
        {c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
         c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched,
         c10::DispatchKey::Batched});
    if (!tensor.has_storage() || !tensor.is_cpu() || tensor.key_set().has_any(kTraced)) return;
    mappings_.emplace_back(tensor.storage().data(), tensor.storage().nbytes());
  }

  std::deque<Mapping> mappings_;
};

std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op) {
  if (!std::string_view(op.name()).starts_with("lorentzflow::")) return nullptr;
  return std::make_unique<OpInProgress>(op);
}

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (ops_in_progress == 0 || bytes == 0) return host()->allocate(bytes);
    auto* const allocation = new Allocation(bytes);
    return {allocation->data(), allocation, release, c10::DeviceType::CPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return host()->raw_deleter(); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static c10::Allocator* host() { return c10::GetDefaultCPUAllocator(); }
  static void release(void* allocation) { delete static_cast<Allocation*>(allocation); }
};

}  // namespace

void watch_tensors(bool on) {
  // Never destroyed: tensors can outlive static objects.
  static auto* const kAllocator = new DeviceAllocator;
  static at::CallbackHandle observer = 0;
  if (on == (observer != 0)) return;
  c10::SetCPUAllocator(on ? kAllocator : c10::GetDefaultCPUAllocator());
  if (on) {
    observer = at::addGlobalCallback(
        at::RecordFunctionCallback(enter_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  } else {
    at::removeCallback(std::exchange(observer, 0));
  }
}

}  // namespace simulator

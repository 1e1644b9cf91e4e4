#include "csrc/runtime/interrupts.h"

#include <torch/csrc/Exceptions.h>
#include <unistd.h>

namespace lf {

void Interrupts::check() {
  // Taking the GIL can mean waiting for another thread.
  constexpr std::chrono::milliseconds kPeriod(100);
  // A forked child's only thread keeps the answer of the one that forked it, at worst "no".
  thread_local const bool is_main = gettid() == getpid();
  if (raised_) std::rethrow_exception(error_);
  if (!is_main) return;
  const auto now = std::chrono::steady_clock::now();
  if (next_ == decltype(next_)()) next_ = now + kPeriod;
  if (now < next_) return;
  next_ = now + kPeriod;

  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  python_error error;
  error.persist();
  error_ = std::make_exception_ptr(std::move(error));
  raised_ = true;
  std::rethrow_exception(error_);
}

}  // namespace lf

// Lets Ctrl-C end a long call on the CPU.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>

namespace lf {

class Interrupts {
 public:
  // On the main thread, runs Python's signal handlers now and then. Once one has raised, this
  // throws its exception on every thread.
  void check();

 private:
  std::chrono::steady_clock::time_point next_;
  std::exception_ptr error_;
  std::atomic<bool> raised_ = false;
};

}  // namespace lf

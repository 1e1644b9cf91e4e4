// What the simulator's own tests share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/simulator/context.h"

namespace simulator {

inline constexpr int kThreads = 64;

class Simulator : public testing::Test {
 protected:
  Simulator() {
    device().gpu = kH100;
    device().contracts = true;
  }

  template <class T>
  T* allocate(int count) {
    return static_cast<T*>(context.allocate(count * sizeof(T)));
  }
  // Returns the launch's counts.
  template <class... Parameters, class... Arguments>
  Launch run_blocks(dim3 grid, void (*kernel)(Parameters...), Arguments... arguments) {
    kernel<<<grid, kThreads, 0, current_stream()>>>(arguments...);
    return device().launches.back();
  }
  template <class... Parameters, class... Arguments>
  Launch run(void (*kernel)(Parameters...), Arguments... arguments) {
    return run_blocks(1, kernel, arguments...);
  }

  Context context;
  int* out = allocate<int>(kThreads);
};

}  // namespace simulator

#define EXPECT_FAULT(statement, message) \
  EXPECT_THAT([&] { statement; },        \
              testing::ThrowsMessage<simulator::Fault>(testing::HasSubstr(message)))

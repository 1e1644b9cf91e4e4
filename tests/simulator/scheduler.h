// Runs a grid: one block at a time, and in it one warp at a time, from barrier to barrier.
#pragma once

#include <vector_types.h>

#include "tests/simulator/program.h"

namespace simulator {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  uint64_t dynamic_shared_bytes = 0;
};

// `arguments` point to the parameters' values. Returns the counts.
Launch run_grid(const Program& program, const LaunchShape& shape, void* const* arguments);

}  // namespace simulator

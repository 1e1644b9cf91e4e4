// The pair engine's sizes on a GPU. They affect speed and memory, never the accuracy bounds.
#pragma once

#include <cstdint>

namespace lf {

struct PairTuning {
  // For float32 products, from this architecture on. Older GPUs use SGEMM.
  std::int64_t tensor_cores_from = 80;

  // The entries that a backward pass holds at a time, at 8 bytes each in float32; float64 holds
  // half as many. A panel has at least this many rows, or else the products for y would be thin.
  std::int64_t panel_entries = std::int64_t{1} << 25;
  std::int64_t panel_rows = 2048;

  std::int64_t target_blocks = 1024;
};

}  // namespace lf

// The pair engine's sizes on a GPU. They affect speed and memory, never the accuracy bounds.
#pragma once

#include <cstdint>

namespace lf {

inline constexpr int kMaxPerRowSide = 1024;  // sizes its shared memory

struct PairTuning {
  // For float32 products, from this architecture on. Older GPUs use SGEMM.
  std::int64_t tensor_cores_from = 80;

  // The entries that a backward pass holds at a time, at 8 bytes each in float32; float64 holds
  // half as many. A panel has at least this many rows, or else the products for y would be thin.
  std::int64_t panel_entries = std::int64_t{1} << 25;
  std::int64_t panel_rows = 2048;

  std::int64_t target_blocks = 1024;

  // A one-sided loss within both limits goes to the row engine, which needs few launches.
  std::int64_t per_row_max_side = kMaxPerRowSide;
  std::int64_t per_row_max_work = std::int64_t{1} << 25;
  // That engine forms no product when a row has up to this many entries.
  std::int64_t chord_max_columns = 256;
};

}  // namespace lf

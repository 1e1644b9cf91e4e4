// The pair engine's sizes on a GPU. They affect speed and memory, never the accuracy bounds.
#pragma once

#include <cstdint>

namespace lf {

inline constexpr int kMaxLineSide = 1024;  // sizes its shared memory

struct PairTuning {
  bool has_tensor_cores = true;

  // cuBLAS forms the products only when all three hold; otherwise the tile kernel does.
  std::int64_t blas_min_dim = 48;
  std::int64_t blas_min_side = 64;
  std::int64_t blas_min_work = std::int64_t{1} << 27;  // multiply-adds

  // A float panel of 32 MB fits the L2 of an A100 or H100. Both are multiples of the tile.
  std::int64_t panel_rows = 4096;
  std::int64_t panel_columns = 2048;

  std::int64_t blocks_wanted = 1024;

  // A one-sided loss within both limits goes to the line engine, which needs few launches.
  std::int64_t line_max_side = kMaxLineSide;
  std::int64_t line_max_work = std::int64_t{1} << 25;
  // That engine forms no product when a line has up to this many entries.
  std::int64_t chord_max_columns = 256;
};

}  // namespace lf

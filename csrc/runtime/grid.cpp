#include "csrc/runtime/grid.h"

namespace lf {
namespace {

// The stride that walks dimensions [begin, end) of the grid as one.
std::optional<int64_t> collapse(const Grid& grid, const at::Tensor& tensor, int64_t trailing,
                                std::size_t begin, std::size_t end) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  const int64_t shift = std::ssize(sizes) - trailing - std::ssize(grid.shape);
  int64_t stride = 0;
  int64_t covered = 1;
  for (std::size_t k = end; k-- > begin;) {
    if (grid.shape[k] == 1) continue;
    const int64_t own = static_cast<int64_t>(k) + shift;
    const int64_t step = own < 0 || sizes[own] == 1 ? 0 : strides[own];
    if (covered == 1) stride = step;
    if (step != stride * covered) return std::nullopt;
    covered *= grid.shape[k];
  }
  return stride;
}

}  // namespace

std::optional<std::pair<int64_t, int64_t>> Grid::strides(const at::Tensor& tensor,
                                                         int64_t trailing) const {
  const std::optional<int64_t> outer = collapse(*this, tensor, trailing, 0, split);
  const std::optional<int64_t> inner = collapse(*this, tensor, trailing, split, shape.size());
  if (!outer || !inner) return std::nullopt;
  return std::pair(*outer, *inner);
}

}  // namespace lf

#include "csrc/ops/pair_layout.h"

namespace lf {

c10::SymDimVector describe_rows(const Arguments& arguments) {
  c10::SymDimVector shape;
  for (const std::size_t k : {kX, kY}) {
    arguments.space_dim(k, !arguments.flag("space_only"), 2);
    arguments.broadcast(shape, k, 2);
  }
  shape.push_back(arguments.tensor(kX).sym_size(-2));
  return shape;
}

composite::Pairs composite_pairs(const Arguments& arguments) {
  return {arguments.tensor(kX), arguments.tensor(kY), arguments.scalar_f64(curv_input(arguments)),
          arguments.flag("space_only")};
}

at::Tensor fused_distances(const composite::Pairs& pairs) {
  Call call = default_call(find_operator("pairwise_dist"));
  std::ranges::copy(Tensors{pairs.x, pairs.y, pairs.curv}, call.variables.begin());
  call.option("space_only") = true;
  return dispatch(call)[0];
}

std::vector<Rows> cut(int64_t count, int64_t each) {
  std::vector<Rows> ranges;
  for (int64_t first = 0; first < count; first += each)
    ranges.push_back({first, std::min(each, count - first)});
  return ranges;
}

std::vector<Rows> strips(const Arguments& arguments, PairInput side) {
  constexpr int64_t kStrips = 8;
  constexpr int64_t kMinEntries = 1 << 15;  // fewer take no memory to speak of
  const int64_t n = arguments.tensor(side).size(-2);
  int64_t entries = arguments.tensor(kY).size(-2);
  for (const c10::SymInt& size : describe_rows(arguments)) entries *= size.expect_int();
  return cut(n, (n - 1) / std::clamp<int64_t>(entries / kMinEntries, 1, kStrips) + 1);
}

PairLayout::PairLayout(Launch& launch, bool may_fold)
    : launch_(launch), width_(launch.arguments.tensor(kX).size(-1)) {
  const at::Tensor& y = launch.arguments.tensor(kY);
  const c10::SymDimVector rows = describe_rows(launch.arguments);
  x_shape_ = at::DimVector(C10_AS_INTARRAYREF_SLOW(c10::SymIntArrayRef(rows)));
  folded_ = may_fold && y.numel() == y.size(-2) * width_;
  y_shape_ = folded_ ? at::DimVector(y.dim() - 1, 1) : x_shape_;
  y_shape_.back() = y.size(-2);
  for (const std::size_t side : {kX, kY}) launch.require_addressable(shape(side));
}

}  // namespace lf

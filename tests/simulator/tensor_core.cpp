#include "tests/simulator/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace simulator {
namespace {

double with_bits(double value, uint64_t kept) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(value) & kept);
}
double binade_of(double value) { return with_bits(value, 0x7FF0'0000'0000'0000); }

}  // namespace

const TensorCore::Factor* TensorCore::factors_of(HalfFormat format) {
  const auto table = [](HalfFormat format, double least_normal) {
    std::vector<Factor> factors;
    for (unsigned bits = 0; bits <= UINT16_MAX; ++bits) {
      const double value = from_half(format, bits);
      factors.push_back({value, value == 0 ? 0 : std::max(binade_of(value), least_normal)});
    }
    return factors;
  };
  static const auto kFloat16 = table(HalfFormat::kFloat16, 0x1p-14);
  static const auto kBfloat16 = table(HalfFormat::kBfloat16, 0x1p-126);
  return (format == HalfFormat::kFloat16 ? kFloat16 : kBfloat16).data();
}

TensorCore::TensorCore(const Gpu& gpu, HalfFormat format, const MmaOperand* columns)
    : gpu_(gpu), factors_(factors_of(format)) {
  for (int k = 0; k < kMmaDepth; ++k) {
    for (int j = 0; j < kMmaColumns; ++j) {
      values_[k][j] = factors_[columns[j][k]].value;
      binades_[k][j] = factors_[columns[j][k]].binade;
    }
  }
}

// A sum with an infinite term comes out as NaN, where a GPU may give the infinity.
void TensorCore::accumulate(const MmaOperand& row, MmaSums& sums) const {
  const auto steps = static_cast<double>(1 << gpu_.tensor_bits);
  for (int first = 0; first < kMmaDepth; first += gpu_.tensor_group) {
    double largest[kMmaColumns];
    double scale[kMmaColumns];
    double total[kMmaColumns];
    for (int j = 0; j < kMmaColumns; ++j) largest[j] = std::max(binade_of(sums[j]), 0x1p-300);
    for (int k = first; k < first + gpu_.tensor_group; ++k) {
      const double binade = factors_[row[k]].binade;
#pragma omp simd
      for (int j = 0; j < kMmaColumns; ++j) {
        const double own = binade * binades_[k][j];
        largest[j] = own > largest[j] ? own : largest[j];
      }
    }
    for (int j = 0; j < kMmaColumns; ++j) {
      scale[j] = steps / largest[j];
      total[j] = std::trunc(sums[j] * scale[j]);
    }
    for (int k = first; k < first + gpu_.tensor_group; ++k) {
      const double value = factors_[row[k]].value;
#pragma omp simd
      for (int j = 0; j < kMmaColumns; ++j)
        total[j] += std::trunc(value * values_[k][j] * scale[j]);
    }
    for (int j = 0; j < kMmaColumns; ++j) {
      sums[j] = static_cast<float>(with_bits(total[j] / scale[j], ~uint64_t{0} << (53 - 24)));
    }
  }
}

}  // namespace simulator

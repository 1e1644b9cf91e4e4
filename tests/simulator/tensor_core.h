// How a tensor core adds products of 16-bit numbers to a float.
//
// The products of a group are exact. They and the running sum are aligned to the largest exponent
// among them and truncated, added exactly, and truncated to a float. A product's exponent is the
// sum of its factors', not normalised. An H200 gives the same bits.
#pragma once

#include <array>

#include "tests/simulator/device.h"
#include "tests/simulator/halves.h"

namespace simulator {

inline constexpr int kMmaDepth = 16;
inline constexpr int kMmaColumns = 8;
using MmaOperand = std::array<uint16_t, kMmaDepth>;  // a row of A, or a column of B
using MmaSums = std::array<float, kMmaColumns>;

// Holds one instruction's B.
class TensorCore {
 public:
  TensorCore(const Gpu& gpu, HalfFormat format, const MmaOperand* columns);
  void accumulate(const MmaOperand& row, MmaSums& sums) const;

 private:
  struct Factor {
    double value;
    double binade;  // 2 to the power of its exponent; 0 for 0
  };
  static const Factor* factors_of(HalfFormat format);  // by their bits

  const Gpu& gpu_;
  const Factor* factors_;
  double values_[kMmaDepth][kMmaColumns];
  double binades_[kMmaDepth][kMmaColumns];
};

}  // namespace simulator

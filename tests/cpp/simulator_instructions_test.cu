// What the simulator computes where a GPU is not IEEE arithmetic, and what it counts.
#include <cmath>

#include "tests/cpp/simulator_test.cuh"
#include "tests/simulator/tensor_core.h"

namespace simulator {
namespace {

TEST_F(Simulator, FreshGlobalMemoryIsNan) { EXPECT_TRUE(std::isnan(*allocate<float>(1))); }

__global__ void round_to_halves(float* values) {
  const float value = values[threadIdx.x];
  values[threadIdx.x] = threadIdx.x < 5 ? __half2float(__float2half_rn(value))
                                        : __bfloat162float(__float2bfloat16_rn(value));
}

TEST_F(Simulator, RoundsToHalfAndBfloat16) {
  float* values = allocate<float>(kThreads);
  const float given[] = {2049, 2051, 65520, 0x1.8p-25F, 0x1p-26F, 0x1.03p100F};
  std::copy_n(given, 6, values);
  run(round_to_halves, values);
  EXPECT_THAT(std::vector(values, values + 6),
              testing::ElementsAre(2048, 2052, INFINITY, 0x1p-24F, 0, 0x1.04p100F));
}

__global__ void square_less_one(float* values) {
  if (threadIdx.x > 0) return;
  // In assembly, since the compiler would fuse the first pair itself.
  asm("{ .reg .f32 p; mul.f32 p, %1, %1; sub.f32 %0, p, 0f3F800000; }"
      : "=f"(values[1])
      : "f"(values[0]));
  values[2] = __fmul_rn(values[0], values[0]) - 1;
}

TEST_F(Simulator, ContractsOnlyWhatPtxasMayAndOnlyIfAsked) {
  float* values = allocate<float>(3);
  values[0] = 1 + 0x1p-13F;
  for (const bool contracts : {false, true}) {
    device().contracts = contracts;
    run(square_less_one, values);
    EXPECT_EQ(values[1], 0x1p-12F + (contracts ? 0x1p-26F : 0));
    EXPECT_EQ(values[2], 0x1p-12F);
  }
}

__global__ void approximate(float* logs, float* powers) {
  const float value = 1 + static_cast<float>(threadIdx.x) / kThreads;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logs[threadIdx.x]) : "f"(value));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(powers[threadIdx.x]) : "f"(value));
}

TEST_F(Simulator, ApproximationsErrBothWaysAsFarAsTheManualAllows) {
  float* logs = allocate<float>(kThreads);
  float* powers = allocate<float>(kThreads);
  run(approximate, logs, powers);
  std::vector<double> shares[2];  // of the bound
  for (int k = 0; k < kThreads; ++k) {
    shares[0].push_back((logs[k] - std::log2(1 + double(k) / kThreads)) / 0x1p-22);
    shares[1].push_back((powers[k] - std::exp2(1 + double(k) / kThreads)) / 0x1p-21);
  }
  for (const std::vector<double>& errors : shares) {
    EXPECT_NEAR(*std::min_element(errors.begin(), errors.end()), -0.95, 0.05001);
    EXPECT_NEAR(*std::max_element(errors.begin(), errors.end()), 0.95, 0.05001);
  }
}

// 1·1, and fifteen products of this size.
float tensor_sum(const Gpu& gpu, float small) {
  MmaOperand row;
  MmaOperand columns[kMmaColumns] = {};
  row.fill(to_half(HalfFormat::kFloat16, 0x1p-12F));
  columns[0].fill(to_half(HalfFormat::kFloat16, small * 0x1p12F));
  row[0] = columns[0][0] = to_half(HalfFormat::kFloat16, 1);
  MmaSums sums{};
  TensorCore(gpu, HalfFormat::kFloat16, columns).accumulate(row, sums);
  return sums[0];
}

TEST_F(Simulator, TensorCoresTruncateAsEachGpusDo) {
  EXPECT_EQ(tensor_sum(kH100, 0x1.ffp-26F), 1);
  EXPECT_EQ(tensor_sum(kH100, 0x1.ffp-25F), 1 + 3 * 0x1p-23F);  // 15/4 steps of a float
  EXPECT_EQ(tensor_sum(kA100, 0x1.ffp-25F), 1);
  EXPECT_EQ(tensor_sum(kA100, 0x1.ffp-24F), 1 + 7 * 0x1p-23F);  // 7/2, and then 8/2
}

__global__ void gather(const int* from, int* out, unsigned global_step, unsigned shared_step) {
  __shared__ int cells[32 * kThreads];
  cells[threadIdx.x * shared_step] = from[threadIdx.x * global_step];
  __syncthreads();
  out[threadIdx.x] = cells[0];
}

TEST_F(Simulator, CountsSectorsAndBankConflicts) {
  const int* from = allocate<int>(16 * kThreads);
  constexpr int kWritten = 4 * kThreads;
  EXPECT_EQ(run(gather, from, out, 0U, 1U).global_bytes, 2 * 32 + kWritten);
  EXPECT_EQ(run(gather, from + 1, out, 1U, 1U).global_bytes, 2 * 5 * 32 + kWritten);
  EXPECT_EQ(run(gather, from, out, 16U, 1U).global_bytes, 32 * kThreads + kWritten);
  EXPECT_EQ(run(gather, from, out, 1U, 31U).bank_conflicts, 0);
  EXPECT_EQ(run(gather, from, out, 1U, 2U).bank_conflicts, 2 * 1);
  EXPECT_EQ(run(gather, from, out, 1U, 32U).bank_conflicts, 2 * 31);
}

// The odd lanes make a detour that lies after the code which all lanes then run.
__global__ void detour() {
  asm volatile(
      "{ .reg .pred odd; .reg .b32 lane;"
      "  mov.b32 lane, %laneid; and.b32 lane, lane, 1; setp.eq.b32 odd, lane, 1; @odd bra away;"
      "  back: add.s32 lane, lane, 1; add.s32 lane, lane, 1; bra done;"
      "  away: add.s32 lane, lane, 1; bra back;"
      "  done: }");
}

TEST_F(Simulator, CountsEachInstructionThatAWarpIssuesOnce) {
  constexpr int kIssued = 3 + 2 + 3 + 1;  // the last is ret
  EXPECT_EQ(run(detour).instructions, kThreads * kIssued);
}

}  // namespace
}  // namespace simulator

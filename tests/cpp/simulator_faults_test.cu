// The simulator catches what a GPU would refuse or leave undefined. Each fault has a correct twin.
#include <cuda_pipeline.h>

#include "tests/cpp/simulator_test.cuh"

namespace simulator {
namespace {

// Keeps the compiler from holding a value in a register across this point.
__device__ void forget_memory() { asm volatile("" ::: "memory"); }

__global__ void reverse_twice(int* out, int barriers) {
  __shared__ int cells[kThreads];
  cells[threadIdx.x] = 0;
  __syncthreads();
  cells[threadIdx.x] = static_cast<int>(threadIdx.x);
  if (barriers >= 1) __syncthreads();
  const int mirrored = cells[kThreads - 1 - threadIdx.x];
  if (barriers >= 2) __syncthreads();
  cells[threadIdx.x] = mirrored;
  forget_memory();
  out[threadIdx.x] = cells[threadIdx.x];
}

TEST_F(Simulator, CatchesAMissingBarrier) {
  run(reverse_twice, out, 2);
  EXPECT_EQ(out[3], kThreads - 4);
  EXPECT_FAULT(run(reverse_twice, out, 1), "missing barrier in shared memory");
  EXPECT_FAULT(run(reverse_twice, out, 0), "missing barrier in shared memory");
}

__global__ void swap_with(int* out, unsigned partner, bool waits) {
  out[threadIdx.x] = static_cast<int>(threadIdx.x);
  if (waits) __syncwarp();
  const int theirs = out[threadIdx.x ^ partner];
  __syncthreads();
  out[threadIdx.x] = theirs;
}

TEST_F(Simulator, AWarpBarrierOrdersItsOwnWarpOnly) {
  run(swap_with, out, 1U, true);
  EXPECT_EQ(out[6], 7);
  EXPECT_FAULT(run(swap_with, out, 1U, false), "missing barrier in global memory");
  EXPECT_FAULT(run(swap_with, out, 32U, true), "missing barrier in global memory");
}

__global__ void copy_cell(int* out, unsigned from_step, unsigned to_step) {
  if (threadIdx.x == 0) out[1 + blockIdx.x * to_step] = out[blockIdx.x * from_step];
}

__global__ void write_own_byte(char* out) {
  if (threadIdx.x == 0) out[blockIdx.x] = 1;
}

TEST_F(Simulator, CatchesARaceBetweenBlocks) {
  run_blocks(2, copy_cell, out, 0U, 1U);
  run_blocks(4, write_own_byte, reinterpret_cast<char*>(out));
  EXPECT_FAULT(run_blocks(2, copy_cell, out, 0U, 0U),
               "blocks in global memory: a write after a write");
  EXPECT_FAULT(run_blocks(2, copy_cell, out, 1U, 1U),
               "blocks in global memory: a read after a write");
  EXPECT_FAULT(run_blocks(2, copy_cell, out + 1, 0U, ~0U),
               "blocks in global memory: a write after a read");
}

__global__ void read_first_cell(int* out, unsigned writing_blocks) {
  __shared__ int cell;
  if (threadIdx.x == 0 && blockIdx.x < writing_blocks) cell = *out + 8;
  __syncthreads();
  if (threadIdx.x == 5) out[1 + blockIdx.x] = cell;
}

TEST_F(Simulator, CatchesAReadOfUnwrittenSharedMemory) {
  run_blocks(2, read_first_cell, out, 2U);
  EXPECT_EQ(out[2], 7);
  EXPECT_FAULT(run_blocks(2, read_first_cell, out, 1U), "unwritten shared memory");
}

__global__ void through_shared(int* out, int shift) {
  __shared__ int cells[kThreads];
  __shared__ int neighbours[kThreads];
  cells[static_cast<int>(threadIdx.x) + shift] = neighbours[threadIdx.x] = shift;
  __syncthreads();
  out[threadIdx.x] = cells[threadIdx.x ^ 1] + neighbours[threadIdx.x ^ 1];
}

__global__ void copy(const int* from, int* to) { to[threadIdx.x] = from[threadIdx.x]; }

TEST_F(Simulator, CatchesAnAccessOutOfBounds) {
  int* other = allocate<int>(kThreads);
  run(through_shared, out, 0);
  run(copy, out, other);
  for (const int shift : {1, -1}) {
    EXPECT_FAULT(run(through_shared, out, shift), "out-of-bounds access to shared memory");
    EXPECT_FAULT(run(copy, out + shift, other), "out-of-bounds access to global memory");
    EXPECT_FAULT(run(copy, out, other + shift), "out-of-bounds access to global memory");
  }
  int on_host[kThreads] = {};
  EXPECT_FAULT(run(copy, on_host, other), "out-of-bounds");
  EXPECT_FAULT(cudaMemsetAsync(out + 1, 0, sizeof on_host, current_stream()), "out-of-bounds");
}

__global__ void write_vector(int* out) {
  if (threadIdx.x == 0) *reinterpret_cast<int4*>(out) = {1, 2, 3, 4};
}

TEST_F(Simulator, CatchesAMisalignedAccess) {
  run(write_vector, out + 4);
  EXPECT_EQ(out[6], 3);
  EXPECT_FAULT(run(write_vector, out + 2), "misaligned address");
}

__global__ void partial_barrier(unsigned threads) {
  if (threadIdx.x < threads) __syncthreads();
}

__global__ void partial_shuffle(int* out, unsigned threads, unsigned mask) {
  if (threadIdx.x < threads) out[threadIdx.x] = __shfl_xor_sync(mask, int(threadIdx.x), 1);
}

TEST_F(Simulator, CatchesDivergence) {
  run(partial_barrier, 64U);
  for (const unsigned threads : {32U, 63U}) {
    EXPECT_FAULT(run(partial_barrier, threads), "divergent barrier");
  }
  run(partial_shuffle, out, 32U, ~0U);
  run(partial_shuffle, out, 4U, 0xFU);
  EXPECT_EQ(out[9], 8);
  EXPECT_FAULT(run(partial_shuffle, out, 37U, ~0U), "divergent shuffle");
  EXPECT_FAULT(run(partial_shuffle, out, 3U, 0x7U), "a lane that takes no part");
  EXPECT_FAULT(run(partial_shuffle, out, 4U, 0x3U), "missing from its own mask");
}

__global__ void copy_in_two_groups(const int* from, int* out, int pending, bool synchronises) {
  __shared__ int cells[2][kThreads];
  for (auto& stage : cells) {
    __pipeline_memcpy_async(stage + threadIdx.x, from + threadIdx.x, sizeof(int));
    __pipeline_commit();
  }
  __pipeline_wait_prior(pending);
  if (synchronises) __syncthreads();
  out[threadIdx.x] = cells[0][threadIdx.x ^ 1];
}

TEST_F(Simulator, AnAsynchronousCopyMustBeWaitedFor) {
  int* from = allocate<int>(kThreads);
  from[4] = 9;
  run(copy_in_two_groups, from, out, 1, true);
  EXPECT_EQ(out[5], 9);
  EXPECT_FAULT(run(copy_in_two_groups, from, out, 2, true), "missing wait");
  EXPECT_FAULT(run(copy_in_two_groups, from, out, 1, false), "missing barrier");
}

__global__ void __launch_bounds__(kThreads) use_dynamic(int* out, int last) {
  extern __shared__ int cells[];
  cells[last - threadIdx.x] = last;
  __syncthreads();
  out[threadIdx.x] = cells[last];
}

TEST_F(Simulator, RefusesAnIllegalLaunch) {
  const auto launch = [&](dim3 grid, int threads, int bytes, int used) {
    use_dynamic<<<grid, threads, bytes, current_stream()>>>(out, used / 4 - 1);
  };
  for (const dim3 grid : {dim3(0), dim3(1, 65536), dim3(1, 1, 65536)}) {
    EXPECT_FAULT(launch(grid, kThreads, 256, 256), "the grid is empty or too large");
  }
  EXPECT_FAULT(launch(1, 2 * kThreads, 512, 512), "launch bounds");
  EXPECT_FAULT((partial_barrier<<<1, 2048, 0, current_stream()>>>(0)), "launch bounds");

  constexpr int kLarge = 200 << 10;
  launch(1, kThreads, 48 << 10, 48 << 10);
  EXPECT_FAULT(launch(1, kThreads, 256, 260), "out-of-bounds access to shared memory");
  EXPECT_FAULT(launch(1, kThreads, kLarge, kLarge), "too much shared memory");
  cudaFuncSetAttribute(use_dynamic, cudaFuncAttributeMaxDynamicSharedMemorySize, kLarge);
  launch(1, kThreads, kLarge, kLarge);
  EXPECT_EQ(out[1], kLarge / 4 - 1);
  device().gpu = kA100;
  cudaFuncSetAttribute(use_dynamic, cudaFuncAttributeMaxDynamicSharedMemorySize, kLarge);
  EXPECT_FAULT(launch(1, kThreads, kLarge, kLarge), "too much shared memory");
}

__global__ void __launch_bounds__(1024, 3) crowded() {}

TEST_F(Simulator, RefusesLaunchBoundsThatNoMultiprocessorMeets) {
  EXPECT_FAULT(run(crowded), "more threads than a multiprocessor has");
}

TEST_F(Simulator, CatchesWorkOnAnotherStream) {
  EXPECT_FAULT((partial_barrier<<<1, kThreads>>>(0)), "another stream");
  EXPECT_FAULT(cudaMemsetAsync(out, 0, 4), "another stream");
}

__global__ void unknown_opcode() { asm volatile("pmevent 1;"); }
__global__ void unknown_modifier(int* out) { asm("add.sat.s32 %0, %0, 1;" : "+r"(*out)); }

TEST_F(Simulator, AnUnknownInstructionIsAnError) {
  EXPECT_FAULT(run(unknown_opcode), "unknown instruction: pmevent");
  EXPECT_FAULT(run(unknown_modifier, out), "unknown instruction: add.sat");
}

TEST_F(Simulator, ChecksEachCublasCall) {
  auto* handle = static_cast<cublasHandle_t>(context.blas_handle());
  float* a = allocate<float>(6);
  float* c = allocate<float>(4);
  for (int k = 0; k < 6; ++k) a[k] = static_cast<float>(k);
  const auto multiply = [&](int leading) {
    const float one = 1;
    const float zero = 0;
    cublasGemmStridedBatchedEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 2, 2, 3, &one, a, CUDA_R_32F,
                               leading, 0, a, CUDA_R_32F, 3, 0, &zero, c, CUDA_R_32F, 2, 0, 1,
                               CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  };
  EXPECT_FAULT(multiply(3), "TF32");
  cublasSetMathMode(handle, CUBLAS_DEFAULT_MATH);
  multiply(3);
  EXPECT_THAT(std::vector(c, c + 4), testing::ElementsAre(5, 14, 14, 50));
  EXPECT_FAULT(multiply(2), "a leading dimension is too small");
  EXPECT_FAULT(multiply(4), "out-of-bounds");
  EXPECT_FAULT(context.require_math_mode_restored(), "left changed");
  handle->stream = nullptr;
  EXPECT_FAULT(multiply(3), "another stream");
}

}  // namespace
}  // namespace simulator

// CUTLASS's sm_80 GEMM is right on a GPU, so it checks the layouts of mma, ldmatrix and cp.async
// against code that knows nothing of the simulator.
#include <cutlass/gemm/device/gemm.h>

#include <random>

#include "tests/cpp/simulator_test.cuh"

namespace simulator {
namespace {

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <class Element, class LayoutA, class LayoutB>
void check_gemm(Context& context) {
  using Gemm = cutlass::gemm::device::Gemm<
      Element, LayoutA, Element, LayoutB, float, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, cutlass::gemm::GemmShape<128, 128, 32>,
      cutlass::gemm::GemmShape<64, 64, 32>, cutlass::gemm::GemmShape<16, 8, 16>>;
  // Whole tiles: at an edge, CUTLASS multiplies unwritten shared memory and drops the result.
  constexpr int kRows = 256;
  constexpr int kColumns = 256;
  constexpr int kDepth = 168;

  // Small integers, so that every sum is exact.
  std::minstd_rand random;
  const auto matrix = [&]<class T, class Layout>(T, Layout, int rows, int columns) {
    T* data = static_cast<T*>(context.allocate(rows * columns * sizeof(T)));
    for (int k = 0; k < rows * columns; ++k) data[k] = T(static_cast<float>(random() % 15) - 7);
    return cutlass::TensorRef<T, Layout>(data, Layout::packed({rows, columns}));
  };
  const auto a = matrix(Element(), LayoutA(), kRows, kDepth);
  const auto b = matrix(Element(), LayoutB(), kDepth, kColumns);
  const auto c = matrix(0.F, RowMajor(), kRows, kColumns);
  ASSERT_EQ(Gemm()({{kRows, kColumns, kDepth}, a, b, c, c, {1.F, 0.F}}, nullptr, current_stream()),
            cutlass::Status::kSuccess);

  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) {
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += float(a.at({i, k})) * float(b.at({k, j}));
      ASSERT_EQ(c.at({i, j}), sum) << "at " << i << ", " << j;
    }
  }
  EXPECT_EQ(device().launches.back().tensor_macs, 256 * 256 * 192);  // in whole stages
}

TEST_F(Simulator, RunsCutlassGemm) {
  device().gpu = kA100;
  check_gemm<cutlass::half_t, RowMajor, ColumnMajor>(context);
  check_gemm<cutlass::bfloat16_t, ColumnMajor, RowMajor>(context);  // by ldmatrix.trans
}

}  // namespace
}  // namespace simulator

// Every entry point of the simulated GPU against the CPU, on buffers of exactly the right size, so
// that the sanitizers see any stray access by either.
#include <gtest/gtest.h>

#include <vector>

#include "kernels/api/indexing.h"
#include "kernels/api/tuning.h"
#include "kernels/math/row/ops.h"
#include "kernels/math/row/passes.h"
#include "tests/cpp/compare_backends.h"

namespace lf {
namespace {

template <class T>
class Backends : public testing::Test {};
using RealTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(Backends, RealTypes, );

void tune_gpu(const PairTuning& tuning) {
  if (PairTuning* chosen = all_backends()[0]->tuning) *chosen = tuning;
}

template <class Op, class T>
void compare_row_op(int index, int64_t dim, bool space_only) {
  SCOPED_TRACE(testing::Message() << Op::kName << ", D=" << dim);
  constexpr int64_t kOuter = 2;
  const int64_t inner = dim < 16 ? 19 : 7;  // short rows have a path for full blocks
  const int time = time_columns(Op::kOutput, space_only);
  const int64_t width = Op::kOutput == Kind::kScalar ? 1 : dim + time;
  const Array<T> grad_output = random_rows<T>(Op::kResults * kOuter * inner, width);
  const Array<T> params = random_rows<T>(inner, 1);

  RowProblem<T> problem{index, kOuter, inner, dim, space_only, {}, {{}, T(0.7)}, {{}, T(0.1)}};
  if (Op::kParamPerRow) problem.param.data = params.data();
  problem.param.inner_stride = 1;
  Array<T> inputs[Op::kRows];
  for (int k = 0; k < Op::kRows; ++k) {
    // The anchor is broadcast over the inner rows.
    const int64_t own = dim + time_columns(Op::input(k), space_only);
    inputs[k] = random_rows<T>(k == 0 ? kOuter : kOuter * inner, own);
    problem.rows[k] = {
        {inputs[k].data() + own - dim, k == 0 ? own : inner * own, k == 0 ? 0 : own}};
  }

  compare_backends<T>([&](const Kernels<T>& kernels, Context& context, Results<T>& results) {
    const auto outputs = [&] {
      RowResults out;
      for (int k = 0; k < Op::kResults; ++k) out.out[k].data = results.add(kOuter * inner * width);
      return out;
    };
    kernels.rows(context, problem, outputs());
    RowTangents<T> tangents{.curv = {{}, T(0.2)}, .param = problem.param, .results = outputs()};
    std::ranges::copy(problem.rows, tangents.rows);
    kernels.rows_jvp(context, problem, tangents);
    RowGradients<T> grads;
    for (int k = 0; k < Op::kResults; ++k)
      grads.grad_output[k] = {
          {grad_output.data() + k * kOuter * inner * width + time, inner * width, width}};
    for (int k = 0; k < Op::kRows; ++k) {
      grads.rows[k].data =
          results.add(kOuter * inner * (dim + time_columns(Op::input(k), space_only)));
    }
    grads.curv = results.add(kOuter * inner);
    if (Op::kHasParam) grads.param = results.add(kOuter * inner);
    kernels.rows_backward(context, problem, grads);
  });
}

TYPED_TEST(Backends, RowOps) {
  for (int index = 0; index < RowOps::kCount; ++index) {
    RowOps::visit(index, [&]<class Op>(Op) {
      for (const int64_t dim : {2, 5, 9, 19, 600})
        compare_row_op<Op, TypeParam>(index, dim, dim == 19);
    });
  }
  compare_row_op<Inner, TypeParam>(0, 4100, false);
}

template <class T>
void compare_pair_ops(int64_t batch, int64_t n, int64_t m, int64_t dim) {
  SCOPED_TRACE(testing::Message() << batch << "×" << n << "×" << m << "×" << dim);
  const int64_t width = dim + 1;
  const Array<T> x = random_rows<T>(batch * n, width);
  Array<T> y = random_rows<T>(batch * m, width);
  // One equal pair and one close pair, for the slow paths.
  for (int64_t k = 0; k < width; ++k) {
    y[k] = x[k];
    y[(batch * m - 1) * width + k] = x[(batch * n - 1) * width + k] * T(1.01);
  }
  const Array<T> grad_output = random_rows<T>(batch * n, m);
  Array<int64_t> target(batch * n);
  for (int64_t line = 0; line < batch * n; ++line) target[line] = line % 5 == 4 ? -1 : line % m;
  const PairProblem<T> problem{
      batch,       n, m, dim, {x.data() + 1, n * width, width}, {y.data() + 1, m * width, width},
      {{}, T(0.7)}};
  const InfoNceOptions<T> options{.target = n == m ? nullptr : target.data(),
                                  .ignore_index = -1,
                                  .temperature = {{}, T(0.3)},
                                  .label_smoothing = T(0.1),
                                  .symmetric = n == m};
  Array<int64_t> x_ids(batch * n);
  Array<int64_t> y_ids(batch * m);
  for (int64_t k = 0; k < batch * n; ++k) x_ids[k] = k % 3;
  for (int64_t k = 0; k < batch * m; ++k) y_ids[k] = k % 2;
  const PairIds ids{x_ids.data(), y_ids.data()};

  compare_backends<T>([&](const Kernels<T>& kernels, Context& context, Results<T>& results) {
    const auto gradients = [&](bool temperature) {
      return PairGradients<T>{false, results.add(batch * n * width), results.add(batch * m * width),
                              results.add(1), temperature ? results.add(1) : nullptr};
    };
    for (const PairValue value : {PairValue::kDistance, PairValue::kLorentzianSquare,
                                  PairValue::kInner, PairValue::kScore}) {
      kernels.pairwise(context, problem, value, {results.add(batch * n * m)});
      kernels.pairwise_backward(context, problem, value, {{grad_output.data(), n * m, m}},
                                gradients(false));
    }
    const int64_t k = min(m, 3);
    kernels.topk(context, problem, k, n == m, results.add(batch * n * k),
                 allocate<int64_t>(context, batch * n * k));
    const SoftmaxStats<T> saved{allocate<T>(context, batch * n * kStatsPerSoftmax),
                                allocate<T>(context, batch * m * kStatsPerSoftmax)};
    kernels.info_nce(context, problem, options, results.add(batch * n), saved);
    kernels.info_nce_backward(context, problem, options, saved, grad_output.data(),
                              gradients(true));
    kernels.info_nce_reduced(context, problem, options, Reduction::kMean, results.add(1),
                             gradients(true));
    kernels.info_nce_reduced(context, problem,
                             {.positives = ids, .temperature = {{}, T(0.3)}, .symmetric = n < m},
                             Reduction::kMean, results.add(1), gradients(true));
    kernels.sigmoid_loss(context, problem, {ids, {{}, T(0.3)}, {{}, 2}}, results.add(1),
                         gradients(true));
  });
}

// What only the CPU does, against its own plain path.
TYPED_TEST(Backends, SummedGradients) {
  using T = TypeParam;
  constexpr int64_t kCount = 275;
  constexpr int64_t kDim = 139;
  const Array<T> x = random_rows<T>(kCount, kDim);
  const Source by_rows{{x.data(), 0, kDim}};
  const auto problem = [](const Source& first, const Source& second) {
    return RowProblem<T>{RowOps::index_of<TangentInner>(), 1,       kCount, kDim, true,
                         {first, second, second},          {{}, 1}, {}};
  };

  for (const Backend* const* level = cpu_backends(); *level; ++level) {
    const Kernels<T>& kernels = kernels_of<T>(**level);
    TestContext context;
    Array<T> wanted(kCount);
    kernels.rows(context, problem(by_rows, by_rows), {{{wanted.data()}}});

    Array<T> terms(x.size());
    Array<T> sum(kDim);
    RowGradients<T> grads{{{wanted.data(), 0, 1}}, {{terms.data()}}};
    kernels.rows_backward(context, problem({{x.data()}}, by_rows), grads);
    grads.rows[0].data = sum.data();
    grads.summed[0] = {kDim, kDim, 0, 0};
    kernels.rows_backward(context, problem({{x.data()}}, by_rows), grads);
    for (int64_t at = 0; at < kCount * kDim; ++at) sum[at % kDim] -= terms[at];
    for (const T left : sum) EXPECT_NEAR(left, 0, 1e-6);
  }
}

TYPED_TEST(Backends, PairOps) {
  for (const int tensor_cores_from : {999, 80}) {
    tune_gpu({.tensor_cores_from = tensor_cores_from,
              .panel_entries = 128 * 128,
              .panel_rows = 128,
              .target_blocks = 2});
    compare_pair_ops<TypeParam>(1, 2, 3, 2);
    compare_pair_ops<TypeParam>(3, 5, 5, 37);
    compare_pair_ops<TypeParam>(2, 131, 127, 17);
    compare_pair_ops<TypeParam>(2, 19, 53, 32);  // read where they lie
    compare_pair_ops<TypeParam>(1, 4, 3, 1030);
    compare_pair_ops<TypeParam>(1, 2, 11, 70);
  }
  compare_pair_ops<TypeParam>(1, 35, 41, 333);
  compare_pair_ops<TypeParam>(1, 259, 3, 5);  // swapped
}

template <class T>
void compare_rollout_step(int64_t classes) {
  constexpr int64_t kCount = 3;
  constexpr int64_t kWidth = 40;
  const Array<T> last = random_rows<T>(kCount, kWidth);
  const Array<T> prototypes = random_rows<T>(classes, kWidth);
  const Array<T> scores = random_rows<T>(kCount, classes);
  const Array<int64_t> status{1, 1, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0};
  Array<T> field = random_rows<T>(kCount, kWidth);
  field[2 * kWidth + 1] = INFINITY;
  const auto points = [](const T* data) { return Strided<T>{data + 1, 0, kWidth}; };
  const Scalar<T> curv{{}, T(0.7)};

  compare_backends<T>([&](const Kernels<T>& kernels, Context& context, Results<T>& results) {
    T* const state = results.add(kCount * kWidth);
    const RolloutStep<T> step{
        {RowOps::index_of<EulerStep>(),
         1,
         kCount,
         kWidth - 1,
         false,
         {as_source(points(last.data())), as_source(points(field.data()))},
         curv,
         {{}, T(0.1)}},
        {1, kCount, classes, kWidth - 1, points(state), points(prototypes.data()), curv},
        {},
        last.data(),
        scores.data(),
        status.data(),
        state,
        results.add(kCount * classes),
        allocate<int64_t>(context, kRolloutPlanes * kCount)};
    kernels.rollout_step(context, step);
    std::copy_n(step.status, kRolloutPlanes * kCount, results.add(kRolloutPlanes * kCount));
    EXPECT_EQ(step.status[kDiverged * kCount + 2], 1);
  });
}

TYPED_TEST(Backends, RolloutStep) {
  tune_gpu({});
  for (const int64_t classes : {13, 531}) compare_rollout_step<TypeParam>(classes);
}

TYPED_TEST(Backends, Transpose) {
  using T = TypeParam;
  constexpr int64_t kRows = 275;
  constexpr int64_t kColumns = 139;
  const Array<T> from = random_rows<T>(2 * kRows, kColumns);
  for (const Backend* const* level = cpu_backends(); *level; ++level) {
    TestContext context;
    Array<T> to(from.size());
    kernels_of<T>(**level).transpose(
        context, {2, kRows, kColumns, {{from.data(), kRows * kColumns, kColumns}}, to.data()});
    for (int64_t at = 0; at < std::ssize(from); ++at) {
      const int64_t row = at / kColumns;
      ASSERT_EQ(to[(row / kRows * kColumns + at % kColumns) * kRows + row % kRows], from[at]);
    }
  }
}

// 0x3800 is 1/2 as a float16 and 2^-15 as a bfloat16; both come back from `project` unchanged.
TEST(HalfRows, AreReadAndWrittenInPlace) {
  for (const Backend* backend : all_backends()) {
    for (const Format format : {Format::kFloat16, Format::kBfloat16}) {
      for (const int64_t dim : {3, 11, 37}) {
        if (!backend->reads_halves) continue;
        constexpr int64_t kRows = 21;
        const Array<std::uint16_t> bits(kRows * dim, 0x3800);
        Array<std::uint16_t> out(bits.size());
        const Source source{{bits.data(), 0, dim}, format};
        TestContext context;
        backend->f32.rows(context,
                          {RowOps::index_of<Project>(), 1, kRows, dim, true, {source}, {{}, 1}, {}},
                          {{{out.data(), format}}});
        EXPECT_EQ(out, bits) << backend->name << ", D=" << dim;
      }
    }
  }
}

}  // namespace
}  // namespace lf

// The row engine on the GPU. A group of 1 to 256 threads takes a row and keeps it in registers
// through all three passes, so each element is read once.
#pragma once

#include "kernels/api/row.h"
#include "kernels/cuda/common/collectives.cuh"
#include "kernels/cuda/common/halves.cuh"
#include "kernels/math/row/derivatives.h"

namespace lf::inline LF_TARGET {

// Elements of each input that a thread holds. A long row gives each warp of its group a stretch, so
// that every offset is a constant and costs no register. What lies past the last is read again.
template <class T, bool LongRows>
inline constexpr int kHeld = (LongRows ? 64 : 32) / sizeof(T);
// Held elements are skipped in runs of this many, on a condition that the whole block shares.
inline constexpr int kHeldRun = 4;
// In the backward pass, up to this many lanes each take one partial derivative.
inline constexpr int kDerivativeLanes = 8;

// Small blocks let more of them fit beside each other, to hide one another's loads.
inline int row_block_size(int width) { return width > 128 ? width : 128; }

template <class T>
bool has_long_rows(int64_t dim) {
  return dim > kWarp / 2 * kHeld<T, false>;
}

// The fewest threads that hold the row, since each of them evaluates the whole formula. That gains
// more on short rows than their scattered loads lose.
template <class T, bool LongRows>
int group_width(int64_t dim) {
  int width = LongRows ? kWarp : 1;
  while (width < kBlock && width * kHeld<T, LongRows> < dim) width *= 2;
  return width;
}

// Without `Halves`, every format is native and costs no branch.
template <class Op, class T, bool LongRows, bool Halves, RowMode Mode>
struct RowGroup {
  static constexpr int kItems = kHeld<T, LongRows>;
  using Pass = SecondPass<Op, Mode>;
  static constexpr int kRows = Op::kRows;
  static constexpr int kElements = Pass::kElements;

  int width;
  int lane;
  int64_t dim;
  int first;      // this thread's first position
  int remaining;  // from there to the end of what is held
  int64_t row;
  int64_t outer;
  int64_t inner;
  bool stores;  // groups past the last row only take part in barriers
  Cells<T, Halves> source[kElements];
  T held[kItems][kElements];
  GramBasis<T, kRows> basis;
  T sums[Pass::kSums + 1];
  T grad_output[Op::kResults];  // in the backward pass: the scalar, or the time entry

  // Runs the first two passes.
  __device__ __forceinline__ RowGroup(const RowProblem<T>& problem, const Source* extra_rows,
                                      int group_width)
      : width(group_width),
        lane(thread_index() & (width - 1)),
        dim(problem.dim),
        first(LongRows ? lane / kWarp * kWarp * kItems + lane % kWarp : lane),
        remaining(static_cast<int>(min(dim, kItems * width)) - first) {
    const int64_t count = problem.outer * problem.inner;
    row = (int64_t{blockIdx.x} * blockDim.x + thread_index()) >> (__ffs(width) - 1);
    stores = row < count;
    row = min(row, count - 1);
    outer = problem.outer == 1 ? 0 : row / problem.inner;
    inner = row - outer * problem.inner;

    LF_UNROLL
    for (int k = 0; k < kElements; ++k) {
      const Source& rows = k < kRows ? problem.rows[k] : extra_rows[k - kRows];
      source[k] = {rows, offset_of(rows, outer, inner) + first};
    }
    // Every load is issued before the first is converted, and a format costs one branch a row.
    LF_UNROLL
    for (int k = 0; k < kElements; ++k) {
      source[k].with_fetch([&](const auto& fetch) {
        for_held([&](int item, int at) { held[item][k] = at < remaining ? fetch(at) : T(0); });
      });
    }
    LF_UNROLL
    for (int k = 0; k < kElements; ++k) {
      source[k].with_widen([&](const auto& widen) {
        for_held([&](int item, int) { held[item][k] = widen(held[item][k]); });
      });
    }
    LF_UNROLL
    for (int k = 0; k < kRows; ++k) {
      basis.time[k] = Op::input(k) == Kind::kAmbient ? time_of(k) : T(0);
    }
    basis.curv = positive_value(problem.curv);
    basis.param = Op::kHasParam ? value_at(problem.param, outer, inner) : T(0);
    LF_UNROLL
    for (int k = 0; k < Op::kResults; ++k) {
      grad_output[k] = 0;
      if constexpr (Mode == RowMode::kBackward && Op::kOutput == Kind::kScalar) {
        grad_output[k] = Cells<T, Halves>(*extra_rows, offset_of(*extra_rows, outer, inner))[0];
      } else if constexpr (Mode == RowMode::kBackward) {
        if (time_columns(Op::kOutput, problem.space_only) > 0) grad_output[k] = time_of(kRows + k);
      }
    }

    T dots[kRows] = {};
    for_each<false>([&](const T* elements, int64_t) {
      LF_UNROLL
      for (int k = 0; k < kRows; ++k) dots[k] = fma(elements[0], elements[k], dots[k]);
    });
    sum_group<kRows, 1>(dots);
    set_shifts<Op>(basis, dots);

    for_held([&](int item, int) { to_basis<kRows>(held[item], basis.shift); });
    if constexpr (Pass::kSums > 0) {
      LF_UNROLL
      for (int k = 0; k < Pass::kSums; ++k) sums[k] = 0;
      for_each<true>([&](const T* parts, int64_t) { Pass::accumulate(parts, sums); });
      sum_group<Pass::kSums, 2>(sums);
      Pass::set_gram(basis, sums);
    }
  }

  __device__ T time_of(int element) const { return source[element][-1 - first]; }
  __device__ const T* extra_dots() const { return sums + Pass::kGramSums; }

  __device__ __forceinline__ void write_scalar(const Destination& out, T value) const {
    if (!out.data || !stores || lane != 0) return;
    with_format<T, Halves>(out.data, out.format, [&](auto* to) { store_rounded(value, to + row); });
  }

  __device__ __forceinline__ void write_row(const Destination& out, int time_column,
                                            const T* weights, T time) const {
    if (!out.data || !stores) return;
    with_format<T, Halves>(out.data, out.format, [&](auto* to) {
      to += row * (dim + time_column) + time_column;
      if (time_column > 0 && lane == 0) store_rounded(time, to - 1);
      to += first;
      for_each<true, true>([&](const T* parts, auto at) {
        store_rounded(weighted_sum<kElements>(weights, parts), to + at);
      });
    });
  }

 private:
  template <class F>
  __device__ __forceinline__ void for_held(const F& body) const {
    LF_UNROLL
    for (int run = 0; run < kItems; run += kHeldRun) {
      if (run > 0 && run * spacing() >= dim) continue;
      LF_UNROLL
      for (int item = run; item < run + kHeldRun; ++item) body(item, item * spacing());
    }
  }
  __device__ int spacing() const { return LongRows ? kWarp : width; }

  // Calls body(elements, offset from `first`) for this thread's share of the row. Sums take the
  // zeros past its end too: given a guard, nvcc waits for the first load before issuing the rest.
  template <bool InBasis, bool Guarded = false, class F>
  __device__ __forceinline__ void for_each(const F& body) const {
    for_held([&](int item, int at) {
      if (!Guarded || at < remaining) body(held[item], at);
    });
    if constexpr (LongRows) {
      LF_KEEP_LOOP
      for (int64_t at = kItems * width + lane - first; stores && at + first < dim; at += width) {
        T elements[kElements];
        LF_UNROLL
        for (int k = 0; k < kElements; ++k) elements[k] = source[k][at];
        if constexpr (InBasis) to_basis<kRows>(elements, basis.shift);
        body(elements, at);
      }
    }
  }

  template <int Count, int PassNumber>
  __device__ __forceinline__ void sum_group(T* values) const {
    LF_UNROLL
    for (int k = 0; k < Count; ++k) values[k] = sum_across(values[k], spacing());
    if constexpr (LongRows) {
      if (width > kWarp) sum_warps<Count, PassNumber>(values);
    }
  }

  // Each pass has its own shared array, so one barrier a pass is enough.
  template <int Count, int PassNumber>
  __device__ __forceinline__ void sum_warps(T* values) const {
    __shared__ T warp_sums[kWarpsPerBlock * Count];
    LF_UNROLL
    for (int k = 0; k < Count; ++k) {
      if (lane_index() == 0) warp_sums[thread_index() / kWarp * Count + k] = values[k];
      values[k] = 0;
    }
    __syncthreads();
    const int leader = (thread_index() - lane) / kWarp;
    LF_KEEP_LOOP
    for (int warp = leader; warp < leader + width / kWarp; ++warp) {
      LF_UNROLL
      for (int k = 0; k < Count; ++k) values[k] += warp_sums[warp * Count + k];
    }
  }
};

template <class Op, class T, bool LongRows, bool Halves>
__device__ __forceinline__ void apply_to_row(const RowProblem<T>& problem, int width,
                                             const RowResults& results) {
  const RowGroup<Op, T, LongRows, Halves, RowMode::kForward> group(problem, nullptr, width);
  for_each_result<Op>(group.basis, [&](const auto& result, int k) {
    if constexpr (Op::kOutput == Kind::kScalar) {
      group.write_scalar(results.out[k], result);
    } else {
      group.write_row(results.out[k], time_columns(Op::kOutput, problem.space_only),
                      result.space.weight, result.time);
    }
  });
}

template <class Op, class T, bool LongRows, bool Halves>
__global__ void __launch_bounds__(kBlock, 1)
    row_forward(RowProblem<T> problem, int width, RowResults results) {
  apply_to_row<Op, T, LongRows, Halves>(problem, width, results);
}

template <class Op, class T, bool LongRows, bool Halves>
__global__ void __launch_bounds__(kBlock, 1)
    row_backward(RowProblem<T> problem, int width, RowGradients<T> grads) {
  using Group = RowGroup<Op, T, LongRows, Halves, RowMode::kBackward>;
  using Grad = Adjoint<Op, T>;
  const Group group(problem, grads.grad_output, width);

  Grad adjoint{};
  const int sharers = !LongRows && width < kDerivativeLanes ? width : kDerivativeLanes;
  for (int first = 0; first < Grad::kVariables; first += sharers) {
    T own;
    adjoint.template differentiate<1>(group.basis, group.grad_output, group.extra_dots(),
                                      first + (group.lane & (sharers - 1)), &own);
    LF_UNROLL
    for (int k = 0; k < Grad::kVariables; ++k) {
      if (k >= first && k < first + sharers) {
        adjoint.partial[k] = __shfl_sync(kAllLanes, own, k - first, sharers);
      }
    }
  }
  adjoint.collect(group.basis);

  LF_UNROLL
  for (int k = 0; k < Op::kRows; ++k) {
    group.write_row(grads.rows[k], time_columns(Op::input(k), problem.space_only),
                    adjoint.weight[k], adjoint.time[k]);
  }
  if (grads.curv) group.write_scalar({grads.curv}, adjoint.grad_curv(group.basis));
  if constexpr (Op::kHasParam) group.write_scalar({grads.param}, adjoint.partial[Grad::kParam]);
}

template <class Op, class T, bool LongRows>
__global__ void __launch_bounds__(kBlock, 1)
    row_jvp(RowProblem<T> problem, int width, RowTangents<T> tangents) {
  const RowGroup<Op, T, LongRows, false, RowMode::kJvp> group(problem, tangents.rows, width);
  const auto dual = with_tangents<Op>(group.basis, group.extra_dots(), value_at(tangents.curv),
                                      value_at(tangents.param, group.outer, group.inner),
                                      [&](int k) { return group.time_of(Op::kRows + k); });
  for_each_result<Op>(dual, [&](const auto& result, int k) {
    if constexpr (Op::kOutput == Kind::kScalar) {
      group.write_scalar(tangents.results.out[k], result.partial[0]);
    } else {
      T weights[2 * Op::kRows];
      tangent_weights(group.basis, result.space, weights);
      group.write_row(tangents.results.out[k], time_columns(Op::kOutput, problem.space_only),
                      weights, result.time.partial[0]);
    }
  });
}

}  // namespace lf::inline LF_TARGET

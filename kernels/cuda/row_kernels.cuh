// The row engine on the GPU. A group of 1 to 256 threads takes a row and keeps it in registers
// through all three passes, so each element is read once.
#pragma once

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/halves.cuh"
#include "kernels/math/row_steps.h"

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
template <class Op, class T, bool LongRows, bool Halves, bool Backward>
struct RowGroup {
  static constexpr int kItems = kHeld<T, LongRows>;
  using Pass = SecondPass<Op, Backward>;
  static constexpr int kRows = Op::kRows;
  static constexpr int kElements = Pass::kElements;

  int width;
  int lane;
  int64_t dim;
  int first;      // this thread's first position
  int remaining;  // from there to the end of what is held
  int64_t row;
  bool stores;  // groups past the last row only take part in barriers
  Cells<T, Halves> source[kElements];
  T held[kItems][kElements];
  Frame<T, kRows> frame;
  T sums[Pass::kSums + 1];
  T upstream[Op::kResults];  // the scalar, or the time entry

  // Runs the first two passes.
  __device__ __forceinline__ RowGroup(const RowProblem<T>& problem, const Source* incoming,
                                      int group_width)
      : width(group_width),
        lane(thread_index() & (width - 1)),
        dim(problem.dim),
        first(LongRows ? lane / kWarp * kWarp * kItems + lane % kWarp : lane),
        remaining(static_cast<int>(least(dim, kItems * width)) - first) {
    const int64_t count = problem.outer * problem.inner;
    row = (int64_t{blockIdx.x} * blockDim.x + thread_index()) >> (__ffs(width) - 1);
    stores = row < count;
    row = least(row, count - 1);
    // A gradient may take the place of upstream, so they must not read the last row's.
    if (!stores) remaining = 0;
    const int64_t outer = problem.outer == 1 ? 0 : row / problem.inner;
    const int64_t inner = row - outer * problem.inner;

    LF_UNROLL
    for (int k = 0; k < kElements; ++k) {
      const Source& rows = k < kRows ? problem.rows[k] : incoming[k - kRows];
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
      frame.time[k] = Op::input(k) == Kind::kAmbient ? source[k][-1 - first] : T(0);
    }
    frame.curv = positive_value(problem.curv);
    frame.param = Op::kHasParam ? value_at(problem.param, outer, inner) : T(0);
    LF_UNROLL
    for (int k = 0; k < Op::kResults; ++k) {
      upstream[k] = 0;
      if constexpr (Pass::kUpstreams > 0) {
        if (stores && time_columns(Op::kOutput, problem.space_only) > 0)
          upstream[k] = source[kRows + k][-1 - first];
      } else if constexpr (Backward) {
        if (incoming->data)
          upstream[k] = Cells<T, Halves>(*incoming, offset_of(*incoming, outer, inner))[0];
      }
    }

    T dots[kRows] = {};
    for_each<false>([&](const T* elements, int64_t) {
      LF_UNROLL
      for (int k = 0; k < kRows; ++k) dots[k] = fma(elements[0], elements[k], dots[k]);
    });
    sum_group<kRows, 1>(dots);
    set_shifts<Op>(frame, dots);

    for_held([&](int item, int) { to_basis<kRows>(held[item], frame.shift); });
    if constexpr (Pass::kSums > 0) {
      LF_UNROLL
      for (int k = 0; k < Pass::kSums; ++k) sums[k] = 0;
      for_each<true>([&](const T* basis, int64_t) { Pass::accumulate(basis, sums); });
      sum_group<Pass::kSums, 2>(sums);
      Pass::set_gram(frame, sums);
    }
  }

  __device__ __forceinline__ void write_scalar(const Destination& out, T value) const {
    if (!out.data || !stores || lane != 0) return;
    with_format<T, Halves>(out.data, out.format, [&](auto* to) { store_rounded(value, to + row); });
  }

  // `skipped` rows of `out` come before the problem's first.
  __device__ __forceinline__ void write_row(const Destination& out, int time_column,
                                            const T* weights, T time, int64_t skipped = 0) const {
    if (!out.data || !stores) return;
    with_format<T, Halves>(out.data, out.format, [&](auto* to) {
      to += (skipped + row) * (dim + time_column) + time_column;
      if (time_column > 0 && lane == 0) store_rounded(time, to - 1);
      to += first;
      for_each<true, true>([&](const T* basis, auto at) {
        store_rounded(weighted_sum<kElements>(weights, basis), to + at);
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
        if constexpr (InBasis) to_basis<kRows>(elements, frame.shift);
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
    __shared__ T of_warps[kWarpsPerBlock * Count];
    LF_UNROLL
    for (int k = 0; k < Count; ++k) {
      if (lane_index() == 0) of_warps[thread_index() / kWarp * Count + k] = values[k];
      values[k] = 0;
    }
    __syncthreads();
    const int leader = (thread_index() - lane) / kWarp;
    LF_KEEP_LOOP
    for (int warp = leader; warp < leader + width / kWarp; ++warp) {
      LF_UNROLL
      for (int k = 0; k < Count; ++k) values[k] += of_warps[warp * Count + k];
    }
  }
};

template <class Op, class T, bool LongRows, bool Halves>
__device__ __forceinline__ void apply_to_row(const RowProblem<T>& problem, int width,
                                             const Destination& out) {
  const RowGroup<Op, T, LongRows, Halves, false> group(problem, nullptr, width);
  const auto result = Op::apply(group.frame);
  if constexpr (Op::kOutput == Kind::kScalar) {
    group.write_scalar(out, result);
  } else {
    const int time = time_columns(Op::kOutput, problem.space_only);
    group.write_row(out, time, result.space.weight, result.time);
    if constexpr (Op::kResults == 2) {
      const auto second = Op::apply_second(group.frame);
      group.write_row(out, time, second.space.weight, second.time, problem.outer * problem.inner);
    }
  }
}

template <class Op, class T, bool LongRows, bool Halves>
__global__ void __launch_bounds__(kBlock, 1)
    row_forward(RowProblem<T> problem, int width, Destination out) {
  apply_to_row<Op, T, LongRows, Halves>(problem, width, out);
}

template <class Op, class T, bool LongRows, bool Halves>
__global__ void __launch_bounds__(kBlock, 1)
    row_backward(RowProblem<T> problem, int width, RowGradients<T> grads) {
  using Group = RowGroup<Op, T, LongRows, Halves, true>;
  using Grad = Adjoint<Op, T>;
  Group group(problem, grads.upstream, width);
  if (Op::kOutput == Kind::kScalar && grads.of_mean.total)
    group.upstream[0] = share_of_mean(problem, grads);

  Grad adjoint{};
  const int team = !LongRows && width < kDerivativeLanes ? width : kDerivativeLanes;
  for (int first = 0; first < Grad::kVariables; first += team) {
    T own;
    adjoint.template differentiate<1>(group.frame, group.upstream,
                                      group.sums + Group::Pass::kGramSums,
                                      first + (group.lane & (team - 1)), &own);
    LF_UNROLL
    for (int k = 0; k < Grad::kVariables; ++k) {
      if (k >= first && k < first + team) {
        adjoint.partial[k] = __shfl_sync(kAllLanes, own, k - first, team);
      }
    }
  }
  adjoint.collect(group.frame);
  __syncwarp();  // every lane has read upstream

  LF_UNROLL
  for (int k = 0; k < Op::kRows; ++k) {
    group.write_row(grads.rows[k], time_columns(Op::input(k), problem.space_only),
                    adjoint.weight[k], adjoint.time[k]);
  }
  if (grads.curv) group.write_scalar({grads.curv}, adjoint.of_curv(group.frame));
  if constexpr (Op::kHasParam) group.write_scalar({grads.param}, adjoint.partial[Grad::kParam]);
}

}  // namespace lf::inline LF_TARGET

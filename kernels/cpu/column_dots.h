// Pass 1 of the row engine over long rows that are stored by columns, read where they lie.
#pragma once

#include "kernels/cpu/row_places.h"
#include "kernels/math/row_steps.h"

namespace lf::inline LF_TARGET {

// Pass 1 of long rows: x·x, then the sums of pass 2 taken over the rows as they are.
template <class Pass, class V>
[[gnu::always_inline]] inline void accumulate_raw(const V* rows, V* sums) {
  sums[0] = fma(rows[0], rows[0], sums[0]);
  Pass::accumulate(rows, sums + 1);
}

// Many blocks are summed at once, so that each column is read in long runs.
template <class T, class Pass>
class ColumnDots {
  using V = Vec<Exact<T>>;
  using Inputs = RowInputs<Pass::kElements>;
  static constexpr int kDots = 1 + Pass::kSums;

 public:
  // A third pass would need the rows transposed anyway.
  static bool suit(const Inputs& inputs) {
    bool all = !inputs.combines;
    for (const Source& rows : inputs.rows)
      all &= rows.element_stride != 1 && rows.format == inputs.rows[0].format;
    return all;
  }

  // For each block in turn.
  const V* next(const Inputs& inputs, const Places& places) {
    if (taken_ == ready_) scan(inputs, places);
    return dots_[taken_++];
  }

 private:
  static constexpr int kBlocks = 16;
  static constexpr int kRun = 16;  // columns that are summed in registers

  [[gnu::noinline, gnu::flatten]] void scan(const Inputs& inputs, const Places& places) {
    const int64_t count =
        least(kBlocks * V::kLanes, least(places.left, places.wrap - places.inner));
    taken_ = 0;
    ready_ = static_cast<int>(ceil_div(count, V::kLanes));
    for (int block = 0; block < ready_; ++block) {
      for (V& dot : dots_[block]) dot = 0;
    }
    const Source& anchor = inputs.rows[0];
    with_format<T, kConvertsHalves>(anchor.data, anchor.format, [&]<class U>(const U*) {
      for (int64_t left = 0; left < inputs.dim; left += kRun) {
        const U* from[Pass::kElements];
        int64_t stride[Pass::kElements];
        int64_t next_run[Pass::kElements];
        for (int k = 0; k < Pass::kElements; ++k) {
          const Source& rows = inputs.rows[k];
          stride[k] = rows.element_stride;
          next_run[k] = left + kRun < inputs.dim ? kRun * stride[k] : count - left * stride[k];
          from[k] = static_cast<const U*>(rows.data) + places.first(rows) + left * stride[k];
        }
        const int64_t columns = least(kRun, inputs.dim - left);
        for_each_vector<V>(count, [&](int64_t top, auto... lanes) {
          V sums[kDots];
          LF_UNROLL
          for (int k = 0; k < kDots; ++k) sums[k] = 0;
          for (int64_t column = 0; column < columns; ++column) {
            V elements[Pass::kElements];
            LF_UNROLL
            for (int k = 0; k < Pass::kElements; ++k) {
              const U* cells = from[k] + column * stride[k] + top;
              __builtin_prefetch(cells + next_run[k], 0, 2);
              elements[k] = load_stored<V>(cells, lanes...);
            }
            accumulate_raw<Pass>(elements, sums);
          }
          V* const dots = dots_[top / V::kLanes];
          LF_UNROLL
          for (int k = 0; k < kDots; ++k) dots[k] = dots[k] + sums[k];
        });
      }
    });
  }

  V dots_[kBlocks][kDots];
  int ready_ = 0;
  int taken_ = 0;
};

}  // namespace lf::inline LF_TARGET

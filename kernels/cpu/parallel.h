// Running tasks on the caller's threads.
#pragma once

#include "kernels/cpu/simd/vec.h"

namespace lf::inline LF_TARGET {

// Softmax weights underflow all the time, and x86 takes a slow path for each denormal.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

template <class F>
void run_tasks(Context& context, int64_t count, const F& task) {
  if (count == 1) return task(0);
  context.parallel_for(
      count, [](const void* closure, int64_t index) { (*static_cast<const F*>(closure))(index); },
      &task);
}

// How many threads repay their wake-up for `work` elements. Work is split about where ATen splits
// it, and so stays in the same caches. The whole pool wakes, so a larger one needs more.
inline int64_t useful_threads(Context& context, int64_t work) {
  constexpr int64_t kGrain = 32768;
  if (work < 2 * kGrain) return 1;
  const int threads = context.threads();
  const int64_t each = kGrain * (threads > 16 ? 4 : threads > 4 ? 2 : 1);
  return max(1, min(threads, work / each));
}

struct Range {
  int64_t begin;
  int64_t end;
};

// Part `index` of [0, count) cut into `parts` at multiples of `step`.
inline Range part_of(int64_t count, int64_t step, int64_t parts, int64_t index) {
  const int64_t steps = ceil_div(count, step);
  return {min(count, steps * index / parts * step), min(count, steps * (index + 1) / parts * step)};
}

// Calls body(range) on pieces of [0, count) that start at multiples of `step`.
template <class F>
void run_ranges(Context& context, int64_t count, int64_t step, int64_t work_each, const F& body) {
  const int64_t parts = min(useful_threads(context, count * work_each), ceil_div(count, step));
  run_tasks(context, parts, [&](int64_t index) { body(part_of(count, step, parts, index)); });
}

}  // namespace lf::inline LF_TARGET

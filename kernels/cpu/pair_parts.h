// A small pair problem, cut into rows that each thread solves alone, in memory of its own. Sharing
// one engine would cost more in waits for the other cores' caches than a second thread gains.
#pragma once

#include <mutex>

#include "kernels/cpu/pair_engine.h"

namespace lf::inline LF_TARGET {

// 1 for a problem that is better left whole. Each thread reads all of y and, for y's gradient, all
// of x.
template <class T>
int64_t count_parts(Context& context, int64_t n, int64_t m, int64_t dim, bool pulls_y) {
  constexpr int64_t kMostWork = int64_t{4} << 20;
  const int64_t work = pair_work(n, m, dim);
  if (work > kMostWork || m > 8 * n || (pulls_y && n > 4 * m) || least(n, m) >= kAlwaysCentred)
    return 1;
  const int64_t parts =
      least(useful_threads(context, work, Data::kOwn), ceil_div(n, Vec<T>::kLanes));
  return parts >= useful_threads(context, work) ? parts : 1;
}

template <class T>
Range lines_of_part(int64_t count, int64_t parts, int64_t index) {
  return part_of(count, Vec<T>::kLanes, parts, index);
}

// What one thread works with.
template <class T>
class Part final : public Context {
 public:
  static constexpr std::size_t kOwnBytes = 192 << 10;

  const int64_t index;
  const Range lines;
  PairProblem<T> problem;
  HandedPulls<T> handed;

  Part(Context& whole, std::mutex& mutex, char* memory, int64_t index, Range lines,
       const PairProblem<T>& problem)
      : index(index), lines(lines), problem(problem), whole_(whole), mutex_(mutex), next_(memory) {}

  void* allocate(std::size_t bytes) override {
    const std::size_t padded = round_up(static_cast<int64_t>(bytes), 64);
    if (padded > room_) {
      const std::lock_guard lock(mutex_);
      return whole_.allocate(bytes);
    }
    room_ -= padded;
    return std::exchange(next_, next_ + padded);
  }
  int threads() override { return 1; }
  void parallel_for(int64_t count, Task task, const void* closure) override {
    for (int64_t k = 0; k < count; ++k) task(closure, k);
  }
  void check_interrupt() override { whole_.check_interrupt(); }
  void* stream() override { return nullptr; }
  void* blas_handle() override { return nullptr; }

 private:
  Context& whole_;
  std::mutex& mutex_;
  char* next_;
  std::size_t room_ = kOwnBytes;
};

// For a context that is a Part.
template <class T>
struct PartEngine : PairEngine<T> {
  PartEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options)
      : PairEngine<T>(context, problem, options, &static_cast<Part<T>&>(context).handed) {}
};

template <class T>
class Parts {
 public:
  const int64_t count;

  // Only y is read here.
  Parts(Context& context, const PairProblem<T>& problem, const PairGradients<T>& grads = {},
        bool allowed = true)
      : count(allowed ? parts_of(context, problem, grads.y) : 1),
        context_(context),
        problem_(problem),
        grads_(grads) {
    if (count == 1) return;
    memory_ = allocate<char>(context, count * Part<T>::kOwnBytes);
    if (grads.y) handed_ = HandedPulls<T>(context, problem, count);
  }

  // Calls body(part) for each range of rows.
  template <class F>
  void by_rows(const F& body) {
    run_tasks(context_, count, [&](int64_t index) {
      Part<T> part = make_part(index, problem_.n);
      part.problem.n = part.lines.end - part.lines.begin;
      part.problem.x.data = row_at(problem_.x, 0, part.lines.begin);
      if (handed_.used())
        part.handed =
            handed_.of_rows(index, part.lines.begin, lines_of_part<T>(problem_.m, count, index));
      body(part);
    });
  }

  // Calls body(part, its gradients, its terms), and writes all the gradients. Returns the sums of
  // the terms, which are `Count` values that the body may set.
  template <int Count, class F>
  Terms<double, Count + 2> with_gradients(const F& body) {
    constexpr int64_t kPitch = 128 / sizeof(T);
    T* const terms = allocate<T>(context_, count * kPitch);
    const int time = !grads_.space_only;
    const int64_t width = problem_.dim + time;
    by_rows([&](Part<T>& part) {
      T* const own = terms + part.index * kPitch;
      std::fill_n(own, Count + 2, T(0));
      body(part,
           PairGradients<T>{grads_.space_only,
                            grads_.x ? grads_.x + part.lines.begin * width : nullptr, grads_.y,
                            grads_.curv ? own + Count : nullptr,
                            grads_.temperature ? own + Count + 1 : nullptr},
           own);
    });
    if (grads_.y) run_tasks(context_, count, [&](int64_t index) { pull_columns(index, time); });
    Terms<double, Count + 2> sums{};
    for (int64_t index = 0; index < count; ++index) {
      for (int k = 0; k < Count + 2; ++k) sums.term[k] += terms[index * kPitch + k];
    }
    if (grads_.curv) *grads_.curv = T(sums[Count]);
    if (grads_.temperature) *grads_.temperature = T(sums[Count + 1]);
    return sums;
  }

 private:
  static int64_t parts_of(Context& context, const PairProblem<T>& p, bool pulls_y) {
    const int64_t parts = p.batch == 1 ? count_parts<T>(context, p.n, p.m, p.dim, pulls_y) : 1;
    return parts > 1 && Centres<T>(context, p).used() ? 1 : parts;
  }

  Part<T> make_part(int64_t index, int64_t lines) {
    return {context_,
            mutex_,
            memory_ + index * Part<T>::kOwnBytes,
            index,
            lines_of_part<T>(lines, count, index),
            problem_};
  }

  void pull_columns(int64_t index, int time) {
    Part<T> part = make_part(index, problem_.m);
    const int64_t first = part.lines.begin;
    if (first == part.lines.end) return;
    part.problem.m = part.lines.end - first;
    part.problem.y.data = row_at(problem_.y, 0, first);
    part.handed = handed_.of_columns(first);
    PartEngine<T>(part, part.problem, {.backward = true, .reuse = Reuse::kPulls})
        .pull_handed(grads_.y + first * (problem_.dim + time), time);
  }

  Context& context_;
  const PairProblem<T> problem_;
  const PairGradients<T> grads_;
  char* memory_ = nullptr;
  HandedPulls<T> handed_;
  std::mutex mutex_;
};

}  // namespace lf::inline LF_TARGET

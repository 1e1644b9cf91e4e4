// One SIMD level's table, with its pair engine and the small kernels around it.
#include "kernels/cpu/pair_losses.h"
#include "kernels/cpu/pair_ops.h"
#include "kernels/math/rollout.h"

namespace lf::inline LF_TARGET {
namespace {

// `step.scores` holds the proposal's distances.
template <class T>
void settle(const RolloutStep<T>& step, int64_t row) {
  using V = Vec<T>;
  const Settlement<T> settlement(step, row);
  if (settlement.restores_state()) {
    const int64_t width = settlement.width;
    std::memcpy(step.state + row * width, step.last_state + row * width, width * sizeof(T));
  }
  T* const scores = step.scores + row * step.pairs.m;
  V closest = INFINITY;
  V best = INFINITY;
  for_each_vector<V>(step.pairs.m, [&](int64_t at, auto... lanes) {
    const Cursor<T, decltype(lanes)...> cursor(at, lanes...);
    const V distance = cursor.load(scores);
    const V score = settlement.score(distance, [&](const T* last) { return cursor.load(last); });
    score.store(scores + at, lanes...);
    closest = smaller(closest, cursor.or_past_end(distance, INFINITY));
    best = smaller(best, cursor.or_past_end(score, INFINITY));
  });
  Standing<T> standing{fold_lanes(closest, smaller<V>), fold_lanes(best, smaller<V>)};
  for (int64_t at = 0; standing.score < T(INFINITY) && standing.index < 0; at += V::kLanes) {
    const V score = V::load(scores + at, static_cast<int>(least(V::kLanes, step.pairs.m - at)));
    if (const unsigned bits = lane_bits(score == standing.score)) {
      standing.index = at + __builtin_ctz(bits);
    }
  }
  settlement.close(standing);
}

template <class T>
constexpr Kernels<T> cpu_kernels() {
  Kernels<T> table = make_kernels<PairEngine<T>, T>();
  table.pairwise = pairwise_in_parts<T>;
  table.pairwise_backward = pairwise_backward_in_parts<T>;
  table.select = select_in_parts<T>;
  return table;
}

}  // namespace

template <class T>
void rollout_step(Context& context, const RolloutStep<T>& step) {
  const auto settle_all = [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) settle(step, row);
  };
  if (Parts<T> parts(context, step.pairs); parts.count > 1) {
    return parts.by_rows([&](Part<T>& part) {
      rows(step.move, {step.state}, part.lines);
      pairwise_either_way<PartEngine<T>>(part, part.problem, PairValue::kDistance,
                                         {step.scores + part.lines.begin * step.pairs.m});
      settle_all(part.lines);
    });
  }
  rows(context, step.move, {step.state});
  pairwise_either_way<PairEngine<T>>(context, step.pairs, PairValue::kDistance, {step.scores});
  run_ranges(context, step.pairs.batch * step.pairs.n, 1, 2 * step.pairs.m + 100, settle_all);
}

template <class T>
void pick_by_label(Context& context, const Labels& problem, const T* table, T* rows) {
  const auto pick = [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) {
      std::memcpy(rows + row * problem.width, table + class_of(problem, row) * problem.width,
                  problem.width * sizeof(T));
    }
  };
  run_ranges(context, problem.count, 1, 2 * problem.width + 32, pick, Data::kOwn);
}

// Each thread has some of the classes, so every sum is taken in the order of the rows.
template <class T>
void sum_by_label(Context& context, const Labels& problem, const T* rows, T* table) {
  using V = Vec<T>;
  const int64_t work = (1 + problem.count / problem.classes) * problem.width;
  run_ranges(context, problem.classes, 1, work, [&](Range own) {
    std::memset(table + own.begin * problem.width, 0,
                (own.end - own.begin) * problem.width * sizeof(T));
    for (int64_t row = 0; row < problem.count; ++row) {
      const int64_t label = class_of(problem, row);
      if (label < own.begin || label >= own.end) continue;
      const T* from = rows + row * problem.width;
      T* to = table + label * problem.width;
      for_each_vector<V>(problem.width, [=](int64_t at, auto... lanes) {
        (V::load(to + at, lanes...) + V::load(from + at, lanes...)).store(to + at, lanes...);
      });
    }
  });
}

extern constinit const Backend kBackend{
    LF_TARGET_NAME,        true,         kConvertsHalves, true, true, cpu_kernels<float>(),
    cpu_kernels<double>(), &kFlowBackend};

}  // namespace lf::inline LF_TARGET

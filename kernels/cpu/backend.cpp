// One SIMD level's table, with its pair engine and the small kernels around it.
#include "kernels/cpu/halves.h"
#include "kernels/cpu/pair_engine.h"
#include "kernels/math/rollout.h"
#include "kernels/pair/driver.h"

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

}  // namespace

template <class T>
void rollout_step(Context& context, const RolloutStep<T>& step) {
  rows(context, step.move, {step.state});
  pairwise<PairEngine<T>>(context, step.pairs, PairValue::kDistance, {step.scores});
  run_ranges(context, step.pairs.batch * step.pairs.n, 1, 2 * step.pairs.m + 100, [&](Range range) {
    for (int64_t row = range.begin; row < range.end; ++row) settle(step, row);
  });
}

template <class T>
void reduced_loss(Context& context, const PairProblem<T>& problem, const Contrast<T>& options,
                  const Reduced<T>& reduced, const PairGradients<T>& grads) {
  reduce_lines<PairEngine<T>>(context, problem, options, reduced, grads);
}

template <class T>
void scale(Context& context, const Scaling<T>& scaling) {
  using V = Vec<T>;
  const V factor = value_of(scaling.factor);
  for (const auto& part : scaling.parts) {
    if (part.size == 0) continue;
    run_ranges(context, part.size, V::kLanes, 1, [&](Range range) {
      const T* from = part.from + range.begin;
      T* to = part.to + range.begin;
      for_each_vector<V>(range.end - range.begin, [=, adds = part.adds](int64_t at, auto... lanes) {
        const V before = adds ? V::load(to + at, lanes...) : V(0);
        fma(factor, V::load(from + at, lanes...), before).store(to + at, lanes...);
      });
    });
  }
}

template <class T>
void pick_by_label(Context& /*context*/, const Labels& problem, const T* table, T* rows) {
  for (int64_t row = 0; row < problem.count; ++row) {
    std::memcpy(rows + row * problem.width, table + class_of(problem, row) * problem.width,
                problem.width * sizeof(T));
  }
}

template <class T>
void sum_by_label(Context& /*context*/, const Labels& problem, const T* rows, T* table) {
  using V = Vec<T>;
  std::memset(table, 0, problem.classes * problem.width * sizeof(T));
  for (int64_t row = 0; row < problem.count; ++row) {
    const T* from = rows + row * problem.width;
    T* to = table + class_of(problem, row) * problem.width;
    for_each_vector<V>(problem.width, [=](int64_t at, auto... lanes) {
      (V::load(to + at, lanes...) + V::load(from + at, lanes...)).store(to + at, lanes...);
    });
  }
}

extern constinit const Backend kBackend{LF_TARGET_NAME,
                                        true,
                                        kConvertsHalves,
                                        true,
                                        true,
                                        make_kernels<PairEngine<float>, float>(),
                                        make_kernels<PairEngine<double>, double>(),
                                        &kFlowBackend};

}  // namespace lf::inline LF_TARGET

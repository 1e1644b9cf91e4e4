// One SIMD level's table, with its pair engine and the small kernels around it.
#include "kernels/cpu/halves.h"
#include "kernels/cpu/pair_parts.h"
#include "kernels/cpu/rows.h"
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

template <class T>
void scale(const typename Scaling<T>::Part& part, Vec<T> factor, Range range) {
  using V = Vec<T>;
  if (range.begin == range.end) return;
  const T* from = part.from + range.begin;
  T* to = part.to + range.begin;
  const auto write = [=, adds = part.adds](int64_t at, auto... lanes) {
    const V before = adds ? V::load(to + at, lanes...) : V(0);
    fma(factor, V::load(from + at, lanes...), before).store(to + at, lanes...);
  };
  for_each_vector<V>(range.end - range.begin, write);
}

// Where row `first` of a matrix of results starts.
template <class T>
Destination from_row(Destination out, int64_t first, int64_t width) {
  with_format<T, kConvertsHalves>(out.data, out.format,
                                  [&](auto* data) { out.data = data + first * width; });
  return out;
}

template <class T>
void pairwise_in_parts(Context& context, const PairProblem<T>& problem, PairValue value,
                       Destination out) {
  Parts<T> parts(context, problem);
  if (parts.count == 1) return pairwise<PairEngine<T>>(context, problem, value, out);
  parts.by_rows([&](Part<T>& part) {
    pairwise<PartEngine<T>>(part, part.problem, value,
                            from_row<T>(out, part.lines.begin, problem.m));
  });
}

template <class T>
void pairwise_backward_in_parts(Context& context, const PairProblem<T>& problem, PairValue value,
                                const Source& upstream, const PairGradients<T>& grads) {
  Parts<T> parts(context, problem, grads);
  if (parts.count == 1)
    return pairwise_backward<PairEngine<T>>(context, problem, value, upstream, grads);
  parts.template with_gradients<0>([&](Part<T>& part, const PairGradients<T>& own, T* /*terms*/) {
    Source given = upstream;
    given.data = stored_row<T>(upstream, 0, part.lines.begin).data;
    pairwise_backward<PartEngine<T>>(part, part.problem, value, given, own);
  });
}

template <class T>
void select_in_parts(Context& context, const PairProblem<T>& problem, int64_t k, bool largest,
                     T* values, int64_t* indices) {
  Parts<T> parts(context, problem);
  if (parts.count == 1) return select<PairEngine<T>>(context, problem, k, largest, values, indices);
  parts.by_rows([&](Part<T>& part) {
    const int64_t first = part.lines.begin * k;
    select<PartEngine<T>>(part, part.problem, k, largest, values + first, indices + first);
  });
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
      pairwise<PartEngine<T>>(part, part.problem, PairValue::kDistance,
                              {step.scores + part.lines.begin * step.pairs.m});
      settle_all(part.lines);
    });
  }
  rows(context, step.move, {step.state});
  pairwise<PairEngine<T>>(context, step.pairs, PairValue::kDistance, {step.scores});
  run_ranges(context, step.pairs.batch * step.pairs.n, 1, 2 * step.pairs.m + 100, settle_all);
}

template <class T>
void reduced_loss(Context& context, std::span<const RowPass<T>> passes,
                  const PairProblem<T>& problem, const Contrast<T>& options,
                  const Reduced<T>& reduced, const PairGradients<T>& grads) {
  // A column's softmax needs every row.
  Parts<T> parts(context, problem, grads, !options.symmetric);
  if (parts.count == 1) {
    for (const RowPass<T>& pass : passes) rows(context, pass.problem, pass.out);
    return reduce_lines<PairEngine<T>>(context, problem, options, reduced, grads);
  }
  int64_t counted = 0;
  for (int64_t row = 0; row < problem.n; ++row) counted += target_of(options, row, row) >= 0;
  enum Term { kLoss, kRowMean, kTotal, kTerms };
  const auto sums = parts.template with_gradients<kTerms>(
      [&](Part<T>& part, const PairGradients<T>& own, T* terms) {
        for (const RowPass<T>& pass : passes) rows(pass.problem, pass.out, part.lines);
        const int64_t first = part.lines.begin;
        int64_t* const labels = allocate<int64_t>(part, part.problem.n);
        for (int64_t k = 0; k < part.problem.n; ++k)
          labels[k] = target_of(options, first + k, first + k);
        reduce_lines<PartEngine<T>>(
            part, part.problem,
            Contrast<T>{labels, -1, options.temperature, options.label_smoothing},
            {reduced.mean, terms + kLoss, reduced.row_terms ? reduced.row_terms + first : nullptr,
             terms + kRowMean, terms + kTotal, reduced.loss_weight, reduced.row_weight, counted},
            own);
      });
  *reduced.loss = T(sums[kLoss]);
  if (!reduced.row_terms) return;
  *reduced.row_mean = T(sums[kRowMean]);
  *reduced.total = T(sums[kTotal]);
}

// Each thread takes the rows whose gradients it wrote in the forward pass.
template <class T>
void reduced_loss_backward(Context& context, const LossBackward<T>& loss) {
  const auto& scaled = loss.scaling.parts;
  const T factor = value_of(loss.scaling.factor);
  const int64_t parts =
      loss.n > 0 ? count_parts<T>(context, loss.n, loss.m, loss.dim, scaled[1].size > 0) : 1;
  if (parts == 1) {
    if (loss.before) rows_backward(context, loss.before->problem, loss.before->grads);
    for (const auto& part : scaled) {
      if (part.size > 0)
        run_ranges(context, part.size, Vec<T>::kLanes, 2,
                   [&](Range range) { scale<T>(part, factor, range); });
    }
    if (loss.after) rows_backward(context, loss.after->problem, loss.after->grads);
    return;
  }
  run_tasks(context, parts, [&](int64_t index) {
    const Range own = lines_of_part<T>(loss.n, parts, index);
    if (loss.before) rows_backward(loss.before->problem, loss.before->grads, own);
    for (int k = 0; k < kScaledParts; ++k) {
      const int64_t count = k == 0 ? loss.n : k == 1 ? loss.m : 1;
      const int64_t width = scaled[k].size / count;
      const Range lines = lines_of_part<T>(count, parts, index);
      scale<T>(scaled[k], factor, {lines.begin * width, lines.end * width});
    }
    if (loss.after) rows_backward(loss.after->problem, loss.after->grads, own);
  });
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

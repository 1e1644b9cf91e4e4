// InfoNCE and its gradients, over a pair engine (see epilogues.h).
#pragma once

#include "kernels/drivers/pair/epilogues.h"

namespace lf::inline LF_TARGET {

// Such an engine merges a row's splits itself, and finalizes its softmax in the same launch.
template <class Engine>
concept FinalizesRows = Engine::kFinalizesRows;
// Such an engine takes no symmetric loss.
template <class Engine>
concept OneSided = Engine::kOneSided;

// Runs the tiles, then calls finalize(at) on these rows.
template <class Engine, class T, class Finalize>
void fold_softmaxes(Engine& engine, const SoftminEpilogue<T>& epilogue, int64_t first,
                    int64_t count, const Finalize& finalize) {
  if constexpr (FinalizesRows<Engine>) {
    engine.run_tiles(epilogue, first, count, finalize);
  } else {
    engine.run_tiles(epilogue);
    engine.each_row(first, count, finalize);
  }
}

// The softmaxes of one problem: each row's, then each column's if symmetric.
template <class T>
struct Softmaxes {
  static_assert(sizeof(SoftmaxSummary<T>) == kStatsPerSoftmax * sizeof(T));

  InfoNceOptions<T> options;
  Scalar<T> curv;
  int64_t n;
  int64_t m;
  int64_t total_rows;
  Planes<SoftmaxSummary, T> summaries;  // (rows, directions, kStatsPerSoftmax)
  int64_t stats_stride;

  Softmaxes(const PairProblem<T>& problem, const InfoNceOptions<T>& options, T* saved)
      : options(options),
        curv(problem.curv),
        n(problem.n),
        m(problem.m),
        total_rows(problem.batch * n),
        summaries{saved, 1},
        stats_stride(options.symmetric ? 2 * kStatsPerSoftmax : kStatsPerSoftmax) {}

  LF_FN bool counted(int64_t row_id) const { return target_of(options, row_id, 0) >= 0; }

  template <class Engine>
  SoftminEpilogue<T> start(Context& context, Engine& engine) const {
    int64_t row_states = total_rows;
    int64_t column_states = options.symmetric ? total_rows : 0;
    T* states = nullptr;
    if constexpr (FinalizesRows<Engine>) {
      states = allocate<T>(context, 4 * (row_states + column_states));
    } else {
      row_states *= engine.row_splits;
      column_states *= engine.column_splits;
      states = engine.template zeros<T>(4 * (row_states + column_states));
    }
    return {options,
            {states, row_states},
            {states + 4 * row_states, column_states},
            allocate<T>(context, total_rows)};
  }

  // Merges the splits of finished rows, writes their summaries and returns their losses.
  template <class At>
  LF_DEVICE_FN auto finalize(const SoftminEpilogue<T>& epilogue, const At& at) const {
    using N = decltype(at.load(epilogue.target_expm1_dist));
    const auto load = [&](const T* from) { return at.load(from); };
    const T temperature = positive_value(options.temperature);
    const T sharpness = 1 / (temperature * sqrt(positive_value(curv)));
    // −1 for a row that is ignored. Only a label below m has met an entry.
    const N target = at.map_index([&](int64_t row_id) {
      const int64_t label = target_of(options, row_id, 0);
      return label < 0 ? -1 : label < m ? 0 : 1;
    });
    const N expm1_dist = where(target == N(0), load(epilogue.target_expm1_dist), N(NAN));
    const auto loss_of = [&](const Planes<Softmin, T>& states, int64_t first_summary) {
      Softmin<N> state = states.get(0, load);
      for (int64_t split = total_rows; split < states.size; split += total_rows)
        state.merge(states.get(split, load), N(sharpness));
      SoftmaxSummary<N> summary;
      const N loss = finalize_softmax(state, expm1_dist, T(m), temperature, sharpness,
                                      options.label_smoothing, summary);
      summaries.set(first_summary, summary,
                    [&](const N& value, T* to) { at.store(value, to, stats_stride); });
      return loss;
    };
    N loss = loss_of(epilogue.rows, 0);
    if (options.symmetric)
      loss = T(0.5) * loss + T(0.5) * loss_of(epilogue.columns, kStatsPerSoftmax);
    return where(target < N(0), N(0), loss);
  }
};

template <class T>
struct FinalizeRows {
  Softmaxes<T> softmaxes;
  SoftminEpilogue<T> epilogue;
  T* losses;

  template <class At>
  LF_DEVICE_FN void operator()(const At& at) const {
    at.store(softmaxes.finalize(epilogue, at), losses);
  }
};

// From the softmaxes' summaries to the gradients.
template <class T>
struct SoftmaxGradients {
  Softmaxes<T> softmaxes;
  Planes<SoftmaxSlope, T> rows;
  Planes<SoftmaxSlope, T> columns;
  T* temperature_terms;

  SoftmaxGradients(Context& context, const Softmaxes<T>& of)
      : softmaxes(of),
        rows{allocate<T>(context, 9 * of.total_rows), of.total_rows},
        columns{rows.data + 4 * of.total_rows, of.total_rows},
        temperature_terms(rows.data + 8 * of.total_rows) {}

  // `grad_output` is ∂loss/∂(each row's loss), as one value or one for each row.
  template <class At>
  LF_DEVICE_FN void set(const At& at, const Scalar<T>& grad_output) const {
    using N = decltype(at.load(temperature_terms));
    const InfoNceOptions<T>& options = softmaxes.options;
    const N given =
        grad_output.inner_stride == 0 ? N(value_at(grad_output)) : at.load(grad_output.data);
    const N counted = at.map_index([&](int64_t row_id) { return int{softmaxes.counted(row_id)}; });
    const N weight = where(counted == N(0), N(0), options.symmetric ? T(0.5) * given : given);
    const N sharpened = weight / positive_value(options.temperature);
    const auto set_one = [&](const Planes<SoftmaxSlope, T>& slopes, int64_t first_summary) {
      const auto summary = softmaxes.summaries.get(
          first_summary, [&](const T* from) { return at.load(from, softmaxes.stats_stride); });
      slopes.set(0, softmax_slope(summary, sharpened, T(softmaxes.m), options.label_smoothing),
                 [&](const N& value, T* to) { at.store(value, to); });
      return summary.temperature_slope;
    };
    N slope = set_one(rows, 0);
    if (options.symmetric) slope = slope + set_one(columns, kStatsPerSoftmax);
    at.store(where(weight == N(0), N(0), weight * slope), temperature_terms);
  }

  // `ready(first, count)` must call `set` for those rows.
  template <class Engine, class Ready>
  ScalarGradients<T> run(Engine& engine, const PairGradients<T>& grads, const Ready& ready) const {
    const InfoNceOptions<T>& options = softmaxes.options;
    GradCurvSums grad_curv_sums{nullptr, 0};
    const auto run_with = [&](auto symmetric) {
      using Weights = SoftmaxWeights<T, decltype(symmetric)::value>;
      grad_curv_sums = engine.backward(Weights{options, softmaxes.n, rows, columns}, grads, ready);
    };
    if (!grads.x && !grads.y && !grads.curv) {
      ready(0, softmaxes.total_rows);
    } else if (!options.symmetric) {
      run_with(std::false_type{});
    } else if constexpr (!OneSided<Engine>) {
      run_with(std::true_type{});
    }
    return {softmaxes.curv, grads, grad_curv_sums, temperature_terms, softmaxes.total_rows};
  }
};

// Finalizes the rows first, if they have just been folded.
template <class T, bool Finalizes>
struct WeighRows {
  SoftmaxGradients<T> gradients;
  Scalar<T> grad_output;
  SoftminEpilogue<T> epilogue = {};
  T* losses = nullptr;

  template <class At>
  LF_DEVICE_FN void operator()(const At& at) const {
    if constexpr (Finalizes) at.store(gradients.softmaxes.finalize(epilogue, at), losses);
    gradients.set(at, grad_output);
  }
};

template <class Engine, class T>
void info_nce(Context& context, const PairProblem<T>& problem, const InfoNceOptions<T>& options,
              T* losses, T* saved) {
  Engine engine(context, problem, {.strict = true});
  const Softmaxes<T> softmaxes(problem, options, saved);
  const SoftminEpilogue<T> epilogue = softmaxes.start(context, engine);
  fold_softmaxes(engine, epilogue, 0, softmaxes.total_rows,
                 FinalizeRows<T>{softmaxes, epilogue, losses});
}

template <class Engine, class T>
void info_nce_backward(Context& context, const PairProblem<T>& problem,
                       const InfoNceOptions<T>& options, const T* saved, const T* grad_output,
                       const PairGradients<T>& grads) {
  Engine engine(context, problem, {.backward = true, .strict = true});
  const SoftmaxGradients<T> gradients(context, {problem, options, const_cast<T*>(saved)});
  const WeighRows<T, false> weigh{gradients, {{grad_output, 0, 1}}};
  const auto ready = [&](int64_t first, int64_t count) { engine.each_row(first, count, weigh); };
  finish_scalars(engine, gradients.run(engine, grads, ready));
}

// The gradient of a reduced loss is known up to a factor, so it is taken in the same call: the rows
// are prepared once, and an engine may use each product for both passes.
template <class Engine, class T>
void info_nce_reduced(Context& context, const PairProblem<T>& problem,
                      const InfoNceOptions<T>& options, Reduction reduction, T* loss,
                      const PairGradients<T>& grads) {
  const bool mean = reduction == Reduction::kMean;
  const bool backward = grads.x || grads.y || grads.curv;
  Engine engine(context, problem,
                {.backward = backward,
                 .strict = true,
                 .reuse = !backward           ? Reuse::kNone
                          : options.symmetric ? Reuse::kWhole
                                              : Reuse::kByRows});
  const int64_t total_rows = problem.batch * problem.n;
  T* losses = allocate<T>(context, (2 * kStatsPerSoftmax + 1) * total_rows + 1);
  const Softmaxes<T> softmaxes(problem, options, losses + total_rows + 1);
  const SoftminEpilogue<T> epilogue = softmaxes.start(context, engine);
  const SoftmaxGradients<T> gradients(context, softmaxes);

  // Only ignored labels can make the number of rows in the mean unknown to the host.
  Scalar<T> weight{{}, mean ? T(1 / double(total_rows)) : T(1)};
  const bool may_ignore = options.target && options.ignore_index != kIgnoreNothing;
  if (mean && may_ignore && (backward || grads.temperature)) {
    T* found = losses + total_rows;
    weight.data = found;
    engine.total(
        total_rows,
        [=] LF_LAMBDA(int64_t row_id) {
          return Totals{.counted = double(softmaxes.counted(row_id))};
        },
        [=] LF_LAMBDA(const Totals& totals) { *found = T(1 / totals.counted); });
  }
  const WeighRows<T, true> finalize{gradients, weight, epilogue, losses};
  const ScalarGradients<T> scalars =
      gradients.run(engine, grads, [&](int64_t first, int64_t count) {
        fold_softmaxes(engine, epilogue, first, count, finalize);
      });
  engine.total(
      scalars.count(),
      [=] LF_LAMBDA(int64_t row_id) {
        Totals term = scalars.term(row_id);
        if (row_id >= total_rows) return term;
        term.loss = losses[row_id];
        term.counted = softmaxes.counted(row_id);
        return term;
      },
      [=] LF_LAMBDA(const Totals& totals) {
        scalars.finish(totals);
        *loss = T(mean ? totals.loss / totals.counted : totals.loss);
      });
}

}  // namespace lf::inline LF_TARGET

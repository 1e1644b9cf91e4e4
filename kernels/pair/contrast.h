// The contrastive loss over a pair engine (see driver.h).
#pragma once

#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

// Such an engine gives a whole line to one worker, which starts its state and closes it.
template <class Engine>
concept OwnsLines = Engine::kOwnsLines;

// Sweeps, then calls close(line) for these lines.
template <class Engine, class T, class Close>
void fold_lines(Engine& engine, const SoftminJob<T>& job, int64_t first, int64_t count,
                const Close& close) {
  if constexpr (OwnsLines<Engine>) {
    engine.sweep(job, close);
  } else {
    engine.sweep(job);
    engine.each(first, count, close);
  }
}

// The softmaxes of one problem: each row's, then each column's if symmetric.
template <class T>
struct Softmaxes {
  static_assert(sizeof(SoftmaxSummary<T>) == kSavedPerLine * sizeof(T));

  Contrast<T> options;
  Scalar<T> curv;
  int64_t n;
  int64_t m;
  int64_t lines;
  SoftmaxSummary<T>* summaries;

  Softmaxes(const PairProblem<T>& problem, const Contrast<T>& options, T* saved)
      : options(options),
        curv(problem.curv),
        n(problem.n),
        m(problem.m),
        lines(problem.batch * n),
        summaries(reinterpret_cast<SoftmaxSummary<T>*>(saved)) {}

  LF_FN bool counted(int64_t line) const { return target_of(options, line, 0) >= 0; }

  template <class Engine>
  SoftminJob<T> start(Context& context, Engine& engine) const {
    const int64_t row_states = engine.row_slots * lines;
    const int64_t column_states = options.symmetric ? engine.column_slots * lines : 0;
    T* states = nullptr;
    if constexpr (OwnsLines<Engine>) {
      states = allocate<T>(context, 4 * row_states);
    } else {
      states = engine.template zeros<T>(4 * (row_states + column_states));
    }
    return {options,
            {states, row_states},
            {states + 4 * row_states, column_states},
            allocate<T>(context, lines)};
  }

  // Merges a swept line's slots, writes its summaries and returns its loss.
  LF_FN T close(const SoftminJob<T>& job, int64_t line) const {
    const int64_t target = target_of(options, line, line % n);
    const T temperature = positive_value(options.temperature);
    const T root_curv = sqrt(positive_value(curv));
    // A label out of range met no entry.
    const T growth = target >= 0 && target < m ? job.target_growth[line] : T(NAN);
    const auto loss_of = [&](const Planes<Softmin, T>& states, SoftmaxSummary<T>& summary) {
      Softmin<T> state = states.get(line);
      for (int64_t at = line + lines; at < states.size; at += lines) {
        state.merge(states.get(at), 1 / (temperature * root_curv));
      }
      return close_softmax(state, growth, double(m), temperature, root_curv,
                           options.label_smoothing, summary);
    };
    double loss = loss_of(job.rows, summaries[line]);
    if (options.symmetric) loss = (loss + loss_of(job.columns, summaries[lines + line])) / 2;
    return target < 0 ? T(0) : T(loss);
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
        rows{allocate<T>(context, 9 * of.lines), of.lines},
        columns{rows.data + 4 * of.lines, of.lines},
        temperature_terms(rows.data + 8 * of.lines) {}

  // `upstream` is ∂loss/∂(this line's loss).
  LF_FN void set(int64_t line, T upstream) const {
    const Contrast<T>& options = softmaxes.options;
    const T weight = !softmaxes.counted(line) ? T(0) : options.symmetric ? upstream / 2 : upstream;
    const T sharpened = weight / positive_value(options.temperature);
    const auto set_one = [&](const Planes<SoftmaxSlope, T>& slopes, int64_t at) {
      const SoftmaxSummary<T> summary = softmaxes.summaries[at];
      slopes.set(line, softmax_slope(summary, sharpened, T(softmaxes.m), options.label_smoothing));
      return summary.temperature_slope;
    };
    T slope = set_one(rows, line);
    if (options.symmetric) slope += set_one(columns, softmaxes.lines + line);
    temperature_terms[line] = weight == 0 ? T(0) : weight * slope;
  }

  // `ready(first, count)` must call `set` for those lines.
  template <class Engine, class Ready>
  ScalarGradients<T> run(Engine& engine, const PairGradients<T>& grads, const Ready& ready) const {
    const Contrast<T>& options = softmaxes.options;
    BendSums bends{nullptr, 0};
    const auto pull = [&](auto symmetric) {
      using Weights = SoftmaxWeights<T, decltype(symmetric)::value>;
      bends = engine.pull(Weights{options, softmaxes.n, rows, columns}, grads, ready);
    };
    if (!grads.x && !grads.y && !grads.curv) {
      ready(0, softmaxes.lines);
    } else if (!options.symmetric) {
      pull(std::false_type{});
    } else if constexpr (!OwnsLines<Engine>) {
      pull(std::true_type{});
    }
    return {softmaxes.curv, grads, bends, temperature_terms, softmaxes.lines};
  }
};

template <class Engine, class T>
void line_losses(Context& context, const PairProblem<T>& problem, const Contrast<T>& options,
                 T* losses, T* saved) {
  Engine engine(context, problem, {.strict = true});
  const Softmaxes<T> softmaxes(problem, options, saved);
  const SoftminJob<T> job = softmaxes.start(context, engine);
  fold_lines(engine, job, 0, softmaxes.lines,
             [=] LF_LAMBDA(int64_t line) { losses[line] = softmaxes.close(job, line); });
}

template <class Engine, class T>
void line_losses_backward(Context& context, const PairProblem<T>& problem,
                          const Contrast<T>& options, const T* saved, const T* upstream,
                          const PairGradients<T>& grads) {
  Engine engine(context, problem, {.backward = true, .strict = true});
  const SoftmaxGradients<T> gradients(context, {problem, options, const_cast<T*>(saved)});
  const auto set = [=] LF_LAMBDA(int64_t line) { gradients.set(line, upstream[line]); };
  const auto ready = [&](int64_t first, int64_t count) { engine.each(first, count, set); };
  finish_scalars(engine, gradients.run(engine, grads, ready));
}

// The gradient of a reduced loss is known up to a factor, so it is taken in the same call: the rows
// are prepared once, and an engine may use each product for both sweeps.
template <class Engine, class T>
void reduce_lines(Context& context, const PairProblem<T>& problem, const Contrast<T>& options,
                  const Reduced<T>& reduced, const PairGradients<T>& grads) {
  const bool pulls = grads.x || grads.y || grads.curv;
  Engine engine(context, problem,
                {.backward = pulls,
                 .strict = true,
                 .reuse = !pulls              ? Reuse::kNone
                          : options.symmetric ? Reuse::kWhole
                                              : Reuse::kByRows});
  const int64_t lines = problem.batch * problem.n;
  T* losses = allocate<T>(context, (2 * kSavedPerLine + 1) * lines + 1);
  const Softmaxes<T> softmaxes(problem, options, losses + lines + 1);
  const SoftminJob<T> job = softmaxes.start(context, engine);
  const SoftmaxGradients<T> gradients(context, softmaxes);

  // Only labels can make the number of rows in the mean unknown to the host.
  Scalar<T> weight{{}, reduced.mean ? 1 / T(lines) : T(1)};
  if (reduced.mean && options.target && !reduced.row_terms && (pulls || grads.temperature)) {
    T* found = losses + lines;
    weight.data = found;
    engine.total(
        lines,
        [=] LF_LAMBDA(int64_t line) { return Totals{.counted = double(softmaxes.counted(line))}; },
        [=] LF_LAMBDA(const Totals& totals) { *found = T(1 / totals.counted); });
  }
  const auto close = [=] LF_LAMBDA(int64_t line) {
    losses[line] = softmaxes.close(job, line);
    gradients.set(line, value_at(weight));
  };
  const ScalarGradients<T> scalars = gradients.run(
      engine, grads,
      [&](int64_t first, int64_t count) { fold_lines(engine, job, first, count, close); });
  engine.total(
      scalars.count(),
      [=] LF_LAMBDA(int64_t line) {
        Totals term = scalars.term(line);
        if (line >= lines) return term;
        term.loss = losses[line];
        term.counted = softmaxes.counted(line);
        if (reduced.row_terms) term.row_term = reduced.row_terms[line];
        return term;
      },
      [=] LF_LAMBDA(const Totals& totals) {
        scalars.finish(totals);
        const double loss = reduced.mean ? totals.loss / totals.counted : totals.loss;
        *reduced.loss = T(loss);
        if (!reduced.row_terms) return;
        const double row_mean = totals.row_term / double(lines);
        *reduced.row_mean = T(row_mean);
        *reduced.total = T(reduced.loss_weight * loss + reduced.row_weight * row_mean);
      });
}

}  // namespace lf::inline LF_TARGET

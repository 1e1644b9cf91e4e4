// The contrastive loss over a pair engine (see driver.h).
#pragma once

#include "kernels/cursor.h"
#include "kernels/pair/jobs.h"

namespace lf::inline LF_TARGET {

// Such an engine leaves one whole state for each line, and closes the line in the same launch.
template <class Engine>
concept ClosesLines = Engine::kClosesLines;
// Such an engine takes no symmetric loss.
template <class Engine>
concept OneSided = Engine::kOneSided;

// Sweeps, then calls close(at) on these lines.
template <class Engine, class T, class Close>
void fold_lines(Engine& engine, const SoftminJob<T>& job, int64_t first, int64_t count,
                const Close& close) {
  if constexpr (ClosesLines<Engine>) {
    engine.sweep(job, first, count, close);
  } else {
    engine.sweep(job);
    engine.each_line(first, count, close);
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
  Planes<SoftmaxSummary, T> summaries;

  Softmaxes(const PairProblem<T>& problem, const Contrast<T>& options, T* saved)
      : options(options),
        curv(problem.curv),
        n(problem.n),
        m(problem.m),
        lines(problem.batch * n),
        summaries{saved, options.symmetric ? 2 * lines : lines} {}

  LF_FN bool counted(int64_t line) const { return target_of(options, line, 0) >= 0; }

  template <class Engine>
  SoftminJob<T> start(Context& context, Engine& engine) const {
    int64_t row_states = lines;
    int64_t column_states = options.symmetric ? lines : 0;
    T* states = nullptr;
    if constexpr (ClosesLines<Engine>) {
      states = allocate<T>(context, 4 * (row_states + column_states));
    } else {
      row_states *= engine.row_slots;
      column_states *= engine.column_slots;
      states = engine.template zeros<T>(4 * (row_states + column_states));
    }
    return {options,
            {states, row_states},
            {states + 4 * row_states, column_states},
            allocate<T>(context, lines)};
  }

  // Merges the slots of swept lines, writes their summaries and returns their losses.
  template <class At>
  LF_JOB auto close(const SoftminJob<T>& job, const At& at) const {
    using N = decltype(at.load(job.target_growth));
    const auto load = [&](const T* from) { return at.load(from); };
    const T temperature = positive_value(options.temperature);
    const T sharpness = 1 / (temperature * sqrt(positive_value(curv)));
    // −1 for a line that is ignored. Only a label below m has met an entry.
    const N target = at.of_index([&](int64_t line) {
      const int64_t label = target_of(options, line, 0);
      return label < 0 ? -1 : label < m ? 0 : 1;
    });
    const N growth = choose(target == N(0), load(job.target_growth), N(NAN));
    const auto loss_of = [&](const Planes<Softmin, T>& states, int64_t first_summary) {
      Softmin<N> state = states.get(0, load);
      for (int64_t slot = lines; slot < states.size; slot += lines)
        state.merge(states.get(slot, load), N(sharpness));
      SoftmaxSummary<N> summary;
      const N loss = close_softmax(state, growth, T(m), temperature, sharpness,
                                   options.label_smoothing, summary);
      summaries.set(first_summary, summary, [&](const N& value, T* to) { at.store(value, to); });
      return loss;
    };
    N loss = loss_of(job.rows, 0);
    if (options.symmetric) loss = T(0.5) * loss + T(0.5) * loss_of(job.columns, lines);
    return choose(target < N(0), N(0), loss);
  }
};

template <class T>
struct CloseLines {
  Softmaxes<T> softmaxes;
  SoftminJob<T> job;
  T* losses;

  template <class At>
  LF_JOB void operator()(const At& at) const {
    at.store(softmaxes.close(job, at), losses);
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

  // `upstream` is ∂loss/∂(each line's loss), as one value or one for each line.
  template <class At>
  LF_JOB void set(const At& at, const Scalar<T>& upstream) const {
    using N = decltype(at.load(temperature_terms));
    const Contrast<T>& options = softmaxes.options;
    const N given = upstream.inner_stride == 0 ? N(value_at(upstream)) : at.load(upstream.data);
    const N counted = at.of_index([&](int64_t line) { return int{softmaxes.counted(line)}; });
    const N weight = choose(counted == N(0), N(0), options.symmetric ? T(0.5) * given : given);
    const N sharpened = weight / positive_value(options.temperature);
    const auto set_one = [&](const Planes<SoftmaxSlope, T>& slopes, int64_t first_summary) {
      const auto summary =
          softmaxes.summaries.get(first_summary, [&](const T* from) { return at.load(from); });
      slopes.set(0, softmax_slope(summary, sharpened, T(softmaxes.m), options.label_smoothing),
                 [&](const N& value, T* to) { at.store(value, to); });
      return summary.temperature_slope;
    };
    N slope = set_one(rows, 0);
    if (options.symmetric) slope = slope + set_one(columns, softmaxes.lines);
    at.store(choose(weight == N(0), N(0), weight * slope), temperature_terms);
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
    } else if constexpr (!OneSided<Engine>) {
      pull(std::true_type{});
    }
    return {softmaxes.curv, grads, bends, temperature_terms, softmaxes.lines};
  }
};

// Closes the lines first, if they have just been swept.
template <class T, bool Closes>
struct WeighLines {
  SoftmaxGradients<T> gradients;
  Scalar<T> upstream;
  SoftminJob<T> job = {};
  T* losses = nullptr;

  template <class At>
  LF_JOB void operator()(const At& at) const {
    if constexpr (Closes) at.store(gradients.softmaxes.close(job, at), losses);
    gradients.set(at, upstream);
  }
};

template <class Engine, class T>
void line_losses(Context& context, const PairProblem<T>& problem, const Contrast<T>& options,
                 T* losses, T* saved) {
  Engine engine(context, problem, {.strict = true});
  const Softmaxes<T> softmaxes(problem, options, saved);
  const SoftminJob<T> job = softmaxes.start(context, engine);
  fold_lines(engine, job, 0, softmaxes.lines, CloseLines<T>{softmaxes, job, losses});
}

template <class Engine, class T>
void line_losses_backward(Context& context, const PairProblem<T>& problem,
                          const Contrast<T>& options, const T* saved, const T* upstream,
                          const PairGradients<T>& grads) {
  Engine engine(context, problem, {.backward = true, .strict = true});
  const SoftmaxGradients<T> gradients(context, {problem, options, const_cast<T*>(saved)});
  const WeighLines<T, false> weigh{gradients, {{upstream, 0, 1}}};
  const auto ready = [&](int64_t first, int64_t count) { engine.each_line(first, count, weigh); };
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
  const bool is_part = reduced.whole_count >= 0;
  const double count = double(is_part ? reduced.whole_count : lines);
  Scalar<T> weight{{}, reduced.mean ? T(1 / count) : T(1)};
  if (reduced.mean && options.target && !is_part && !reduced.row_terms &&
      (pulls || grads.temperature)) {
    T* found = losses + lines;
    weight.data = found;
    engine.total(
        lines,
        [=] LF_LAMBDA(int64_t line) { return Totals{.counted = double(softmaxes.counted(line))}; },
        [=] LF_LAMBDA(const Totals& totals) { *found = T(1 / totals.counted); });
  }
  const WeighLines<T, true> close{gradients, weight, job, losses};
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
        const double loss =
            reduced.mean ? totals.loss / (is_part ? count : totals.counted) : totals.loss;
        *reduced.loss = T(loss);
        if (!reduced.row_terms) return;
        const double row_mean = totals.row_term / count;
        *reduced.row_mean = T(row_mean);
        *reduced.total = T(reduced.loss_weight * loss + reduced.row_weight * row_mean);
      });
}

}  // namespace lf::inline LF_TARGET

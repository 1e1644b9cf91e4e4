// Reduced losses on the CPU, whole or in parts, with the row ops around them.
#pragma once

#include "kernels/cpu/pair_parts.h"
#include "kernels/cpu/rows.h"
#include "kernels/pair/driver.h"

namespace lf::inline LF_TARGET {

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

}  // namespace lf::inline LF_TARGET

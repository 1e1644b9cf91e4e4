// What each back end defines besides its pair engine, once per compilation target.
#pragma once

#include "kernels/backend.h"
#include "kernels/target.h"

namespace lf::inline LF_TARGET {

template <class T>
void rows(Context& context, const RowProblem<T>& problem, Destination out);
template <class T>
void rows_backward(Context& context, const RowProblem<T>& problem, const RowGradients<T>& grads);
template <class T>
void reduced_loss(Context& context, std::span<const RowPass<T>> passes,
                  const PairProblem<T>& problem, const Contrast<T>& options,
                  const Reduced<T>& reduced, const PairGradients<T>& grads);
template <class T>
void reduced_loss_backward(Context& context, const LossBackward<T>& loss);
template <class T>
void pick_by_label(Context& context, const Labels& problem, const T* table, T* rows);
template <class T>
void sum_by_label(Context& context, const Labels& problem, const T* rows, T* table);
template <class T>
void rollout_step(Context& context, const RolloutStep<T>& step);

extern const FlowBackend kFlowBackend;

}  // namespace lf::inline LF_TARGET

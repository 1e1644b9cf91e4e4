// The derivatives that have no fused kernel, from autograd over an op's composite (see call.h).
#pragma once

#include "csrc/runtime/arguments.h"

namespace lf::composite {

// Σ grad_output·result, from the op's composite.
at::Tensor weighted_results(const Arguments& arguments);

// Adds each term's share of the call's outputs to `sums`, which has an entry for each variable.
// No graph outlives its term (see Term in dispatch/operator.h).
void add_higher_order(const Call& call, const std::vector<Term>& terms, const Tensors& sums);

}  // namespace lf::composite

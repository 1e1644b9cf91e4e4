// The last kernels of a call: checks, allocation, and the types and shapes of what it returns.
#pragma once

#include "csrc/dispatch/call.h"

namespace lf {

Tensors run_kernel(Call& call);
Tensors run_meta(const Call& call);
Tensors run_composite(const Call& call);  // for a forward call

}  // namespace lf

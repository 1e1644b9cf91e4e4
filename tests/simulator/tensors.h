// Makes PyTorch's CPU tensors the simulated GPU's memory, for the length of each lorentzflow op.
#pragma once

namespace simulator {

// While this is on, a kernel may touch the storage of the op's arguments and what the op allocates,
// which starts as NaN, and nothing else.
void watch_tensors(bool on);

}  // namespace simulator

// A kernel, decoded and ready to run.
#pragma once

#include <functional>

#include "tests/simulator/parser.h"
#include "tests/simulator/warp.h"

namespace simulator {

using Action = std::function<void(Warp&, Mask)>;

enum class Flow {
  kNext,
  kBranch,
  kExit,
  kBarrier,     // waits for the block
  kCollective,  // waits for the lanes in `members`
};

struct Instruction {
  Action run;
  Flow flow = Flow::kNext;
  std::optional<Slot> guard;
  bool guard_negated = false;
  int target = 0;
  Slot members = 0;
  int cost = kLanes;
  int rank = 0;  // of lanes that have parted, those with the lowest go first
  std::string_view text;
};

struct Placed {
  uint64_t offset;
  uint64_t bytes;
};

struct Program {
  std::vector<Instruction> code;
  Slot slots = 0;
  std::vector<std::pair<Slot, uint64_t>> constants;
  std::vector<std::pair<Slot, std::string>> special_registers;  // such as %tid.x
  std::vector<Placed> parameters;
  std::vector<Placed> shared_arrays;
  uint64_t dynamic_shared_offset = 0;
  uint64_t local_bytes = 0;
  int max_threads = 0;
  int min_blocks = 0;
};

// With `contracts`, every multiply and add that ptxas may fuse is fused; without, none is.
Program decode(const Entry& entry, bool contracts);

// Ranks the instructions so that lanes which part at a branch meet again where a GPU's would.
void rank_instructions(std::vector<Instruction>& code);

}  // namespace simulator

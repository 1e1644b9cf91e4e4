#include "tests/simulator/scheduler.h"

#include <algorithm>
#include <cstring>

namespace simulator {
namespace {

// Lanes of a warp that are at the same instruction.
struct Group {
  int pc;
  Mask lanes;
};

// Removes the groups at `pc`, and returns their lanes.
Mask take_lanes(std::vector<Group>& groups, int pc) {
  Mask lanes = 0;
  std::erase_if(groups, [&](const Group& group) {
    if (group.pc == pc) lanes |= group.lanes;
    return group.pc == pc;
  });
  return lanes;
}

class WarpRunner {
 public:
  explicit WarpRunner(const std::vector<Instruction>& code) : code_(code) {}

  // Runs all lanes from `pc`. Returns the barrier at which they wait, or nothing once they have
  // left.
  std::optional<int> run(Warp& warp, int pc) {
    ready_.assign({{pc, warp.lanes}});
    waiting_.clear();
    const auto rank = [&](const Group& group) { return code_[group.pc].rank; };
    while (!ready_.empty()) {
      pc_ = std::ranges::min(ready_, {}, rank).pc;
      const Mask lanes = take_lanes(ready_, pc_);
      run_group(warp, lanes, ready_.empty() ? INT32_MAX : rank(std::ranges::min(ready_, {}, rank)));
    }
    if (waiting_.empty()) return std::nullopt;
    pc_ = waiting_[0].pc;
    if (code_[pc_].flow == Flow::kCollective) throw Fault("divergent shuffle, vote or mma");
    if (take_lanes(waiting_, pc_) != warp.lanes) throw Fault("divergent barrier");
    return pc_;
  }

  std::string_view last_instruction() const { return code_[pc_].text; }

 private:
  // Until the lanes part, wait, leave, or reach the rank at which others are.
  void run_group(Warp& warp, Mask lanes, int others) {
    do {
      const Instruction& instruction = code_[pc_];
      warp.block->counts.instructions += instruction.cost;
      Mask active = lanes;
      if (instruction.guard) {
        active &= warp.where(*instruction.guard) ^ (instruction.guard_negated ? ~Mask{0} : 0);
      }
      if (active == 0 || instruction.flow == Flow::kNext) {
        if (active != 0) instruction.run(warp, active);
        ++pc_;
      } else if (instruction.flow == Flow::kBranch && active == lanes) {
        pc_ = instruction.target;
      } else {
        if (active != lanes) ready_.push_back({pc_ + 1, lanes & ~active});
        if (instruction.flow == Flow::kBranch) ready_.push_back({instruction.target, active});
        if (instruction.flow == Flow::kBarrier) waiting_.push_back({pc_, active});
        if (instruction.flow == Flow::kCollective) arrive(warp, active);
        return;
      }
    } while (code_[pc_].rank < others);
    ready_.push_back({pc_, lanes});
  }

  void arrive(Warp& warp, Mask lanes) {
    lanes |= take_lanes(waiting_, pc_);
    Mask needed = 0;
    for_each_lane(lanes, [&](int lane) {
      const Mask members = warp.registers[code_[pc_].members][lane];
      if ((members >> lane & 1) == 0) throw Fault("a lane is missing from its own mask");
      needed |= members;
    });
    if ((needed & warp.lanes) != lanes) return waiting_.push_back({pc_, lanes});
    code_[pc_].run(warp, lanes);
    ready_.push_back({pc_ + 1, lanes});
  }

  const std::vector<Instruction>& code_;
  std::vector<Group> ready_;
  std::vector<Group> waiting_;
  int pc_ = 0;
};

dim3 unravel(uint64_t index, dim3 size) {
  return dim3(index % size.x, index / size.x % size.y, index / size.x / size.y);
}

class GridRunner {
 public:
  GridRunner(const Program& program, const LaunchShape& shape, void* const* arguments)
      : program_(program),
        shape_(shape),
        threads_(shape.block.x * shape.block.y * shape.block.z),
        warps_((threads_ + kLanes - 1) / kLanes),
        shared_(program.dynamic_shared_offset + shape.dynamic_shared_bytes),
        runner_(program.code) {
    for (const Placed& parameter : program.parameters) {
      block_.parameters.resize((parameter.offset + parameter.bytes + 15) / 16 * 16);
      std::memcpy(&block_.parameters[parameter.offset], *arguments++, parameter.bytes);
    }
    std::vector<Placed> arrays = program.shared_arrays;
    arrays.push_back({program.dynamic_shared_offset, shape.dynamic_shared_bytes});
    for (const Placed& array : arrays) {
      block_.shared.add(array.offset, array.bytes, shared_.data() + array.offset);
      block_.counts.shared_bytes += static_cast<int64_t>(array.bytes);
    }
    block_.local_bytes = (program.local_bytes + 15) / 16 * 16;
    block_.counts.threads = threads_;
    local_.assign(warps_.size() * kLanes * block_.local_bytes, -1);

    // Kept between launches: it is large, and a register's first value is undefined anyway.
    static std::vector<Register> registers;
    registers.resize(std::max(registers.size(), warps_.size() * program.slots));
    const uint64_t start = tick();
    for (int k = 0; k < std::ssize(warps_); ++k) {
      Warp& warp = warps_[k];
      warp.block = &block_;
      warp.registers = registers.data() + k * program.slots;
      warp.local = local_.data() + k * kLanes * block_.local_bytes;
      warp.first_thread = k * kLanes;
      warp.lanes = ~Mask{0} >> std::max(0, warp.first_thread + kLanes - threads_);
      warp.times.launch = start;
      for (const auto& [slot, bits] : program.constants) {
        warp.registers[slot].fill(static_cast<uint32_t>(bits));
        warp.registers[slot + 1].fill(static_cast<uint32_t>(bits >> 32));
      }
    }
  }

  Launch run() {
    const uint64_t blocks = uint64_t{shape_.grid.x} * shape_.grid.y * shape_.grid.z;
    for (uint64_t index = 0; index < blocks; ++index) {
      try {
        run_block(unravel(index, shape_.grid));
      } catch (const Fault& fault) {
        throw Fault(fault.what() + (", at `" + std::string(runner_.last_instruction())) +
                    "` in block " + std::to_string(index));
      }
    }
    return block_.counts;
  }

 private:
  void set_special_register(Warp& warp, Slot slot, std::string_view name, dim3 block) const {
    const auto part = [axis = name.back()](dim3 of) {
      return axis == 'x' ? of.x : axis == 'y' ? of.y : of.z;
    };
    Register& to = warp.registers[slot];
    if (name.starts_with("%ctaid.")) return to.fill(part(block));
    if (name.starts_with("%nctaid.")) return to.fill(part(shape_.grid));
    if (name.starts_with("%ntid.")) return to.fill(part(shape_.block));
    if (name == "WARP_SZ") return to.fill(kLanes);
    if (name != "%laneid" && !name.starts_with("%tid.")) {
      throw Fault("unknown register or variable " + std::string(name));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      to[lane] = name == "%laneid" ? lane : part(unravel(warp.first_thread + lane, shape_.block));
    }
  }

  void run_block(dim3 index) {
    const uint64_t start = tick();
    for (Warp& warp : warps_) {
      warp.times.block = warp.times.block_barrier = warp.times.warp_barrier = start;
      warp.copies.clear();
      for (const auto& [slot, name] : program_.special_registers) {
        set_special_register(warp, slot, name, index);
      }
    }
    for (int pc = 0;;) {
      const std::optional<int> barrier = runner_.run(warps_[0], pc);
      for (std::size_t k = 1; k < warps_.size(); ++k) {
        if (runner_.run(warps_[k], pc) != barrier) throw Fault("divergent barrier");
      }
      if (!barrier) return;
      pc = *barrier + 1;
      const uint64_t now = tick();
      for (Warp& warp : warps_) warp.times.block_barrier = warp.times.warp_barrier = now;
    }
  }

  const Program& program_;
  const LaunchShape& shape_;
  const int threads_;
  Block block_;
  std::vector<Warp> warps_;
  std::vector<char> shared_;
  std::vector<char> local_;
  WarpRunner runner_;
};

}  // namespace

Launch run_grid(const Program& program, const LaunchShape& shape, void* const* arguments) {
  return GridRunner(program, shape, arguments).run();
}

}  // namespace simulator

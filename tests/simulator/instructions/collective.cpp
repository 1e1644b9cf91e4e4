// Barriers, shuffles, votes and mma.
#include "tests/simulator/decoder.h"
#include "tests/simulator/tensor_core.h"

namespace simulator {
namespace {

void needs_lanes(Decoder& d, Slot members) {
  d.instruction.flow = Flow::kCollective;
  d.instruction.members = members;
}

Action barrier(Decoder& d) {
  if (d.take("warp")) {
    needs_lanes(d, d.slot(0));
    // Only a barrier of the whole warp is taken to order its accesses.
    return [](Warp& warp, Mask mask) {
      if (mask == warp.lanes) warp.times.warp_barrier = tick();
    };
  }
  if (d.operands().size() != 1 || d.operands()[0][0].name != "0") return {};
  d.instruction.flow = Flow::kBarrier;
  return [](Warp&, Mask) {};
}

Action shuffle(Decoder& d) {
  const std::string_view mode = d.take_any({"up", "down", "bfly", "idx"});
  if (!d.take("b32")) return {};
  needs_lanes(d, d.slot(4));
  return [mode = mode.at(0), to = d.slots(0), from = d.slot(1), by = d.slot(2), bounds = d.slot(3)](
             Warp& warp, Mask mask) {
    Lanes<uint32_t> values{};
    Lanes<uint32_t> found{};
    for_each_lane(mask, [&](int lane) {
      const int step = static_cast<int>(warp.registers[by][lane] % kLanes);
      const int segment = static_cast<int>((warp.registers[bounds][lane] >> 8) % kLanes);
      const int limit = (lane & segment) | (int(warp.registers[bounds][lane] % kLanes) & ~segment);
      const int other = mode == 'u'   ? lane - step
                        : mode == 'd' ? lane + step
                        : mode == 'b' ? lane ^ step
                                      : (lane & segment) | (step & ~segment);
      found[lane] = mode == 'u' ? other >= limit : other <= limit;
      const int source = found[lane] != 0 ? other : lane;
      if ((mask >> source & 1) == 0) throw Fault("shuffle from a lane that takes no part");
      values[lane] = warp.registers[from][source];
    });
    warp.write(to[0], mask, values);
    if (to.size() > 1) warp.write(to[1], mask, found);
  };
}

Action vote(Decoder& d) {
  const std::string_view mode = d.take_any({"ballot", "any", "all"});
  d.take_any({"b32", "pred"});
  const Slot members = d.slot(2);
  needs_lanes(d, members);
  const Mask flip = d.operands()[1][0].negated ? ~Mask{0} : 0;
  return [=, to = d.slot(0), from = d.slot(1)](Warp& warp, Mask mask) {
    const Mask yes = warp.where(from) ^ flip;
    Lanes<uint32_t> results = warp.read<Mask>(members);
    for (Mask& group : results) {
      const Mask votes = yes & group;
      group = mode == "ballot" ? votes : mode == "any" ? votes != 0 : votes == group;
    }
    warp.write(to, mask, results);
  };
}

// D = A·B + C, 16×8×16. Lane l holds, in rows l/4 and l/4 + 8, the pair of columns from 2(l%4) of
// C, and of A those and the pair 8 further on. It holds B as it would the upper rows of a
// transposed A.
Action multiply_matrices(Decoder& d) {
  const std::string_view type = d.take_any({"f16", "bf16"});
  if (type.empty() || d.operands().at(0).size() != 4 ||
      !(d.take("aligned") && d.take("m16n8k16") && d.take("row") && d.take("col") &&
        d.take("f32"))) {
    return {};
  }
  needs_lanes(d, d.constant(~Mask{0}));
  const HalfFormat format = type == "f16" ? HalfFormat::kFloat16 : HalfFormat::kBfloat16;
  return [format, to = d.slots(0), a = d.slots(1), b = d.slots(2), c = d.slots(3)](Warp& warp,
                                                                                   Mask mask) {
    MmaOperand left[16];
    MmaOperand right[kMmaColumns];
    MmaSums sums[16];
    const auto half = [&](Slot slot, int lane, int k) {
      return static_cast<uint16_t>(warp.registers[slot][lane] >> 16 * k);
    };
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = lane / 4;
      const int column = lane % 4 * 2;
      for (int k = 0; k < 8; ++k) {
        left[row + k / 2 % 2 * 8][column + k % 2 + k / 4 * 8] = half(a[k / 2], lane, k % 2);
      }
      for (int k = 0; k < 4; ++k) {
        right[row][column + k % 2 + k / 2 * 8] = half(b[k / 2], lane, k % 2);
        sums[row + k / 2 * 8][column + k % 2] = std::bit_cast<float>(warp.registers[c[k]][lane]);
      }
    }
    const TensorCore core(device().gpu, format, right);
    for (int row = 0; row < 16; ++row) core.accumulate(left[row], sums[row]);
    for (int k = 0; k < 4; ++k) {
      Lanes<float> results;
      for (int lane = 0; lane < kLanes; ++lane) {
        results[lane] = sums[lane / 4 + k / 2 * 8][lane % 4 * 2 + k % 2];
      }
      warp.write(to[k], mask, results);
    }
    warp.block->counts.tensor_macs += 16 * kMmaColumns * kMmaDepth;
  };
}

}  // namespace

Action decode_collective(Decoder& d) {
  if (!d.take("sync")) return {};
  if (d.is("bar") || d.is("barrier")) return barrier(d);
  if (d.is("shfl")) return shuffle(d);
  if (d.is("vote")) return vote(d);
  return d.is("mma") ? multiply_matrices(d) : Action();
}

}  // namespace simulator

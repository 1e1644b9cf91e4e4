// Loads, stores, asynchronous copies and ldmatrix.
#include <cstring>

#include "tests/simulator/decoder.h"

namespace simulator {
namespace {

// [register + offset]
class Address {
 public:
  Address(Decoder& d, std::size_t operand, Space space)
      : base_(d.slot(operand)),
        offset_(d.operands()[operand][0].offset),
        narrow_(space == Space::kShared || d.operands()[operand][0].register_bits == 32) {}

  Lanes<uint64_t> of(const Warp& warp) const {
    Lanes<uint64_t> addresses;
    if (narrow_) {
      const Lanes<uint32_t> base = warp.read<uint32_t>(base_);
      for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = uint32_t(base[lane] + offset_);
    } else {
      addresses = warp.read<uint64_t>(base_);
      for (uint64_t& address : addresses) address += offset_;
    }
    return addresses;
  }

 private:
  Slot base_;
  int64_t offset_;
  bool narrow_;
};

// Each element of a vector is a Stored in memory, and is extended to a Held in its register.
template <class Stored, class Held>
Action load(Decoder& d, Space space) {
  const Address address(d, 1, space);
  const std::vector<Slot> to = d.slots(0);
  const bool uniform = space == Space::kParam && d.operands()[1][0].register_bits == 0;
  return [=](Warp& warp, Mask mask) {
    Lanes<char*> from = warp.access(space, address.of(warp), uniform ? 1 : mask,
                                    to.size() * sizeof(Stored), Warp::Use::kRead);
    for (std::size_t k = 0; k < to.size(); ++k) {
      Lanes<Held> values{};
      for_each_lane(uniform ? 1 : mask, [&](int lane) {
        Stored value;
        std::memcpy(&value, from[lane] + k * sizeof value, sizeof value);
        values[lane] = static_cast<Held>(value);  // NOLINT(bugprone-signed-char-misuse)
      });
      if (uniform) values.fill(values[0]);
      warp.write(to[k], mask, values);
    }
  };
}

template <class Stored>
Action store(Decoder& d, Space space) {
  return [space, address = Address(d, 0, space), from = d.slots(1)](Warp& warp, Mask mask) {
    const Lanes<char*> to =
        warp.access(space, address.of(warp), mask, from.size() * sizeof(Stored), Warp::Use::kWrite);
    for (std::size_t k = 0; k < from.size(); ++k) {
      const Lanes<Stored> values = warp.read<Stored>(from[k]);
      for_each_lane(mask, [&](int lane) {
        std::memcpy(to[lane] + k * sizeof(Stored), &values[lane], sizeof(Stored));
      });
    }
  };
}

void ignore_cache_hints(Decoder& d) {
  while (!d.take_any({"nc", "ca", "cg", "cs", "L2::128B", "L1::no_allocate"}).empty()) {
  }
}

Action load_or_store(Decoder& d) {
  std::string type = d.take_type();
  const Space space = d.take_space();
  d.take_any({"v2", "v4"});
  ignore_cache_hints(d);
  if (space == Space::kParam) d.instruction.cost = 0;
  const auto decode = [&]<class T>(T) {
    if (d.is("st")) return store<T>(d, space);
    return d.operands().at(0)[0].register_bits == 64 ? load<T, uint64_t>(d, space)
                                                     : load<T, uint32_t>(d, space);
  };
  if (type.starts_with('f')) type[0] = 'b';
  if (type == "s8") return decode(std::int8_t{});
  return type == "u8" || type == "b8" ? decode(std::uint8_t{}) : with_integer(type, decode);
}

// cp.async [to], [from], size, and optionally how many of those bytes to read; the rest are zeros.
Action start_copy(Decoder& d) {
  ignore_cache_hints(d);
  if (d.take_space() != Space::kShared || !d.take("global")) return {};
  const Address to(d, 0, Space::kShared);
  const Address from(d, 1, Space::kGlobal);
  const int size = std::stoi(d.operands().at(2)[0].name);
  const Slot count = d.slot(d.operands().size() - 1);
  return [=](Warp& warp, Mask mask) {
    Mask reading = 0;
    for_each_lane(mask, [&](int lane) {
      const int bytes = static_cast<int>(warp.registers[count][lane]);
      if (bytes != 0 && bytes != size) throw Fault("a partial cp.async is not simulated");
      reading |= Mask{bytes != 0} << lane;
    });
    const Lanes<uint64_t> targets = to.of(warp);
    const Lanes<char*> sources =
        warp.access(Space::kGlobal, from.of(warp), reading, size, Warp::Use::kRead);
    warp.access(Space::kShared, targets, mask, size, Warp::Use::kStartCopy);
    for_each_lane(mask, [&](int lane) {
      AsyncCopy copy{lane, warp.committed_groups[lane], targets[lane], size, {}};
      if ((reading >> lane & 1) != 0) std::memcpy(copy.data.data(), sources[lane], size);
      warp.copies.push_back(copy);
    });
  };
}

Action async_copy(Decoder& d) {
  const auto commit = [](Warp& warp, Mask mask) {
    for_each_lane(mask, [&](int lane) { ++warp.committed_groups[lane]; });
  };
  if (d.take("commit_group")) return commit;
  if (d.take("wait_all")) {
    return [=](Warp& warp, Mask mask) {
      commit(warp, mask);
      warp.wait_for_copies(mask, 0);
    };
  }
  if (!d.take("wait_group")) return start_copy(d);
  return [pending = std::stoull(d.operands().at(0)[0].name)](Warp& warp, Mask mask) {
    warp.wait_for_copies(mask, pending);
  };
}

// Lanes 8k to 8k + 7 give the rows of matrix k. Lane l gets elements 2(l%4) and 2(l%4) + 1 of row
// l/4, or with .trans of that column.
Action load_matrices(Decoder& d) {
  const bool transposed = d.take("trans");
  d.take_any({"x1", "x2", "x4"});
  if (!(d.take("sync") && d.take("aligned") && d.take("m8n8") && d.take("b16")) ||
      d.take_space() != Space::kShared) {
    return {};
  }
  d.instruction.flow = Flow::kCollective;
  d.instruction.members = d.constant(~Mask{0});
  return [=, address = Address(d, 1, Space::kShared), to = d.slots(0)](Warp& warp, Mask mask) {
    const Mask addressing = Mask((uint64_t{1} << 8 * to.size()) - 1);
    const Lanes<char*> rows =
        warp.access(Space::kShared, address.of(warp), addressing, 16, Warp::Use::kRead);
    for (std::size_t k = 0; k < to.size(); ++k) {
      uint16_t matrix[8][8];
      for (int row = 0; row < 8; ++row) std::memcpy(matrix[row], rows[8 * k + row], 16);
      const auto at = [&](int i, int j) { return transposed ? matrix[j][i] : matrix[i][j]; };
      Lanes<uint32_t> pairs;
      for (int lane = 0; lane < kLanes; ++lane) {
        pairs[lane] = at(lane / 4, lane % 4 * 2) | uint32_t{at(lane / 4, lane % 4 * 2 + 1)} << 16;
      }
      warp.write(to[k], mask, pairs);
    }
  };
}

}  // namespace

Action decode_memory(Decoder& d) {
  if (d.is("ld") || d.is("st")) return load_or_store(d);
  if (d.is("cp") && d.take("async")) return async_copy(d);
  return d.is("ldmatrix") ? load_matrices(d) : Action();
}

}  // namespace simulator

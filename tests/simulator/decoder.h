// What the files under instructions/ use to turn a statement into an action.
#pragma once

#include <unordered_map>

#include "tests/simulator/program.h"

namespace simulator {

class Decoder {
 public:
  Decoder(const Entry& entry, bool contracts);
  Program finish();

  bool is(std::string_view opcode) const { return statement_->opcode == opcode; }
  const std::vector<Operand>& operands() const { return statement_->operands; }
  // Whether the statement has this modifier. One that nothing takes makes the instruction unknown.
  bool take(std::string_view modifier);
  // The first of these that it has, or "".
  std::string_view take_any(std::initializer_list<std::string_view> modifiers);
  // The last modifier that is left.
  std::string take_type();
  Space take_space();

  Slot slot(const Term& term);
  Slot slot(std::size_t operand) { return slot(operands().at(operand).at(0)); }
  std::vector<Slot> slots(std::size_t operand);
  Slot constant(uint64_t bits);
  Slot temporary();

  // Operand 0 becomes f(operands 1, 2, ...), lane by lane, and those are read as Sources.
  template <class... Sources, class F>
  Action map(F f) {
    std::array<Slot, sizeof...(Sources)> sources;
    if (operands().size() != 1 + sources.size()) return {};
    for (std::size_t k = 0; k < sources.size(); ++k) {
      if (operands()[k].size() > 1 || operands()[1 + k][0].negated) return {};
      sources[k] = slot(1 + k);
    }
    return std::apply([&](auto... from) { return map_slots<Sources...>(f, slot(0), from...); },
                      sources);
  }
  template <class... Sources, class F, class... Slots>
  static Action map_slots(F f, Slot to, Slots... from) {
    return [=](Warp& warp, Mask mask) {
      [&](const Lanes<Sources>&... values) {
        Lanes<decltype(f(values[0]...))> results;
        for (int lane = 0; lane < kLanes; ++lane) results[lane] = f(values[lane]...);
        warp.write(to, mask, results);
      }(warp.read<Sources>(from)...);
    };
  }

  // A product that a later sum may fuse with, if contraction is on and nothing else writes `name`.
  struct Product {
    Slot left;
    Slot right;
    bool negated = false;
  };
  bool may_contract(const std::string& name) const { return contracts_ && writes_.at(name) == 1; }
  std::unordered_map<std::string, Product> products;

  Instruction instruction;  // the one being decoded

 private:
  void place_variables();
  void decode_statement();

  const Entry& entry_;
  const bool contracts_;
  Program program_;
  const Statement* statement_ = nullptr;
  std::vector<std::string> modifiers_;
  std::unordered_map<std::string, Slot> slots_;
  std::unordered_map<uint64_t, Slot> constants_;
  std::unordered_map<std::string, uint64_t> addresses_;
  std::unordered_map<std::string, int> writes_;
};

// One for each file under instructions/. Each gives no action for a statement that is not its own.
Action decode_move(Decoder& decoder);
Action decode_float(Decoder& decoder);
Action decode_integer(Decoder& decoder);
Action decode_memory(Decoder& decoder);
Action decode_collective(Decoder& decoder);

// Calls body(T{}) for an integer type's name; gives no action for another. .b types are unsigned.
template <class F>
Action with_integer(std::string_view type, const F& body) {
  if (type == "s16") return body(std::int16_t{});
  if (type == "s32") return body(std::int32_t{});
  if (type == "s64") return body(std::int64_t{});
  if (type == "u16" || type == "b16") return body(uint16_t{});
  if (type == "u32" || type == "b32") return body(uint32_t{});
  if (type == "u64" || type == "b64") return body(uint64_t{});
  return {};
}

template <class F>
Action with_float(std::string_view type, const F& body) {
  if (type == "f32") return body(float{});
  if (type == "f64") return body(double{});
  return {};
}

template <class F>
Action with_number(std::string_view type, const F& body) {
  return type.starts_with('f') ? with_float(type, body) : with_integer(type, body);
}

// Runs `action` in the rounding mode of .rz, .rm or .rp, or as it is for any other.
Action with_rounding(std::string_view mode, Action action);

}  // namespace simulator

#include "tests/simulator/decoder.h"

#include <algorithm>
#include <cfenv>

namespace simulator {

Decoder::Decoder(const Entry& entry, bool contracts) : entry_(entry), contracts_(contracts) {
  program_.max_threads = entry.max_threads;
  program_.min_blocks = entry.min_blocks;
  for (const Statement& statement : entry.statements) {
    if (statement.operands.empty() || statement.opcode == "st") continue;
    // A guarded write keeps an earlier value in some lanes.
    for (const Term& term : statement.operands[0]) writes_[term.name] += statement.guard ? 2 : 1;
  }
  place_variables();
}

void Decoder::place_variables() {
  // Shared arrays lie far apart, so that an overrun of one does not land in the next.
  constexpr uint64_t kGap = 4096;
  const auto is_used = [&](const Variable& variable) {
    return std::ranges::any_of(entry_.statements, [&](const Statement& statement) {
      return statement.text.find(variable.name) != std::string_view::npos;
    });
  };
  uint64_t parameters = 0;
  uint64_t shared = kGap;
  for (const Variable& variable : entry_.variables) {
    const auto place = [&](uint64_t& end) {
      const uint64_t offset = (end + variable.alignment - 1) & ~(variable.alignment - 1);
      end = offset + variable.bytes;
      return Placed{addresses_[variable.name] = offset, uint64_t(variable.bytes)};
    };
    if (variable.space == "param") program_.parameters.push_back(place(parameters));
    if (variable.space == "local") place(program_.local_bytes);
    if (variable.space == "shared" && variable.bytes > 0 && is_used(variable)) {
      program_.shared_arrays.push_back(place(shared));
      shared += kGap;
    }
  }
  program_.dynamic_shared_offset = shared / 128 * 128;
  for (const Variable& variable : entry_.variables) {
    if (variable.bytes == 0) addresses_[variable.name] = program_.dynamic_shared_offset;
  }
}

Program Decoder::finish() {
  for (const Statement& statement : entry_.statements) {
    statement_ = &statement;
    modifiers_ = statement.modifiers;
    instruction = {};
    instruction.text = statement.text;
    decode_statement();
    program_.code.push_back(std::move(instruction));
  }
  program_.code.emplace_back().flow = Flow::kExit;
  rank_instructions(program_.code);
  return std::move(program_);
}

void Decoder::decode_statement() {
  if (statement_->guard) {
    instruction.guard = slot(*statement_->guard);
    instruction.guard_negated = statement_->guard->negated;
  }
  if (is("bra")) {
    take("uni");
    const auto label = std::ranges::find(entry_.labels, operands().at(0)[0].name,
                                         &std::pair<std::string, int>::first);
    if (label == entry_.labels.end()) throw Fault("no label for " + std::string(statement_->text));
    instruction.flow = Flow::kBranch;
    instruction.target = label->second;
  } else if (is("ret") || is("exit")) {
    instruction.flow = Flow::kExit;
  } else {
    for (const auto family :
         {decode_move, decode_float, decode_integer, decode_memory, decode_collective}) {
      modifiers_ = statement_->modifiers;
      instruction.run = family(*this);
      if (instruction.run) break;
    }
  }
  if (!modifiers_.empty() || (instruction.flow == Flow::kNext && !instruction.run)) {
    throw Fault("unknown instruction: " + std::string(statement_->text));
  }
}

bool Decoder::take(std::string_view modifier) { return std::erase(modifiers_, modifier) > 0; }

std::string_view Decoder::take_any(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (take(modifier)) return modifier;
  }
  return "";
}

std::string Decoder::take_type() {
  if (modifiers_.empty()) return "";
  std::string type = std::move(modifiers_.back());
  modifiers_.pop_back();
  return type;
}

Space Decoder::take_space() {
  if (take("shared") || take("shared::cta")) return Space::kShared;
  if (take("global")) return Space::kGlobal;
  if (take("local")) return Space::kLocal;
  return take("param") ? Space::kParam : Space::kGeneric;
}

Slot Decoder::slot(const Term& term) {
  const std::string& name = term.name;
  if (name.starts_with("0f") || name.starts_with("0F") || name.starts_with("0d")) {
    return constant(std::stoull(name.substr(2), nullptr, 16));
  }
  if (std::isdigit(name.at(name[0] == '-' ? 1 : 0)) != 0 && name.find('.') == std::string::npos) {
    return constant(std::stoull(name, nullptr, 0));
  }
  if (name == "_") return temporary();
  if (const auto found = addresses_.find(name); found != addresses_.end()) {
    return constant(found->second);
  }
  const auto [place, is_new] = slots_.try_emplace(name, program_.slots);
  if (is_new) program_.slots += term.register_bits == 64 ? 2 : 1;
  if (is_new && term.register_bits == 0) {
    program_.special_registers.emplace_back(place->second, name);
  }
  return place->second;
}

std::vector<Slot> Decoder::slots(std::size_t operand) {
  std::vector<Slot> found;
  for (const Term& term : operands().at(operand)) found.push_back(slot(term));
  return found;
}

Slot Decoder::constant(uint64_t bits) {
  const auto [place, is_new] = constants_.try_emplace(bits, program_.slots);
  if (is_new) program_.constants.emplace_back(temporary(), bits);
  return place->second;
}

Slot Decoder::temporary() { return (program_.slots += 2) - 2; }

Action with_rounding(std::string_view mode, Action action) {
  if (!action || (mode != "rz" && mode != "rm" && mode != "rp")) return action;
  const int direction = mode == "rz" ? FE_TOWARDZERO : mode == "rm" ? FE_DOWNWARD : FE_UPWARD;
  // The compiler cannot see into `action`, and so cannot move its arithmetic out of the mode.
  return [direction, action = std::move(action)](Warp& warp, Mask mask) {
    std::fesetround(direction);
    action(warp, mask);
    std::fesetround(FE_TONEAREST);
  };
}

Program decode(const Entry& entry, bool contracts) { return Decoder(entry, contracts).finish(); }

}  // namespace simulator

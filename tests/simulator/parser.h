// PTX text to statements. It knows the syntax, and no instruction's meaning.
#pragma once

#include <optional>
#include <string_view>

#include "tests/simulator/device.h"

namespace simulator {

// A register, a number, a variable or a label; in an address, with an offset.
struct Term {
  std::string name;  // a nested scope's registers and labels get a suffix that makes them unique
  int register_bits = 0;  // 0 if it is not a declared register
  int64_t offset = 0;
  bool negated = false;
};

// One term, or the several of {a, b} or a|b.
using Operand = std::vector<Term>;

struct Statement {
  std::optional<Term> guard;
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
  std::string_view text;
};

struct Variable {
  std::string space;
  std::string name;
  int64_t alignment = 1;
  int64_t bytes = 0;  // 0 for dynamic shared memory
};

struct Entry {
  std::vector<Variable> variables;  // the parameters in order, then its own and the module's
  std::vector<Statement> statements;
  std::vector<std::pair<std::string, int>> labels;
  int max_threads = 1024;
  int min_blocks = 0;  // to a multiprocessor
};

// The result points into `module`.
Entry parse_entry(std::string_view module, const std::string& name);

}  // namespace simulator

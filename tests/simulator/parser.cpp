#include "tests/simulator/parser.h"

#include <cctype>
#include <map>

namespace simulator {
namespace {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { next(); }

  std::string_view peek() const { return token_; }

  // A word, or one character of punctuation.
  std::string_view next() {
    skip_blanks_and_comments();
    std::size_t length = 0;
    if (rest_.starts_with('"')) length = rest_.find('"', 1) + 1;
    while (length < rest_.size() && word_step(length) > 0) length += word_step(length);
    const std::string_view taken = token_;
    token_ = rest_.substr(0, std::max<std::size_t>(length, 1));
    rest_.remove_prefix(token_.size());
    return taken;
  }
  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }
  void expect(std::string_view token) {
    if (!accept(token)) {
      throw Fault("cannot parse PTX: expected " + std::string(token) + " before " +
                  std::string(token_) + std::string(rest_.substr(0, 60)));
    }
  }
  int64_t number() { return std::stoll(std::string(next()), nullptr, 0); }

 private:
  // "::" belongs to a modifier such as .shared::cta, and a single ':' ends a label.
  std::size_t word_step(std::size_t at) const {
    if (rest_.substr(at).starts_with("::")) return 2;
    const bool in_word = std::isalnum(rest_[at]) != 0 ||
                         std::string_view("_$%.-").find(rest_[at]) != std::string_view::npos;
    return in_word ? 1 : 0;
  }
  void skip_blanks_and_comments() {
    while (!rest_.empty() && (std::isspace(rest_[0]) != 0 || rest_.starts_with("//"))) {
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
  }

  std::string_view rest_;
  std::string_view token_;
};

// Of a type such as .b32, .f16x2 or .pred.
int bits_of(std::string_view type) {
  if (type == ".pred") return 1;
  const int bits = std::stoi(std::string(type.substr(type.find_first_of("123456789"))));
  return type.ends_with("x2") ? 2 * bits : bits;
}

// .shared .align 8 .b8 name[32], or .param .u64 .ptr .align 1 name
Variable parse_variable(Tokens& tokens) {
  Variable variable;
  tokens.accept(".extern");
  variable.space = tokens.next().substr(1);
  const int64_t alignment = tokens.accept(".align") ? tokens.number() : 0;
  variable.bytes = bits_of(tokens.next()) / 8;
  variable.alignment = std::max(alignment, variable.bytes);
  while (tokens.peek().starts_with('.')) {
    if (tokens.next() == ".align") tokens.next();  // of what a pointer points to
  }
  variable.name = tokens.next();
  while (tokens.accept("[")) {
    variable.bytes *= tokens.peek() == "]" ? 0 : tokens.number();
    tokens.expect("]");
  }
  return variable;
}

class EntryParser {
 public:
  explicit EntryParser(std::string_view from_parameters) : tokens_(from_parameters) {}

  Entry parse() {
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      entry_.variables.push_back(parse_variable(tokens_));
      tokens_.accept(",");
    }
    while (tokens_.peek() != "{") parse_launch_bound();
    parse_scope("");
    return std::move(entry_);
  }

 private:
  // The widths of a scope's registers, %r<9> under "%r", and 0 for its labels.
  using Names = std::map<std::string, int, std::less<>>;

  void parse_launch_bound() {
    if (tokens_.accept(".minnctapersm")) {
      entry_.min_blocks = static_cast<int>(tokens_.number());
      return;
    }
    tokens_.expect(".maxntid");
    entry_.max_threads = static_cast<int>(tokens_.number());
    while (tokens_.accept(",")) entry_.max_threads *= static_cast<int>(tokens_.number());
  }

  // Inline assembly opens scopes of its own, and so repeats its names.
  void parse_scope(const std::string& suffix) {
    const std::size_t first = entry_.statements.size();
    Names names;
    tokens_.expect("{");
    while (!tokens_.accept("}")) {
      if (tokens_.peek() == "{") {
        parse_scope(std::to_string(++scopes_).insert(0, 1, '#'));
      } else if (tokens_.accept(".reg")) {
        parse_registers(names);
      } else if (tokens_.accept(".pragma")) {
        tokens_.next();
        tokens_.expect(";");
      } else if (tokens_.peek().starts_with('.')) {
        entry_.variables.push_back(parse_variable(tokens_));
        tokens_.expect(";");
      } else {
        parse_label_or_statement(names, suffix);
      }
    }
    for (std::size_t k = first; !names.empty() && k < entry_.statements.size(); ++k) {
      Statement& statement = entry_.statements[k];
      if (statement.guard) resolve(*statement.guard, names, suffix);
      for (Operand& operand : statement.operands) {
        for (Term& term : operand) resolve(term, names, suffix);
      }
    }
  }

  static void resolve(Term& term, const Names& names, const std::string& suffix) {
    const std::string_view stem(term.name.data(), term.name.find_last_not_of("0123456789") + 1);
    auto found = names.find(term.name);
    if (found == names.end()) found = names.find(stem);
    if (found == names.end()) return;
    term.name += suffix;
    term.register_bits = found->second;
  }

  void parse_registers(Names& names) {
    const int bits = bits_of(tokens_.next());
    do {
      names.emplace(tokens_.next(), bits);
      if (tokens_.accept("<")) {
        tokens_.next();
        tokens_.expect(">");
      }
    } while (tokens_.accept(","));
    tokens_.expect(";");
  }

  void parse_label_or_statement(Names& names, const std::string& suffix) {
    const auto* const start = tokens_.peek().begin();
    Statement statement;
    if (tokens_.accept("@")) statement.guard = parse_term();
    const std::string word(tokens_.next());
    if (tokens_.accept(":")) {
      names.emplace(word, 0);
      entry_.labels.emplace_back(word + suffix, entry_.statements.size());
      return;
    }
    statement.opcode = word.substr(0, word.find('.'));
    for (std::size_t dot = word.find('.'); dot != std::string::npos;) {
      const std::size_t begin = dot + 1;
      dot = word.find('.', begin);
      statement.modifiers.push_back(word.substr(begin, dot - begin));
    }
    if (tokens_.peek() != ";") {
      do {
        statement.operands.push_back(parse_operand());
      } while (tokens_.accept(","));
    }
    statement.text = {start, tokens_.peek().begin()};
    tokens_.expect(";");
    entry_.statements.push_back(std::move(statement));
  }

  Operand parse_operand() {
    const bool is_vector = tokens_.accept("{");
    Operand operand;
    do {
      operand.push_back(parse_term());
    } while (tokens_.accept(is_vector ? "," : "|"));
    if (is_vector) tokens_.expect("}");
    return operand;
  }

  Term parse_term() {
    const bool is_address = tokens_.accept("[");
    Term term;
    term.negated = tokens_.accept("!");
    term.name = tokens_.next();
    while (tokens_.accept("+")) term.offset += tokens_.number();
    if (is_address) tokens_.expect("]");
    return term;
  }

  Tokens tokens_;
  Entry entry_;
  int scopes_ = 0;
};

}  // namespace

Entry parse_entry(std::string_view module, const std::string& name) {
  const std::string heading = ".entry " + name;
  const std::size_t start = module.find(heading + "(");
  if (start == std::string_view::npos) throw Fault("the PTX has no kernel " + name);
  Entry entry = EntryParser(module.substr(start + heading.size())).parse();

  // Shared arrays that several kernels use stand before the first.
  const std::string_view preamble = module.substr(0, module.find(".entry "));
  for (std::size_t at = 0; (at = preamble.find(".shared ", at)) != std::string_view::npos; ++at) {
    Tokens tokens(preamble.substr(at));
    entry.variables.push_back(parse_variable(tokens));
  }
  return entry;
}

}  // namespace simulator

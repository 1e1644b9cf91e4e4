// An order of the instructions in which every forward branch goes down and each loop is one
// stretch. Lanes that are behind in it catch up with the rest before those go on.
#include <algorithm>
#include <numeric>

#include "tests/simulator/program.h"

namespace simulator {
namespace {

using Nodes = std::vector<int>;

// Tarjan's algorithm, applied again inside each loop with the loop's head left out.
class Ordering {
 public:
  explicit Ordering(std::vector<Nodes> successors)
      : successors_(std::move(successors)), number_(successors_.size()) {}

  Nodes find() {
    Nodes all(successors_.size());
    std::iota(all.begin(), all.end(), 0);
    append_backwards(all);
    return {backwards_.rbegin(), backwards_.rend()};
  }

 private:
  static constexpr int kUnseen = 0;
  static constexpr int kDone = INT32_MAX;

  void append_backwards(const Nodes& nodes) {
    for (const int node : nodes) number_[node] = kUnseen;
    for (const int node : nodes) {
      if (number_[node] == kUnseen) visit(node);
    }
  }

  // Returns the lowest number that `node` reaches among those still on the stack.
  int visit(int node) {
    int lowest = number_[node] = ++visits_;
    stack_.push_back(node);
    for (const int next : successors_[node]) {
      lowest = std::min(lowest, number_[next] == kUnseen ? visit(next) : number_[next]);
    }
    if (lowest < number_[node]) return lowest;
    const auto head = std::find(stack_.begin(), stack_.end(), node);
    const Nodes loop(head + 1, stack_.end());
    stack_.erase(head, stack_.end());
    number_[node] = kDone;
    append_backwards(loop);
    backwards_.push_back(node);
    return kDone;
  }

  std::vector<Nodes> successors_;
  Nodes number_;
  Nodes stack_;
  Nodes backwards_;
  int visits_ = 0;
};

}  // namespace

void rank_instructions(std::vector<Instruction>& code) {
  const int size = static_cast<int>(code.size());
  Nodes starts{0, size};  // of basic blocks, and the end
  for (int pc = 0; pc < size; ++pc) {
    if (code[pc].flow == Flow::kBranch) starts.push_back(code[pc].target);
    if (code[pc].flow == Flow::kBranch || code[pc].flow == Flow::kExit) starts.push_back(pc + 1);
  }
  std::sort(starts.begin(), starts.end());
  starts.erase(std::unique(starts.begin(), starts.end()), starts.end());

  std::vector<Nodes> successors(starts.size() - 1);
  for (int block = 0; block < std::ssize(successors); ++block) {
    const Instruction& last = code[starts[block + 1] - 1];
    if (last.flow == Flow::kBranch) {
      successors[block].push_back(std::ranges::lower_bound(starts, last.target) - starts.begin());
    }
    if (last.guard || (last.flow != Flow::kBranch && last.flow != Flow::kExit)) {
      successors[block].push_back(block + 1);
    }
  }
  int rank = 0;
  for (const int block : Ordering(std::move(successors)).find()) {
    for (int pc = starts[block]; pc < starts[block + 1]; ++pc) code[pc].rank = rank++;
  }
}

}  // namespace simulator

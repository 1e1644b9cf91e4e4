// Every entry's pull, left by the thread that has its row for the one that has its column.
#pragma once

#include "kernels/cpu/pair_tile.h"

namespace lf::inline LF_TARGET {

template <class T>
class HandedPulls {
 public:
  HandedPulls() = default;
  HandedPulls(Context& context, const PairProblem<T>& problem, int64_t parts)
      : pitch_(round_up(problem.m, 64 / sizeof(T))),
        parts_(parts),
        pulls_(allocate<T>(context, problem.n * pitch_)),
        marks_(allocate<unsigned>(context, problem.n * pitch_ / kLanes)),
        sums_(allocate<T>(context, parts * 2 * pitch_)),
        x_norms_(allocate<double>(context, problem.n)),
        y_norms_(allocate<double>(context, problem.m)) {}

  bool used() const { return pulls_ != nullptr; }

  // For the engine of one part's rows. It hands on the norms of that part's `columns`.
  HandedPulls of_rows(int64_t part, int64_t first, Range columns) const {
    HandedPulls out = from(first * pitch_, part * 2 * pitch_);
    out.x_norms_ += first;
    out.columns_ = columns;
    return out;
  }
  // `first` is a multiple of the lanes.
  HandedPulls of_columns(int64_t first) const {
    HandedPulls out = from(first, first);
    out.y_norms_ += first;
    return out;
  }

  void put_norms(const PairOperands<T>& operands) const {
    std::copy_n(operands.x.norm, operands.x.count, x_norms_);
    std::copy(operands.y.norm + columns_.begin, operands.y.norm + columns_.end,
              y_norms_ + columns_.begin);
  }
  KnownNorms norms() const { return {x_norms_, y_norms_}; }

  // One part's sums for the columns, cleared.
  LineSums<T> sums() const {
    std::memset(sums_, 0, 2 * pitch_ * sizeof(T));
    return {sums_, sums_ + pitch_, 1};
  }
  void add_sums(const LineSums<T>& to, int64_t columns) const {
    for (int64_t part = 0; part < parts_; ++part) {
      const T* own = sums_ + part * 2 * pitch_;
      for (int64_t j = 0; j < columns; ++j) {
        to.angular[j] += own[j];
        to.radial[j] += own[pitch_ + j];
      }
    }
  }

  void put(const Tile<T>& tile, int64_t i) const {
    for (int64_t j = 0, at = start(tile, i); j < tile.columns; j += kLanes, at += kLanes) {
      Vec<T>::load(tile.row(i) + j).store(pulls_ + at);
      marks_[at / kLanes] = tile.redone[j / kLanes] | tile.flipped[j / kLanes] << kLanes;
    }
  }

  // Returns whether any entry was redone.
  bool take(Tile<T>& tile, int64_t i) const {
    unsigned any = 0;
    for (int64_t j = 0, at = start(tile, i); j < tile.columns; j += kLanes, at += kLanes) {
      Vec<T>::load(pulls_ + at).store(tile.row(i) + j);
      any |= tile.redone[j / kLanes] = marks_[at / kLanes] & ((1U << kLanes) - 1);
      tile.flipped[j / kLanes] = marks_[at / kLanes] >> kLanes;
    }
    return any != 0;
  }

 private:
  static constexpr int kLanes = Vec<T>::kLanes;

  int64_t start(const Tile<T>& tile, int64_t i) const {
    return tile.x_line(i) * pitch_ + tile.first_column;
  }

  HandedPulls from(int64_t entry, int64_t sum) const {
    HandedPulls out = *this;
    out.pulls_ += entry;
    out.marks_ += entry / kLanes;
    out.sums_ += sum;
    return out;
  }

  int64_t pitch_ = 0;
  int64_t parts_ = 0;
  T* pulls_ = nullptr;
  unsigned* marks_ = nullptr;  // for each vector: the lanes redone, then those flipped
  T* sums_ = nullptr;          // (parts, angular and radial, pitch)
  double* x_norms_ = nullptr;
  double* y_norms_ = nullptr;
  Range columns_ = {};
};

}  // namespace lf::inline LF_TARGET

// The k smallest (key, index) pairs seen so far, as a binary heap with the worst on top.
#pragma once

#include "kernels/api/indexing.h"

namespace lf::inline LF_TARGET {

template <class T>
struct Candidate {
  T key;
  int64_t index;

  LF_FN bool operator<(const Candidate& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

template <class T>
struct Heap {
  Candidate<T>* items;
  int64_t& size;
  int64_t capacity;

  LF_FN bool full() const { return size == capacity; }
  // No larger key can enter.
  LF_FN T bound() const { return full() ? items[0].key : T(INFINITY); }

  LF_FN void offer(const Candidate<T>& candidate) const {
    if (full()) {
      if (candidate < items[0]) replace_top(candidate);
      return;
    }
    int64_t at = size++;
    for (; at > 0 && items[(at - 1) / 2] < candidate; at = (at - 1) / 2) {
      items[at] = items[(at - 1) / 2];
    }
    items[at] = candidate;
  }

  LF_FN Candidate<T> pop_worst() const {
    const Candidate<T> worst = items[0];
    --size;
    replace_top(items[size]);
    return worst;
  }

 private:
  LF_FN void replace_top(const Candidate<T> candidate) const {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
      if (child + 1 < size && items[child] < items[child + 1]) ++child;
      if (!(candidate < items[child])) break;
      items[at] = items[child];
    }
    items[at] = candidate;
  }
};

}  // namespace lf::inline LF_TARGET

// InfoNCE's work on the tiles: folding rows and columns into softmaxes, and each entry's gradient.
#pragma once

#include "kernels/drivers/pair/engine.h"

namespace lf::inline LF_TARGET {

// Which entries match, and which leave the softmax.
struct Matching {
  IdKeys matches;
  IdKeys exclude;
  bool by_positives;  // or else a row has one match at most, at its target or on the diagonal

  template <class T>
  Matching(const PairProblem<T>& problem, const InfoNceOptions<T>& options)
      : matches{options.target ? PairIds{.x = options.target} : options.positives, problem.n,
                problem.m},
        exclude{options.exclude, problem.n, problem.m},
        by_positives(options.positives.x != nullptr) {}

  template <class Id>
  struct Key {
    Id match;
    Id exclude;
  };
  template <class At>
  LF_DEVICE_FN auto row(int64_t batch, const At& at) const {
    return Key<decltype(at.id(nullptr))>{matches.row(batch, at), exclude.row(batch, at)};
  }
  template <class At>
  LF_DEVICE_FN auto column(int64_t batch, const At& at) const {
    return Key<decltype(at.id(nullptr))>{matches.column(batch, at), exclude.column(batch, at)};
  }

  LF_FN bool excludes() const { return exclude.ids.x != nullptr; }
  // Gives the excluded entries this value.
  template <class Tile>
  LF_DEVICE_FN void overwrite_excluded(Tile& tile, double value) const {
    if (!excludes()) return;
    tile.map(*this, [excluded = typename Tile::Number(value),
                     keeps_match = !by_positives](const auto& entry) {
      const auto kept = where(entry.row.match == entry.column.match, entry.value, excluded);
      return where(entry.row.exclude == entry.column.exclude, keeps_match ? kept : excluded,
                   entry.value);
    });
  }

  // Whether a line is sure to hold no match, and nothing to skip.
  template <class Line>
  LF_DEVICE_FN bool is_plain(int64_t batch, const Line& line) const {
    if (by_positives || excludes() || line.padded) return false;
    const auto holds_match = line.at.map_index([&](int64_t index) {
      const int64_t match = matches.ids.x ? matches.ids.x[batch * matches.n + index] : index;
      return int{match >= line.first && match < line.first + line.size};
    });
    return !line.any(holds_match > 0);
  }
};

// The running softmaxes of one direction: (splits, batch, rows).
template <class T>
struct SplitSoftmins {
  Planes<Softmin, T> states;
  int64_t splits;
  int64_t rows;
  int64_t total_rows;

  template <class Line, class N>
  LF_DEVICE_FN void add(int64_t batch, const Line& line, const N& sharpness, bool is_plain) const {
    const int64_t first = line.split * total_rows + batch * rows;
    Softmin<N> state = states.get(first, line.at);
    N lowest(kSkipped);
    line.for_each([&](const N& value, auto&&...) { lowest = minimum(lowest, value); });
    const N nearest = state.nearest_with(line.min(lowest));
    if (line.any(nearest < state.nearest)) state.rebase(nearest, sharpness);
    state.nearest = nearest;

    // From zero, so that no long chain of small terms meets the running sums.
    Softmin<N> own{0, 0, 0, 0, 0, 0, 0, 0};
    const auto excess_of = ExcessOver<N>::of(nearest);
    const auto sum = [&](const N& part) { return line.sum(part); };
    if (is_plain) {
      line.for_each(excess_of, [&](const N&, const N& excess, auto&&...) {
        own.add_other(excess, sharpness);
      });
      state.add_others(own, sum);
      state.count = state.count + N(line.size);
    } else {
      line.for_each(excess_of, [&](const N& value, const N& excess, auto row, auto column) {
        own.add(excess, sharpness, value == N(kSkipped), row == column);
      });
      state.add_all(own, sum);
    }
    if (line.leads()) states.set(first, line.at, state);
  }

  template <class At, class Group>
  LF_DEVICE_FN auto merged(const At& at, const Group& group, T sharpness) const {
    using N = decltype(at.load(states.data));
    const auto for_each_split = [&](const auto& body) {
      for (int64_t split = group.first; split < splits; split += group.step)
        body(states.get(split * total_rows, at));
    };
    N nearest(kSkipped);
    for_each_split([&](const Softmin<N>& part) { nearest = part.nearest_with(nearest); });
    Softmin<N> all{group.min(nearest), 0, 0, 0, 0, 0, 0, 0};
    Softmin<N> own = all;
    for_each_split([&](Softmin<N> part) {
      part.rebase(all.nearest, sharpness);
      own.add_all(part, [](const N& sum) { return sum; });
    });
    all.add_all(own, [&](const N& sum) { return group.sum(sum); });
    return all;
  }
};

template <class T>
struct SoftminEpilogue {
  using Measure = Gaps;
  Matching matching;
  Scalar<T> temperature;
  SplitSoftmins<T> rows;
  SplitSoftmins<T> columns;  // with no splits unless the loss is symmetric

  template <class Tile>
  LF_DEVICE_FN void operator()(Tile& tile) const {
    using N = typename Tile::Number;
    const Curvature<T> curv = tile.curv;
    const N sharpness = curv.inverse_root / positive_value(temperature);
    tile.map(NoKeys{},
             [=](const auto& entry) { return nan_if_infinite(curv.expm1_dist(entry.value)); });
    matching.overwrite_excluded(tile, kSkipped);
    tile.for_each_row(matching.matches, [&](const auto& line) {
      rows.add(tile.batch, line, sharpness, matching.is_plain(tile.batch, line));
    });
    if (columns.splits == 0) return;
    tile.for_each_column(matching.matches, [&](const auto& line) {
      columns.add(tile.batch, line, sharpness, matching.is_plain(tile.batch, line));
    });
  }
};

template <class T, bool Symmetric>
struct SoftmaxWeights {
  static constexpr PairValue kValue = PairValue::kDistance;
  Matching matching;
  Scalar<T> temperature;
  Scalar<T> curv;
  Planes<SoftmaxSlope, T> rows;
  Planes<SoftmaxSlope, T> columns;

  template <class Id, class Slope>
  struct Key {
    Id id;
    Slope slope;
    T sharpness;  // in a row's key only
  };
  template <class At>
  LF_DEVICE_FN auto row(int64_t batch, const At& at) const {
    const auto id = matching.matches.row(batch, at);
    const auto slope = rows.get(batch * matching.matches.n, at);
    const T sharpness = 1 / (positive_value(temperature) * sqrt(positive_value(curv)));
    return Key<std::decay_t<decltype(id)>, std::decay_t<decltype(slope)>>{id, slope, sharpness};
  }
  template <class At>
  LF_DEVICE_FN auto column(int64_t batch, const At& at) const {
    using Id = decltype(matching.matches.column(batch, at));
    if constexpr (Symmetric) {
      return Key<Id, decltype(columns.get(0, at))>{matching.matches.column(batch, at),
                                                   columns.get(batch * matching.matches.m, at), 0};
    } else {
      return Key<Id, NoKey>{matching.matches.column(batch, at), {}, 0};
    }
  }

  // An entry at distance 0 has no gradient.
  template <class Tile>
  LF_DEVICE_FN void mask(Tile& tile) const {
    matching.overwrite_excluded(tile, 0);
  }
  template <class Entry, class N>
  LF_DEVICE_FN auto stage(const Entry& entry, const N& expm1_dist) const {
    Terms<N, 1 + Symmetric> excesses{{entry.row.slope.excess(expm1_dist)}};
    if constexpr (Symmetric) excesses.term[1] = entry.column.slope.excess(expm1_dist);
    return excesses;
  }
  template <class Entry, class N, int Count>
  LF_DEVICE_FN N weight(const Entry& entry, const Terms<N, Count>& excesses) const {
    const auto match = entry.row.id == entry.column.id;
    const N sharpness = entry.row.sharpness;
    N sum = entry.row.slope.at(excesses[0], sharpness, match);
    if constexpr (Symmetric) sum = sum + entry.column.slope.at(excesses[1], sharpness, match);
    return sum;
  }
};

}  // namespace lf::inline LF_TARGET

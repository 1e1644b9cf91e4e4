// The flow and motion kernels on the CPU: a team is the lanes of a register.
#include "kernels/cpu/halves.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/vec_math.h"
#include "kernels/flow/driver.h"

namespace lf::inline LF_TARGET {
namespace {

// 16-bit values reach double, and leave it, through the lower half of a register of floats.
#if defined(__AVX512F__)
Vec<double> widen_lower(Vec<float> value) {
  __m256 lower;
  std::memcpy(&lower, &value.raw, sizeof lower);
  return Vec<double>::Raw(_mm512_maskz_cvtps_pd(0xFF, lower));
}
Vec<float> narrow_to_lower(Vec<double> value) {
  return Vec<float>::Raw(
      _mm512_maskz_broadcast_f32x8(0xFF, _mm512_maskz_cvtpd_ps(0xFF, value.raw)));
}
#elif defined(__F16C__)
Vec<double> widen_lower(Vec<float> value) {
  return Vec<double>::Raw(_mm256_cvtps_pd(_mm256_castps256_ps128(value.raw)));
}
Vec<float> narrow_to_lower(Vec<double> value) {
  return Vec<float>::Raw(_mm256_zextps128_ps256(_mm256_cvtpd_ps(value.raw)));
}
#endif

// A cursor on the `count` elements from `index` on; on a whole register's worth if Full.
template <class P, bool Full>
struct Lanes {
  using V = Vec<P>;
  int64_t index;
  int count = V::kLanes;

  template <class T>
  V load(const T* row) const {
    if constexpr (Real<T> || kSingle<P>) {
      return Full ? load_stored<V>(row + index) : load_stored<V>(row + index, count);
    } else {
      return widen_lower(load_stored<Vec<float>>(row + index, Full ? V::kLanes : count));
    }
  }
  template <class T>
  void store(V value, T* row) const {
    if constexpr (Real<T> || kSingle<P>) {
      Full ? store_rounded(value, row + index) : store_rounded(value, row + index, count);
    } else {
      store_rounded(narrow_to_lower(value), row + index, Full ? V::kLanes : count);
    }
  }
  template <class F>
  V of_index(const F& value) const {
    return V::of_lanes([&](int lane) { return has(lane) ? value(index + lane) : 0; });
  }

  template <class T>
  V load(const T* row, int64_t stride) const {
    return V::of_lanes([&](int lane) { return has(lane) ? row[(index + lane) * stride] : T(0); });
  }
  template <class T>
  void store(V value, T* row, int64_t stride) const {
    LF_UNROLL
    for (int lane = 0; lane < V::kLanes; ++lane) {
      if (has(lane)) row[(index + lane) * stride] = static_cast<T>(value[lane]);
    }
  }

  // A loop with much arithmetic to each load gets too little from the hardware's prefetcher.
  template <class T>
  void prefetch(const T* row) const {
    constexpr int kAhead = 2048 / sizeof(T);
    __builtin_prefetch(row + index + kAhead);
  }

  // The points' components, in the order of memory.
  Lanes part(int k) const {
    const auto left = static_cast<int>(most(0, least(3 * count - k * V::kLanes, V::kLanes)));
    return {3 * index + least(k * V::kLanes, 3 * count), left};
  }
  static V join(const Terms<V, 3>& parts) {
    return axis<0>(parts) + axis<1>(parts) + axis<2>(parts);
  }
  static Terms<V, 3> spread(V value) {
    return {{shuffle<point_of<0>>(value, value), shuffle<point_of<1>>(value, value),
             shuffle<point_of<2>>(value, value)}};
  }
  template <int Part>
  static constexpr int point_of(int lane) {
    return (Part * V::kLanes + lane) / 3;
  }
  template <int Axis>
  static V axis(const Terms<V, 3>& parts) {
    constexpr int kTwo = 2 * V::kLanes;
    const V early = shuffle<[](int i) { return (3 * i + Axis) % kTwo; }>(parts[0], parts[1]);
    return shuffle<[](int i) { return 3 * i + Axis < kTwo ? i : 3 * i + Axis - kTwo / 2; }>(
        early, parts[2]);
  }

  bool has(int lane) const { return Full || lane < count; }
  V zero_outside(V value) const { return Full ? value : choose(V::iota() < count, value, V(0)); }
};

// A cursor on one element of adjacent clips, which are stored column by column.
struct Column : Lanes<double, false> {
  template <class T>
  void prefetch(const T* row) const {
    __builtin_prefetch(row + index + 128 / sizeof(T));
  }
};

// The sum of body(index) over `count` indices, `step` apart. A lone sum would wait for each add.
template <int Count, class F>
Terms<Vec<double>, Count> add_up(int64_t index, int64_t count, int64_t step, const F& body) {
  Terms<Vec<double>, Count> sums{};
  for (; Count == 1 && count >= 2; count -= 2, index += 2 * step) {
    sums = sums + (body(index) + body(index + step));
  }
  for (; count > 0; --count, index += step) sums = sums + body(index);
  return sums;
}

// The lanes hold whole triples. What a spare lane stores is replaced by the next cursor.
template <class P, bool Full>
struct TripleLanes : Lanes<P, Full> {
  using V = Vec<P>;
  static constexpr int kUsed = V::kLanes / 3 * 3;

  static V by_axis(P x, P y, P z) {
    const V axis = V::of_lanes([](int lane) { return lane < kUsed ? lane % 3 : 3; });
    return choose(axis == 0, V(x), choose(axis == 2, V(z), choose(axis == 1, V(y), V(0))));
  }
  static constexpr int partner_lane(int lane) {
    return lane < kUsed ? lane + 2 - 2 * (lane % 3) : lane;
  }
  template <class F>
  V partner(const F& read) const {
    const V value = read(*this);
    return shuffle<partner_lane>(value, value);
  }
};

struct RowTeam {
  template <class P>
  using Number = Vec<P>;
  using Wide = Vec<double>;

  static bool leads() { return true; }

  template <class P, class F>
  static void each(int64_t count, const F& body) {
    for_each_vector<Vec<P>>(count, [&](int64_t index, auto... lanes) {
      body(Lanes<P, sizeof...(lanes) == 0>{index, lanes...});
    });
  }

  template <class T>
  static double first(const T* row) {
    return Lanes<double, false>{0, 1}.load(row)[0];
  }

  template <int Count, class F>
  static Terms<Wide, Count> sum_by_lane(Span span, const F& body) {
    const auto rest = static_cast<int>(span.count % Wide::kLanes);
    Terms<Wide, Count> sums =
        add_up<Count>(span.first, span.count / Wide::kLanes, Wide::kLanes,
                      [&](int64_t index) { return body(Lanes<double, true>{index}); });
    if (rest == 0) return sums;
    const Lanes<double, false> at{span.first + span.count - rest, rest};
    const Terms<Wide, Count> terms = body(at);
    LF_UNROLL
    for (int k = 0; k < Count; ++k) sums.term[k] = sums[k] + at.zero_outside(terms[k]);
    return sums;
  }

  template <int Count, class F>
  static Terms<double, Count> sum(int64_t count, const F& body) {
    const Terms<Wide, Count> sums = sum_by_lane<Count>({0, count}, body);
    Terms<double, Count> totals{};
    LF_UNROLL
    for (int k = 0; k < Count; ++k) totals.term[k] = sum_lanes(sums[k]);
    return totals;
  }

  template <class F>
  static void in_order(int64_t count, const F& body) {
    each<double>(count, body);
  }

  template <int Shift = 1>
  static Wide scan(Wide value, Wide& carry) {
    if constexpr (Shift < Wide::kLanes) {
      const Wide earlier = shuffle<[](int i) { return Wide::kLanes + i - Shift; }>(Wide(0), value);
      return scan<2 * Shift>(value + earlier, carry);
    } else {
      value = value + carry;
      carry = value[Wide::kLanes - 1];
      return value;
    }
  }
};

struct FrameTeam : RowTeam {
  // Two lanes of double cannot hold a triple.
  template <class P>
  using Number = std::conditional_t<(Vec<P>::kLanes < 3), P, Vec<P>>;

  template <class P, class F>
  static void each(int64_t count, const F& body) {
    if constexpr (Real<Number<P>>) {
      for (int index = 0; index < count; ++index) body(Component<P>(index));
    } else {
      RowTeam::each<P>(count, body);
    }
  }

  template <class P, class F>
  static void triples(int64_t count, const F& body) {
    if constexpr (Real<Number<P>>) {
      each<P>(count, body);
    } else {
      int64_t index = 0;
      for (; index + Vec<P>::kLanes <= count; index += TripleLanes<P, true>::kUsed) {
        body(TripleLanes<P, true>{{index}});
      }
      if (index < count) body(TripleLanes<P, false>{{index, static_cast<int>(count - index)}});
    }
  }

  static double total(double value) { return value; }
  template <class P>
  static P total(Vec<P> value) {
    return sum_lanes(value);
  }
};

// Takes one piece and chunk of a block of clips. Their totals come out one clip to a lane.
template <class Measure, bool ByColumns>
struct SumBlock {
  using Wide = Vec<double>;
  using Totals = Terms<Wide, Measure::kTerms>;
  ClipSums<Measure> sums;
  int64_t block_size;

  void operator()(RowTeam /*team*/, int64_t block, int64_t task) const {
    const int64_t piece = task % sums.measure.pieces();
    const int64_t chunk = task / sums.measure.pieces();
    const int64_t end = least(sums.clips.batch, (block + 1) * block_size);
    for (int64_t first = block * block_size; first < end; first += Wide::kLanes) {
      const Lanes<double, false> clips{first, static_cast<int>(least(end - first, Wide::kLanes))};
      sums.write(clips, piece, chunk, totals(clips, piece, chunk));
    }
  }

  Totals totals(const Lanes<double, false>& clips, int64_t piece, int64_t chunk) const {
    if constexpr (ByColumns) {
      const Span span = sums.span(clips.index, chunk);
      const auto terms = sums.measure.terms(clips.index, piece);
      return add_up<Measure::kTerms>(span.first * sums.element_stride, span.count,
                                     sums.element_stride, [&](int64_t index) {
                                       return terms(Column{{index, clips.count}});
                                     });
    } else {
      Wide by_lane[Measure::kTerms][Wide::kLanes];
      for (int lane = 0; lane < Wide::kLanes; ++lane) {
        const int64_t clip = clips.index + lane;
        Totals own{};
        if (clips.has(lane)) {
          own = RowTeam::sum_by_lane<Measure::kTerms>(sums.span(clip, chunk),
                                                      sums.measure.terms(clip, piece));
        }
        LF_UNROLL
        for (int k = 0; k < Measure::kTerms; ++k) by_lane[k][lane] = own[k];
      }
      Totals out;
      for (int k = 0; k < Measure::kTerms; ++k) out.term[k] = sum_each(by_lane[k]);
      return out;
    }
  }
};

// Copies one tile of a Repack.
template <class T, class S>
struct CopyRows {
  using V = Vec<T>;
  static constexpr int64_t kTile = 16 * V::kLanes;
  Repack copy;

  int64_t tiles() const { return ceil_div(copy.rows, kTile) * ceil_div(copy.columns, kTile); }

  void operator()(RowTeam /*team*/, int64_t outer, int64_t tile) const {
    const int64_t top = tile / ceil_div(copy.columns, kTile) * kTile;
    const int64_t left = tile % ceil_div(copy.columns, kTile) * kTile;
    const int64_t rows = least(kTile, copy.rows - top);
    const int64_t columns = least(kTile, copy.columns - left);
    const int64_t stride = copy.from.element_stride;
    const S* from = sample_at<S>(copy.from, top, outer) + left * stride;
    S* to = static_cast<S*>(copy.to) + (outer * copy.rows + top) * copy.columns + left;
    if (stride == 1) {
      for (int64_t row = 0; row < rows; ++row) {
        RowTeam::each<T>(columns, [&](const auto& at) {
          at.store(at.load(from + row * copy.from.inner_stride), to + row * copy.columns);
        });
      }
      return;
    }
    RowTeam::each<T>(rows, [&](const auto& down) {
      RowTeam::each<T>(columns, [&](const auto& across) {
        transpose_square<T>(
            [&](int k) {
              return across.has(k) ? down.load(from + (across.index + k) * stride) : V(0);
            },
            down.count,
            [&](int k, V row) { across.store(row, to + (down.index + k) * copy.columns); });
      });
    });
  }
};

struct Engine {
  static constexpr int64_t kPiece = 16384;
  static constexpr int64_t kChunk = 65536;
  static constexpr bool kHalves = kConvertsHalves;

  // The job is a copy, so that the compiler knows that no store changes it.
  template <class Team, class Job>
  [[gnu::flatten]] static void run_range(const Job job, int64_t inner, Range range) {
    for (int64_t row = range.begin / inner; row * inner < range.end; ++row) {
      const int64_t end = least(inner, range.end - row * inner);
      for (int64_t k = most(0, range.begin - row * inner); k < end; ++k) job(Team{}, row, k);
    }
  }

  template <class Job, class Team = RowTeam>
  static void rows(Context& context, int64_t outer, int64_t inner, int64_t work, const Job& job) {
    run_ranges(context, outer * inner, 1, work,
               [&](Range range) { run_range<Team>(job, inner, range); });
  }

  template <class Job>
  static void frames(Context& context, int64_t outer, int64_t inner, int64_t work, const Job& job) {
    rows<Job, FrameTeam>(context, outer, inner, work, job);
  }

  // Short clips go in blocks, so that each state is still read in long runs.
  template <class Measure>
  static void sums(Context& context, const ClipSums<Measure>& sums) {
    constexpr int64_t kBlockElements = 4096;
    const bool by_columns = sums.element_stride != 1;
    const int64_t block_size =
        sums.chunk_size > kBlockElements && !by_columns
            ? 1
            : round_up(ceil_div(kBlockElements, sums.chunk_size), Vec<double>::kLanes);
    const auto run = [&](const auto& job) {
      rows(context, ceil_div(sums.clips.batch, block_size), sums.chunks * sums.measure.pieces(),
           3 * Measure::kWidth * sums.chunk_size * least(block_size, sums.clips.batch), job);
    };
    if constexpr (Measure::kWidth == 1) {
      if (by_columns) return run(SumBlock<Measure, true>{sums, block_size});
    }
    run(SumBlock<Measure, false>{sums, block_size});
  }

  template <class T>
  static void repack(Context& context, const Repack& copy) {
    FlowDriver<Engine, T>::with_stored(copy.from, [&]<class S>(S) {
      const CopyRows<T, S> job{copy};
      rows(context, copy.outer, job.tiles(), 2 * copy.rows * copy.columns / job.tiles(), job);
    });
  }
};

}  // namespace

constinit const FlowBackend kFlowBackend{
    FlowDriver<Engine, float>::kernels(Engine::repack<float>),
    FlowDriver<Engine, double>::kernels(Engine::repack<double>)};

}  // namespace lf::inline LF_TARGET

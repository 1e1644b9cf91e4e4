// The flow and motion kernels on the CPU.
#include "kernels/cpu/flow_teams.h"
#include "kernels/cpu/packed_rows.h"
#include "kernels/cpu/parallel.h"
#include "kernels/flow/driver.h"

namespace lf::inline LF_TARGET {
namespace {

// Takes one piece and chunk of a block of clips. Their totals come out one clip to a lane.
template <class Measure, bool ByColumns>
struct SumBlock {
  using Wide = Vec<double>;
  using Totals = Terms<Wide, Measure::kTerms>;
  // Clips up to this long are summed side by side, as far as registers allow.
  static constexpr int64_t kShortClip = (Measure::kTerms == 1 ? 12 : 1) * Wide::kLanes;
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
      const ClipRange span = sums.span(clips.index, chunk);
      const auto terms = sums.measure.terms(clips.index, piece);
      return add_up<Measure::kTerms>(span.first * sums.element_stride, span.count,
                                     sums.element_stride, [&](int64_t index) {
                                       return terms(Column{{index, clips.count}});
                                     });
    } else {
      Wide by_lane[Measure::kTerms][Wide::kLanes];
      if (sums.chunk_size <= kShortClip && !sums.clips.lengths) {
        const auto take = [&](const auto& at, bool adds) {
          LF_UNROLL
          for (int lane = 0; lane < Wide::kLanes; ++lane) {
            const int64_t clip = clips.index + least(lane, clips.count - 1);
            const Totals own = sums.measure.terms(clip, piece)(at);
            LF_UNROLL
            for (int k = 0; k < Measure::kTerms; ++k)
              by_lane[k][lane] = adds ? by_lane[k][lane] + own[k] : own[k];
          }
        };
        int64_t index = (sums.chunk_size - 1) / Wide::kLanes * Wide::kLanes;
        take(Lanes<double, false>{index, static_cast<int>(sums.chunk_size - index)}, false);
        while (kShortClip > Wide::kLanes && (index -= Wide::kLanes) >= 0)
          take(Lanes<double, true>{index}, true);
      } else {
        for (int lane = 0; lane < Wide::kLanes; ++lane) {
          const int64_t clip = clips.index + least(lane, clips.count - 1);
          const Totals own = RowTeam::sum_by_lane<Measure::kTerms>(
              clips.has(lane) ? sums.span(clip, chunk) : ClipRange{},
              sums.measure.terms(clip, piece));
          LF_UNROLL
          for (int k = 0; k < Measure::kTerms; ++k) by_lane[k][lane] = own[k];
        }
      }
      Totals out;
      for (int k = 0; k < Measure::kTerms; ++k) out.term[k] = sum_each(by_lane[k]);
      return out;
    }
  }
};

// Copies one tile of a Repack.
template <class T, class S>
struct CopyTile {
  using V = Vec<T>;
  static constexpr int64_t kTile = 16 * V::kLanes;
  static constexpr int64_t kFewColumns = 4;  // too few to repay transposing a square
  Repack copy;

  int64_t tiles() const { return ceil_div(copy.rows, kTile) * ceil_div(copy.columns, kTile); }

  void operator()(RowTeam /*team*/, int64_t outer, int64_t tile) const {
    const int64_t band = copy.columns <= kTile ? tile : tile / ceil_div(copy.columns, kTile);
    const int64_t top = band * kTile;
    const int64_t left = (tile - band * ceil_div(copy.columns, kTile)) * kTile;
    const int64_t rows = least(kTile, copy.rows - top);
    const int64_t columns = least(kTile, copy.columns - left);
    const int64_t stride = copy.from.element_stride;
    const S* from = sample_at<S>(copy.from, top, outer) + left * stride;
    S* to = static_cast<S*>(copy.to) + (outer * copy.rows + top) * copy.columns + left;
    if (stride == 1) return copy_rows(from, to, rows, columns);
    if (copy.columns <= kMostPacked<V>) {
      return with_constant<kMostPacked<V>>(static_cast<int>(columns), [&](auto constant) {
        constexpr int kWidth = decltype(constant)::value;
        for_each_vector<V>(rows, [&](int64_t row, auto... lanes) {
          V held[kWidth];
          LF_UNROLL
          for (int k = 0; k < kWidth; ++k)
            held[k] = load_stored<V>(from + k * stride + row, lanes...);
          pack_columns(held, kWidth, to + row * kWidth, lanes...);
        });
      });
    }
    if (columns <= kFewColumns) {
      for (int64_t k = 0; k < columns; ++k) {
        LF_UNROLL
        for (int64_t row = 0; row < rows; ++row)
          to[row * copy.columns + k] = from[k * stride + row];
      }
      return;
    }
    RowTeam::each<T>(rows, [&](const auto& down) {
      RowTeam::each<T>(columns, [&](const auto& across) {
        const auto column = [&](int k) {
          return across.has(k) ? down.load(from + (across.index + k) * stride) : V(0);
        };
        transpose_square<T>(column, down.count, [&](int k, V row) {
          across.store(row, to + (down.index + k) * copy.columns);
        });
      });
    });
  }

  // A narrow row is moved with what follows it, which the later rows overwrite.
  void copy_rows(const S* from, S* to, int64_t rows, int64_t columns) const {
    constexpr int64_t kMove = 32 / sizeof(S);
    const int64_t step = copy.from.inner_stride;
    const bool narrow = copy.columns <= kMove && step >= columns;
    const int64_t moved = narrow ? rows - ceil_div(kMove, columns) : 0;
    int64_t row = 0;
    for (; row < moved; ++row)
      std::memcpy(to + row * columns, from + row * step, kMove * sizeof(S));
    for (; row < rows; ++row) {
      RowTeam::each<T>(columns, [&](const auto& at) {
        at.store(at.load(from + row * step), to + row * copy.columns);
      });
    }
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
    run_ranges(
        context, outer * inner, 1, work, [&](Range range) { run_range<Team>(job, inner, range); },
        Data::kOwn);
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
      const CopyTile<T, S> job{copy};
      rows(context, copy.outer, job.tiles(), 2 * copy.rows * copy.columns / job.tiles(), job);
    });
  }
};

}  // namespace

constinit const FlowBackend kFlowBackend{
    FlowDriver<Engine, float>::kernels(Engine::repack<float>),
    FlowDriver<Engine, double>::kernels(Engine::repack<double>)};

}  // namespace lf::inline LF_TARGET

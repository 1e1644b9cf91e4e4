// The flow and motion kernels on the CPU.
#include "kernels/cpu/flow/thread_groups.h"
#include "kernels/cpu/parallel.h"
#include "kernels/drivers/flow/driver.h"

namespace lf::inline LF_TARGET {
namespace {

// Takes one piece and chunk of a block of clips. Their totals come out one clip to a lane.
template <class Measure>
struct SumBlock {
  using F64 = Vec<double>;
  using Totals = Terms<F64, Measure::kTerms>;
  ClipSums<Measure> sums;
  int64_t block_size;

  void operator()(LaneGroup /*group*/, int64_t block, int64_t task) const {
    const int64_t piece = task % sums.measure.pieces();
    const int64_t chunk = task / sums.measure.pieces();
    const int64_t end = min(sums.clips.batch, (block + 1) * block_size);
    for (int64_t first = block * block_size; first < end; first += F64::kLanes) {
      const Lanes<double, false> clips{first, static_cast<int>(min(end - first, F64::kLanes))};
      sums.write(clips, piece, chunk, totals(clips, piece, chunk));
    }
  }

  Totals totals(const Lanes<double, false>& clips, int64_t piece, int64_t chunk) const {
    F64 by_lane[Measure::kTerms][F64::kLanes];
    for (int lane = 0; lane < F64::kLanes; ++lane) {
      const int64_t clip = clips.index + min(lane, clips.count - 1);
      const Totals own = LaneGroup::sum_by_lane<Measure::kTerms>(
          clips.has(lane) ? sums.span(clip, chunk) : ClipRange{}, sums.measure.terms(clip, piece));
      LF_UNROLL
      for (int k = 0; k < Measure::kTerms; ++k) by_lane[k][lane] = own[k];
    }
    Totals out;
    for (int k = 0; k < Measure::kTerms; ++k) out.term[k] = sum_each(by_lane[k]);
    return out;
  }
};

struct Engine {
  static constexpr int64_t kPiece = 16384;
  static constexpr int64_t kChunk = 65536;
  static constexpr bool kHalves = kConvertsHalves;

  // The functor is a copy, so that the compiler knows that no store changes it.
  template <class Group, class Functor>
  [[gnu::flatten]] static void run_range(const Functor functor, int64_t inner, Range range) {
    for (int64_t row = range.begin / inner; row * inner < range.end; ++row) {
      const int64_t end = min(inner, range.end - row * inner);
      for (int64_t k = max(0, range.begin - row * inner); k < end; ++k) functor(Group{}, row, k);
    }
  }

  template <class Functor, class Group = LaneGroup>
  static void rows(Context& context, int64_t outer, int64_t inner, int64_t work,
                   const Functor& functor) {
    run_ranges(context, outer * inner, 1, work,
               [&](Range range) { run_range<Group>(functor, inner, range); });
  }

  template <class Functor>
  static void frames(Context& context, int64_t outer, int64_t inner, int64_t work,
                     const Functor& functor) {
    rows<Functor, FrameGroup>(context, outer, inner, work, functor);
  }

  // Short clips go in blocks, so that each state is still read in long runs.
  template <class Measure>
  static void sums(Context& context, const ClipSums<Measure>& sums) {
    constexpr int64_t kBlockElements = 4096;
    const int64_t block_size =
        sums.chunk_size > kBlockElements
            ? 1
            : round_up(ceil_div(kBlockElements, sums.chunk_size), Vec<double>::kLanes);
    rows(context, ceil_div(sums.clips.batch, block_size), sums.chunks * sums.measure.pieces(),
         3 * Measure::kWidth * sums.chunk_size * min(block_size, sums.clips.batch),
         SumBlock<Measure>{sums, block_size});
  }
};

}  // namespace

constinit const FlowBackend kFlowBackend{FlowDriver<Engine, float>::kernels(),
                                         FlowDriver<Engine, double>::kernels()};

}  // namespace lf::inline LF_TARGET

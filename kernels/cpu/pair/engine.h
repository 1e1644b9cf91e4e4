// The pair engine on the CPU: threads share a grid of blocks, and walk each block tile by tile.
#pragma once

#include "kernels/cpu/pair/backward.h"
#include "kernels/cpu/pair/forward.h"

namespace lf::inline LF_TARGET {

// A row costs as much as a vector of entries, however few it has.
inline int64_t pair_work(int64_t n, int64_t m, int64_t dim) {
  return max(n * m, 16 * max(n, m)) * (dim + 64) / 8;
}

// The one worker that has all splits of its rows.
struct Alone {
  static constexpr int first = 0;
  static constexpr int step = 1;

  static auto sum(const auto& value) { return value; }
  static auto min(const auto& value) { return value; }
  static bool leads() { return true; }
};

template <class T>
class PairEngine {
 public:
  int64_t row_splits = 1;
  int64_t column_splits = 1;

  PairEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options)
      : context_(context),
        problem_(problem),
        threshold_(
            recompute_threshold<T>(blocked_sum_error<T>(problem.dim, kGemmRun), options.strict)),
        threads_(
            useful_threads(context, problem.batch * pair_work(problem.n, problem.m, problem.dim))),
        strip_{0, problem.n},
        strip_height_(problem.n),
        operands_(context, problem, options.backward) {
    plan_grid(options);
    plan_reuse(options.reuse);
  }

  template <class U>
  U* zeros(int64_t count) {
    return clear(allocate<U>(context_, count), count);
  }

  template <class F>
  void each(int64_t count, const F& body) {
    run_ranges(context_, count, 1, 256, [body](Range range) {
      for (int64_t index = range.begin; index < range.end; ++index) body(index);
    });
  }

  template <class F>
  void each_row(int64_t first, int64_t count, int64_t /*splits*/, const F& body) {
    run_ranges(context_, count, Vec<T>::kLanes, 32, [&](Range range) {
      [[maybe_unused]] const FlushDenormals flush;
      for (int64_t row_id = range.begin; row_id < range.end; row_id += Vec<T>::kLanes)
        body(Lanes<T, false>{first + row_id,
                             static_cast<int>(min(Vec<T>::kLanes, range.end - row_id))},
             Alone{});
    });
  }

  template <class Term, class Finish>
  void total(int64_t count, const Term& term, const Finish& finish) {
    decltype(term(0)) sums{};
    for (int64_t index = 0; index < count; ++index) sums = sums + term(index);
    finish(sums);
  }

  template <class Epilogue>
  void run_tiles(const Epilogue& epilogue) {
    const int64_t tile_size = min(Tile<T>::kHeight, problem_.n) * Tile<T>::kStride;
    if (!tiles_) tiles_ = allocate<T>(context_, threads_ * tile_size);
    run_tasks(context_, threads_, [&](int64_t thread) {
      [[maybe_unused]] const FlushDenormals flush;
      EpilogueTile<T> tile(operands_, threshold_, tiles_ + thread * tile_size);
      const Range own = part_of(tasks(), 1, threads_, thread);
      for (tile.task = own.begin; tile.task < own.end; ++tile.task) walk_block(tile, epilogue);
    });
    has_gaps_ = kept_gaps_ != nullptr;
  }

  template <class Weights, class Ready>
  GradCurvSums backward(const Weights& weights, const PairGradients<T>& grads, const Ready& ready) {
    const int time = !grads.space_only;
    const GradAccumulator<T> x = make_accumulator(operands_.x, row_splits, grads.x, time);
    const GradAccumulator<T> y = make_accumulator(operands_.y, column_splits, grads.y, time);
    const GradCurvSums grad_curv_sums{zeros<double>(tasks()), tasks()};
    for (strip_.begin = 0; strip_.begin < problem_.n; strip_.begin = strip_.end) {
      strip_.end = min(problem_.n, strip_.begin + strip_height_);
      has_gaps_ = false;
      ready(strip_.begin, problem_.batch * (strip_.end - strip_.begin));
      if (grads.curv) {
        run_tiles(BackwardEpilogue<T, Weights, true>{weights, x, y, grad_curv_sums.data});
      } else {
        run_tiles(BackwardEpilogue<T, Weights, false>{weights, x, y, grad_curv_sums.data});
      }
    }
    if (grads.x) operands_.write_gradient(operands_.x, x, grads.x, time);
    if (grads.y) operands_.write_gradient(operands_.y, y, grads.y, time);
    return grad_curv_sums;
  }

 private:
  int64_t tasks() const { return problem_.batch * row_splits * column_splits; }

  template <class U>
  U* clear(U* data, int64_t count) {
    run_ranges(context_, count, 1, 1, [data](Range range) {
      std::memset(data + range.begin, 0, (range.end - range.begin) * sizeof(U));
    });
    return data;
  }

  // A row has a split for each cut across the columns; takes the grid with the fewest in all.
  void plan_grid(const PairOptions& options) {
    const bool by_batch = problem_.batch % threads_ == 0 || problem_.batch >= 8 * threads_;
    int64_t fewest = INT64_MAX;
    for (int64_t across = 1; !by_batch && across <= min(threads_, options.max_row_splits);
         ++across) {
      const int64_t splits = across * problem_.n + threads_ / across * problem_.m;
      if (threads_ % across != 0 || splits >= fewest) continue;
      fewest = splits;
      row_splits = across;
      column_splits = threads_ / across;
    }
    if (!options.reduces) return;
    // A split's running sums are in T, and drift over more entries than this.
    constexpr int64_t kMaxRun = int64_t{1} << 18;
    row_splits =
        min(options.max_row_splits, row_splits * ceil_div(problem_.m, row_splits * kMaxRun));
    column_splits *= ceil_div(problem_.n, column_splits * kMaxRun);
  }

  // Gaps wait between two passes in a buffer of fixed size, which saves one GEMM in four.
  void plan_reuse(Reuse reuse) {
    constexpr int64_t kBufferBytes = int64_t{16} << 20;
    // Below these, the copies, or streaming y for every strip, cost more than the GEMM.
    constexpr int64_t kMinDim = 64;
    constexpr int64_t kMinRowsPerThread = 48;
    const int64_t fitting = kBufferBytes / int64_t{sizeof(T)} / operands_.y.total_rows;
    const int64_t step = kMinRowsPerThread * threads_;
    const bool by_strips = reuse == Reuse::kByRows && problem_.batch == 1 && fitting >= step;
    if (reuse == Reuse::kNone || problem_.dim < kMinDim || (fitting < problem_.n && !by_strips))
      return;
    if (fitting < problem_.n) strip_height_ = fitting / step * step;
    kept_gaps_ = allocate<T>(context_, strip_height_ * operands_.y.total_rows);
  }

  template <class Measure>
  void fill(Tile<T>& tile) const {
    if (!has_gaps_) tile.template form<Measure>();
    if (!kept_gaps_) return;
    // Tiles lie one after another, so each is one stream to the prefetcher.
    const int64_t width = round_up(tile.columns, Vec<T>::kLanes);
    T* kept = kept_gaps_ + (tile.x_id(0) - strip_.begin) * operands_.y.pitch +
              tile.first_column * tile.rows;
    for (int64_t i = 0; i < tile.rows; ++i, kept += width) {
      std::memcpy(has_gaps_ ? tile.row(i) : kept, has_gaps_ ? kept : tile.row(i),
                  width * sizeof(T));
      if (has_gaps_) tile.mark_cancelled(i);
    }
  }

  // A single split's products are summed in the gradient itself.
  GradAccumulator<T> make_accumulator(const Side<T>& side, int64_t splits, T* out,
                                      int time_column) {
    if (!out) return {};
    const int64_t count = splits * side.total_rows;
    const int64_t width = problem_.dim + time_column;
    T* sums = zeros<T>(2 * count);
    const SplitSums<T> angular{sums, splits, side.total_rows};
    const SplitSums<T> radial{sums + count, splits, side.total_rows};
    if (splits == 1 && problem_.dim >= Vec<T>::kLanes && !operands_.clustered()) {
      clear(out, problem_.batch * side.count * width);
      return {angular, radial, out + time_column, side.count * width, width};
    }
    return {angular, radial, zeros<T>(count * operands_.stride), side.pitch * operands_.stride,
            operands_.stride};
  }

  template <class Epilogue>
  void walk_block(EpilogueTile<T>& tile, const Epilogue& epilogue) const {
    tile.row_split = tile.task % row_splits;
    tile.column_split = tile.task / row_splits % column_splits;
    tile.batch = tile.task / (row_splits * column_splits);
    Range rows =
        part_of(strip_.end - strip_.begin, operands_.row_step(), column_splits, tile.column_split);
    rows = {strip_.begin + rows.begin, strip_.begin + rows.end};
    const Range columns = part_of(problem_.m, Vec<T>::kLanes, row_splits, tile.row_split);
    for (tile.first_row = rows.begin; tile.first_row < rows.end; tile.first_row += tile.rows) {
      tile.rows = min(Tile<T>::kHeight, rows.end - tile.first_row);
      for (tile.first_column = columns.begin; tile.first_column < columns.end;
           tile.first_column += tile.columns) {
        tile.columns = min(Tile<T>::kWidth, columns.end - tile.first_column);
        context_.check_interrupt();
        fill<typename Epilogue::Measure>(tile);
        epilogue(tile);
      }
    }
  }

  Context& context_;
  const PairProblem<T> problem_;
  const T threshold_;
  const int64_t threads_;
  Range strip_;  // the rows that a pass covers
  int64_t strip_height_;
  const PairOperands<T> operands_;
  T* tiles_ = nullptr;
  T* kept_gaps_ = nullptr;
  bool has_gaps_ = false;
};

}  // namespace lf::inline LF_TARGET

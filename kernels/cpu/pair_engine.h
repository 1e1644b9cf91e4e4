// The pair engine on the CPU: threads share a grid of blocks, and walk each block tile by tile.
#pragma once

#include "kernels/cpu/lanes.h"
#include "kernels/cpu/pair_epilogues.h"
#include "kernels/cpu/pair_pulls.h"

namespace lf::inline LF_TARGET {

// With fewer rows, a tile reaches every column anyway.
inline constexpr int64_t kLeastMirrored = 2 * Tile<float>::kHeight + 1;

// A row costs as much as a vector of entries, however few it has.
inline int64_t pair_work(int64_t n, int64_t m, int64_t dim) {
  return most(n * m, 16 * most(n, m)) * (dim + 64) / 8;
}

template <class T>
class PairEngine {
 public:
  int64_t row_slots = 1;
  int64_t column_slots = 1;

  // A problem that is part of another has `handed`, and is not centred.
  PairEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options,
             const HandedPulls<T>* handed = nullptr)
      : context_(context),
        handed_(handed ? *handed : HandedPulls<T>()),
        problem_(problem),
        mirrored_(options.mirrored && problem.n >= kLeastMirrored),
        threshold_(redo_threshold<T>(blocked_sum_error<T>(problem.dim, kGemmRun), options.strict)),
        threads_(
            useful_threads(context, problem.batch * pair_work(problem.n, problem.m, problem.dim))),
        strip_{0, problem.n},
        strip_height_(problem.n),
        operands_(context, problem, plan_grid(options, !handed)) {
    plan_reuse(options.reuse);
  }

  template <class U>
  U* zeros(int64_t count) {
    U* data = allocate<U>(context_, count);
    run_ranges(context_, count, 1, 1, [data](Range range) {
      std::memset(data + range.begin, 0, (range.end - range.begin) * sizeof(U));
    });
    return data;
  }

  template <class F>
  void each(int64_t first, int64_t count, const F& body) {
    run_ranges(context_, count, 1, 256, [&](Range range) {
      for (int64_t index = range.begin; index < range.end; ++index) body(first + index);
    });
  }

  template <class Job>
  void each_line(int64_t first, int64_t count, const Job& job) {
    run_ranges(context_, count, Vec<T>::kLanes, 32, [&](Range range) {
      [[maybe_unused]] const FlushDenormals flush;
      for (int64_t line = range.begin; line < range.end; line += Vec<T>::kLanes)
        job(Lanes<T, false>{first + line,
                            static_cast<int>(least(Vec<T>::kLanes, range.end - line))});
    });
  }

  template <class Term, class Finish>
  void total(int64_t count, const Term& term, const Finish& finish) {
    Totals sums;
    for (int64_t index = 0; index < count; ++index) sums = sums + term(index);
    finish(sums);
  }

  template <class Job>
  void sweep(const Job& job) {
    const int64_t tile_size = least(Tile<T>::kHeight, problem_.n) * Tile<T>::kStride;
    if (!tiles_) tiles_ = allocate<T>(context_, threads_ * tile_size);
    run_tasks(context_, threads_, [&](int64_t thread) {
      [[maybe_unused]] const FlushDenormals flush;
      Tile<T> tile{operands_, Curvature<T>(operands_.curv), threshold_,
                   tiles_ + thread * tile_size};
      const Range own = part_of(tasks(), 1, threads_, thread);
      for (tile.task = own.begin; tile.task < own.end; ++tile.task) walk_block(tile, job);
    });
    has_products_ = products_ != nullptr;
  }

  template <class Weights, class Ready>
  BendSums pull(const Weights& weights, const PairGradients<T>& grads, const Ready& ready) {
    const int time = !grads.space_only;
    const Gathered<T> x =
        gathered(operands_.x, row_slots, ceil_div(problem_.m, Vec<T>::kLanes), grads.x, time);
    const Gathered<T> y =
        handed_.used() ? Gathered<T>{handed_.sums()}
                       : gathered(operands_.y, column_slots,
                                  ceil_div(strip_height_, operands_.row_step()), grads.y, time);
    const BendSums bends{zeros<double>(tasks()), tasks()};
    for (strip_.begin = 0; strip_.begin < problem_.n; strip_.begin = strip_.end) {
      strip_.end = least(problem_.n, strip_.begin + strip_height_);
      has_products_ = false;
      ready(strip_.begin, problem_.batch * (strip_.end - strip_.begin));
      if (grads.curv) {
        sweep(PullJob<T, Weights, true>{weights, x, y, handed_, bends.data});
      } else {
        sweep(PullJob<T, Weights, false>{weights, x, y, handed_, bends.data});
      }
    }
    if (handed_.used()) handed_.put_norms(operands_);
    if (grads.x && !x.finishes) operands_.write_gradient(operands_.x, x, grads.x, time);
    if (y.products && !y.finishes) operands_.write_gradient(operands_.y, y, grads.y, time);
    return bends;
  }

  // Writes y's gradient from the pulls that engines over parts of x have handed on.
  void pull_handed(T* out, int time_column) {
    const Gathered<T> y = gathered(operands_.y, 1, 1, out, time_column);
    handed_.add_sums(y.sums, problem_.m);
    sweep(HandedJob<T>{handed_, y});
    if (!y.finishes) operands_.write_gradient(operands_.y, y, out, time_column);
  }

 private:
  int64_t tasks() const { return problem_.batch * row_slots * column_slots; }

  // A row has a slot for each cut across the columns; takes the grid with the fewest in all.
  OperandOptions plan_grid(const PairOptions& options, bool may_centre) {
    const bool by_batch = problem_.batch % threads_ == 0 || problem_.batch >= 8 * threads_;
    int64_t fewest = INT64_MAX;
    for (int64_t across = 1; !by_batch && across <= least(threads_, options.max_row_slots);
         ++across) {
      const int64_t slots = across * problem_.n + threads_ / across * problem_.m;
      if (threads_ % across != 0 || slots >= fewest) continue;
      fewest = slots;
      row_slots = across;
      column_slots = threads_ / across;
    }
    return {options.backward, may_centre,
            options.reuse == Reuse::kPulls ? handed_.norms() : KnownNorms{}, row_slots == 1,
            column_slots == 1};
  }

  // Products wait between two sweeps in a buffer of fixed size, which saves one GEMM in four.
  void plan_reuse(Reuse reuse) {
    constexpr int64_t kBufferBytes = int64_t{16} << 20;
    // Below these, the copies, or streaming y for every strip, cost more than the GEMM.
    constexpr int64_t kLeastDim = 64;
    constexpr int64_t kLeastRowsPerThread = 48;
    const int64_t fitting = kBufferBytes / int64_t{sizeof(T)} / operands_.y.lines;
    const int64_t step = kLeastRowsPerThread * threads_;
    const bool by_strips = reuse == Reuse::kByRows && problem_.batch == 1 && fitting >= step;
    if (reuse == Reuse::kNone || reuse == Reuse::kPulls || problem_.dim < kLeastDim ||
        (fitting < problem_.n && !by_strips))
      return;
    if (fitting < problem_.n) strip_height_ = fitting / step * step;
    products_ = allocate<T>(context_, strip_height_ * operands_.y.lines);
  }

  void load_products(const Tile<T>& tile) const {
    if (!has_products_) tile.multiply_operands();
    if (!products_) return;
    // Tiles lie one after another, so each is one stream to the prefetcher.
    const int64_t width = round_up(tile.columns, Vec<T>::kLanes);
    T* kept = products_ + (tile.x_line(0) - strip_.begin) * operands_.y.pitch +
              tile.first_column * tile.rows;
    for (int64_t i = 0; i < tile.rows; ++i, kept += width) {
      std::memcpy(has_products_ ? tile.row(i) : kept, has_products_ ? kept : tile.row(i),
                  width * sizeof(T));
    }
  }

  // The slots share `pieces` of the other side. A slot's first tile overwrites its products, so
  // they are cleared only if one may get no tile.
  Gathered<T> gathered(const Side<T>& side, int64_t slots, int64_t pieces, T* out,
                       int time_column) {
    if (!out) return {};
    const int64_t count = slots * side.lines;
    const int64_t width = problem_.dim + time_column;
    T* sums = zeros<T>(2 * count);
    const LineSums<T> line_sums{sums, sums + count, slots};
    if (slots == 1 && problem_.dim >= Vec<T>::kLanes)
      return {line_sums, out + time_column, side.count * width, width, !operands_.centred()};
    const int64_t size = count * operands_.stride;
    return {line_sums, slots > pieces ? zeros<T>(size) : allocate<T>(context_, size),
            side.pitch * operands_.stride, operands_.stride};
  }

  template <class Job>
  void walk_block(Tile<T>& tile, const Job& job) const {
    tile.row_slot = tile.task % row_slots;
    tile.column_slot = tile.task / row_slots % column_slots;
    tile.batch = tile.task / (row_slots * column_slots);
    Range rows =
        part_of(strip_.end - strip_.begin, operands_.row_step(), column_slots, tile.column_slot);
    rows = {strip_.begin + rows.begin, strip_.begin + rows.end};
    const Range columns = part_of(problem_.m, Vec<T>::kLanes, row_slots, tile.row_slot);
    for (tile.first_row = rows.begin; tile.first_row < rows.end; tile.first_row += tile.rows) {
      tile.rows = least(Tile<T>::kHeight, rows.end - tile.first_row);
      operands_.approach_rows(tile.batch, {tile.first_row, tile.first_row + tile.rows});
      tile.starts_rows = true;
      tile.starts_columns = tile.first_row == rows.begin && strip_.begin == 0;
      if (!mirrored_) {
        walk_columns(tile, columns, job);
        continue;
      }
      // Each row meets the half of the points that follow it, round the end.
      const int64_t first = tile.first_row / Vec<T>::kLanes * Vec<T>::kLanes;
      const int64_t end = tile.first_row + tile.rows + problem_.m / 2;
      walk_columns(tile, {columns.begin, least(columns.end, least(first, end - problem_.m))}, job);
      walk_columns(tile, {most(columns.begin, first), least(columns.end, end)}, job);
    }
  }

  template <class Job>
  void walk_columns(Tile<T>& tile, Range columns, const Job& job) const {
    for (tile.first_column = columns.begin; tile.first_column < columns.end;
         tile.first_column += tile.columns, tile.starts_rows = false) {
      tile.columns = least(Tile<T>::kWidth, columns.end - tile.first_column);
      context_.check_interrupt();
      operands_.approach_columns(tile.batch, {tile.first_column, tile.first_column + tile.columns});
      if constexpr (!std::is_same_v<Job, HandedJob<T>>) load_products(tile);
      finish_tile(tile, job);
    }
  }

  Context& context_;
  const HandedPulls<T> handed_;
  const PairProblem<T> problem_;
  const bool mirrored_;
  const T threshold_;
  const int64_t threads_;
  Range strip_;  // the rows that a sweep covers
  int64_t strip_height_;
  const PairOperands<T> operands_;
  T* tiles_ = nullptr;
  T* products_ = nullptr;
  bool has_products_ = false;
};

}  // namespace lf::inline LF_TARGET

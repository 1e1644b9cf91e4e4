// The pair engine on the GPU: chooses a path, cuts the problem into panels and launches each.
#pragma once

#include <optional>

#include "kernels/cuda/engine_base.cuh"
#include "kernels/cuda/pair_kernels.cuh"

namespace lf::inline LF_TARGET {

template <class T>
class PairEngine : public EngineBase<T> {
  using Base = EngineBase<T>;
  using Base::context_, Base::problem_, Base::tuning_, Base::path_, Base::threshold_,
      Base::operands_;
  using Base::stride, Base::split_planes, Base::x_lines, Base::y_lines, Base::entries;

 public:
  int64_t row_slots = 1;
  int64_t column_slots = 1;

  PairEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options)
      : Base(context, problem, options, choose_path(problem, Path::kSharedMemory),
             worth_centring(problem)) {
    plan(options);
    Base::prepare(GivenRows{});
    if (largest_.products || options.backward) blas_.emplace(context);
  }

  template <class U>
  U* zeros(int64_t count) {
    U* data = allocate<U>(context_, count);
    check(
        cudaMemsetAsync(data, 0, count * sizeof(U), static_cast<cudaStream_t>(context_.stream())));
    return data;
  }

  template <class Job>
  void sweep(const Job& job) {
    for_each_panel([&](const Panel<T>& panel) { run_tiles(panel, job); });
    has_products_ = largest_.batches == problem_.batch && largest_.rows == problem_.n &&
                    largest_.columns == problem_.m;
  }

  template <class Weights, class Ready>
  BendSums pull(const Weights& weights, const PairGradients<T>& grads, const Ready& ready) {
    ready(0, operands_.x.side.lines);
    const int64_t blocks = largest_.batches * row_slots * column_slots;
    const int64_t x_sums = grads.x ? row_slots * operands_.x.side.lines : 0;
    const int64_t y_sums = grads.y ? column_slots * operands_.y.side.lines : 0;
    double* bends = zeros<double>(blocks + (x_sums + y_sums) * 2 * sizeof(T) / sizeof(double));
    T* sums = reinterpret_cast<T*>(bends + blocks);
    PullJob<T, Weights> job{weights, pull_panel(), {}, {}, grads.curv ? bends : nullptr};
    if (std::is_same_v<Weights, AngleWeights<T>>)
      job.out.flipped = allocate<bool>(context_, panel_size());
    if (grads.x) job.x = {sums, sums + x_sums, row_slots};
    if (grads.y) job.y = {sums + 2 * x_sums, sums + 2 * x_sums + y_sums, column_slots};

    // Rows of x finish with their strip of panels, and rows of y with their batch entries.
    const auto products_for = [&](const T* wanted, int64_t count) {
      return wanted ? allocate<T>(context_, largest_.batches * count * stride()) : nullptr;
    };
    T* x_products = products_for(grads.x, largest_.rows);
    T* y_products = products_for(grads.y, problem_.m);
    for_each_panel([&](const Panel<T>& panel) {
      run_tiles(panel, job);
      gather(panel, job.out, x_products,
             y_products ? y_products + panel.first_column * stride() : nullptr);
      if (panel.first_column + panel.columns < problem_.m) return;
      if (grads.x) {
        finish(operands_.x.side, job.x, x_products,
               panel.first_batch * problem_.n + panel.first_row, panel.batches * panel.rows,
               grads.x, grads.space_only);
      }
      if (grads.y && panel.first_row + panel.rows == problem_.n) {
        finish(operands_.y.side, job.y, y_products, panel.first_batch * problem_.m,
               panel.batches * problem_.m, grads.y, grads.space_only);
      }
    });
    return {bends, blocks};
  }

 private:
  static constexpr int64_t kMaxGridDepth = 65535;
  // The backward products sum along a side, and on tensor cores their error grows with its length.
  static constexpr int64_t kMaxPanelSide = 16384;
  // One thread adds up a line's slots.
  static constexpr int64_t kMaxSlots = 256;

  int64_t panel_size() const { return largest_.batches * largest_.rows * largest_.stride; }

  void plan(const PairOptions& options) {
    const int64_t n = problem_.n;
    const int64_t padded = round_up(problem_.m, kTile);
    largest_ = {0, least(problem_.batch, kMaxGridDepth), 0, n, 0, problem_.m, padded, nullptr};
    if (path_ != Path::kSharedMemory || options.backward) {
      const int64_t budget = tuning_.panel_rows * tuning_.panel_columns;
      largest_.rows =
          least(least(n, kMaxPanelSide), most(tuning_.panel_rows, budget / padded / kTile * kTile));
      largest_.stride =
          least(least(padded, kMaxPanelSide), most(kTile, budget / largest_.rows / kTile * kTile));
      largest_.columns = least(problem_.m, largest_.stride);
      const bool whole = largest_.rows == n && largest_.stride == padded;
      largest_.batches = whole ? least(largest_.batches, most(1, budget / (n * padded))) : 1;
    }
    if (path_ != Path::kSharedMemory) largest_.products = allocate<T>(context_, panel_size());

    const int64_t wanted = ceil_div(tuning_.blocks_wanted, largest_.batches);
    const int64_t down = ceil_div(largest_.rows, kTile);
    const int64_t across = ceil_div(largest_.columns, kTile);
    const auto square = static_cast<int64_t>(std::sqrt(double(wanted)));
    row_slots =
        least(least(across, most(square, wanted / down)), least(kMaxSlots, options.max_row_slots));
    column_slots = least(least(down, ceil_div(wanted, row_slots)), 4 * kMaxSlots);
  }

  template <class F>
  void for_each_panel(const F& body) const {
    Panel<T> panel = largest_;
    for (; panel.first_batch < problem_.batch; panel.first_batch += largest_.batches) {
      panel.batches = least(largest_.batches, problem_.batch - panel.first_batch);
      for (panel.first_row = 0; panel.first_row < problem_.n; panel.first_row += largest_.rows) {
        panel.rows = least(largest_.rows, problem_.n - panel.first_row);
        for (panel.first_column = 0; panel.first_column < problem_.m;
             panel.first_column += largest_.columns) {
          panel.columns = least(largest_.columns, problem_.m - panel.first_column);
          body(panel);
        }
      }
    }
  }

  template <class Job>
  void run_tiles(const Panel<T>& panel, const Job& job) const {
    if (panel.products && !has_products_) Base::multiply(*blas_, panel);
    const dim3 grid(static_cast<unsigned>(row_slots), static_cast<unsigned>(column_slots),
                    static_cast<unsigned>(panel.batches));
    launch(context_, panel.products ? walk_panel<T, Job, true> : walk_panel<T, Job, false>, grid,
           kBlock, operands_, panel, threshold_, job);
  }

  PullPanel<T> pull_panel() const {
    PullPanel<T> out;
    if (path_ == Path::kTensorCores) {
      out.planes = split_planes(panel_size());
    } else {
      out.pulls = allocate<T>(context_, panel_size());
    }
    // A tile has read its products by the time it writes over them.
    out.close = largest_.products ? largest_.products : allocate<T>(context_, panel_size());
    out.row_marks = allocate<std::uint64_t>(context_, panel_size() / kTile);
    out.column_marks = allocate<std::uint64_t>(
        context_, largest_.batches * largest_.columns * ceil_div(largest_.rows, kTile));
    return out;
  }

  // Adds the panel's Σ pull·z_other to each side that is wanted.
  void gather(const Panel<T>& panel, const PullPanel<T>& pulls, T* x_products,
              T* y_products) const {
    const int64_t width = stride();
    const auto multiply = [&](auto* weights, auto* x_z, auto* y_z, bool accumulate) {
      if (x_products) {
        blas_->multiply({panel.batches, panel.rows, width, panel.columns}, entries(panel, weights),
                        y_lines(panel, y_z, width),
                        Matrix<T>{x_products, width, panel.rows * width},
                        accumulate || panel.first_column > 0);
      }
      if (y_products) {
        blas_->multiply({panel.batches, panel.columns, width, panel.rows},
                        entries(panel, weights, true), x_lines(panel, x_z, width),
                        Matrix<T>{y_products, width, problem_.m * width},
                        accumulate || panel.first_row > 0);
      }
    };
    if (path_ == Path::kTensorCores) {
      const SplitPlanes& x = operands_.x.planes;
      const SplitPlanes& y = operands_.y.planes;
      multiply(pulls.planes.low, x.high, y.high, false);
      multiply(pulls.planes.high, x.low, y.low, true);
      multiply(pulls.planes.high, x.high, y.high, true);
    } else {
      multiply(pulls.pulls, operands_.x.z, operands_.y.z, false);
    }
    const int64_t lines = (x_products ? panel.rows : 0) + (y_products ? panel.columns : 0);
    if (lines == 0) return;
    launch(context_, pull_along_chords<T>, blocks_for(panel.batches * lines, kWarpsPerBlock),
           kBlock, operands_, panel, pulls, x_products, y_products);
  }

  void finish(const Side<T>& side, const LineSums<T>& sums, const T* products, int64_t first_line,
              int64_t count, T* out, bool space_only) const {
    launch(context_, write_gradients<T>, blocks_for(count, kWarpsPerBlock), kBlock, operands_, side,
           sums, products, first_line, count, out, space_only ? 0 : 1);
  }

  Panel<T> largest_{};
  std::optional<Blas> blas_;
  bool has_products_ = false;  // a sweep has left the only panel's products for `pull`
};

}  // namespace lf::inline LF_TARGET

// The pair engine on the GPU: cuts the problem into panels and launches each.
#pragma once

#include <memory>
#include <optional>

#include "kernels/cuda/pair/engine_base.cuh"

namespace lf::inline LF_TARGET {

template <class T>
class PairEngine : public EngineBase<T> {
  using Base = EngineBase<T>;
  using Base::context_, Base::problem_, Base::from_, Base::stride_, Base::operands_;
  using Base::on_tensor_cores, Base::high_low_planes;

 public:
  int64_t row_splits = 1;
  int64_t column_splits = 1;

  template <class WriteX = GivenRows>
  PairEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options,
             const WriteX& write_x = {})
      : Base(context, problem, options, write_x) {
    plan_panels(options);
    plan_grid(options);
    if (!on_tensor_cores() || options.backward) blas_ = std::make_unique<Blas>(context);
  }

  template <class Epilogue>
  void run_tiles(const Epilogue& epilogue) {
    if (strip_) return walk(*strip_, epilogue);
    for_each_panel([&](const Panel<T>& panel) { walk(panel, epilogue); });
  }

  template <class Weights, class Ready>
  GradCurvSums backward(const Weights& weights, const PairGradients<T>& grads, const Ready& ready) {
    if (!keeps_gaps_) ready(0, operands_.x.side.total_rows);
    const int64_t blocks = largest_.batches * row_splits * column_splits;
    const int64_t x_sums = grads.x ? row_splits * operands_.x.side.total_rows : 0;
    const int64_t y_sums = grads.y ? column_splits * operands_.y.side.total_rows : 0;
    // One memset clears all three, and the marks.
    const int64_t bytes = (x_sums + y_sums) * sizeof(T) + marks_size() * sizeof(unsigned);
    double* const grad_curv_sums = Base::template zeros<double>(blocks + ceil_div(bytes, 8));
    T* const sums = reinterpret_cast<T*>(grad_curv_sums + blocks);
    BackwardEpilogue<T, Weights> epilogue{
        .weights = weights,
        .out = grad_panel(reinterpret_cast<unsigned*>(sums + x_sums + y_sums)),
        .x_radial = {grads.x ? sums : nullptr, row_splits, operands_.x.side.total_rows},
        .y_radial = {grads.y ? sums + x_sums : nullptr, column_splits, operands_.y.side.total_rows},
        .grad_curv_sums = grads.curv ? grad_curv_sums : nullptr};
    if (MeasureOf<Weights::kValue>::kFlips)
      epilogue.out.flipped = allocate<bool>(context_, panel_size());

    // Rows of x finish with their strip of panels, and rows of y with their batch entries.
    const auto products_for = [&](const T* needed, int64_t count) {
      return needed ? allocate<T>(context_, largest_.batches * count * stride_) : nullptr;
    };
    T* x_products = products_for(grads.x, largest_.rows);
    T* y_products = products_for(grads.y, problem_.m);
    for_each_panel([&](Panel<T> panel) {
      const int64_t first_id = panel.first_batch * problem_.n + panel.first_row;
      if (keeps_gaps_) {
        strip_ = panel;
        strip_->keeps_gaps = true;
        ready(first_id, panel.batches * panel.rows);
        panel.has_gaps = true;
      }
      walk(panel, epilogue);
      gather(panel, epilogue.out, x_products,
             y_products ? y_products + panel.first_column * stride_ : nullptr);
      if (panel.first_column + panel.columns < problem_.m) return;
      if (grads.x) {
        finish(operands_.x.side, epilogue.x_radial, x_products, first_id,
               panel.batches * panel.rows, grads.x, grads.space_only);
      }
      if (grads.y && panel.first_row + panel.rows == problem_.n) {
        finish(operands_.y.side, epilogue.y_radial, y_products, panel.first_batch * problem_.m,
               panel.batches * problem_.m, grads.y, grads.space_only);
      }
    });
    return {grad_curv_sums, blocks};
  }

 private:
  static constexpr int64_t kSide = TensorProduct::kSide;
  static constexpr int64_t kMaxGridDepth = 65535;
  static constexpr int64_t kMaxPanelSide = int64_t{1} << 21;  // its tiles fit a grid
  // Tensor cores truncate, so the backward products sum at most this many terms in one call.
  static constexpr int64_t kMaxTensorRun = 4096;

  int64_t panel_size() const { return largest_.batches * largest_.rows * largest_.stride; }
  int64_t row_marks_size() const {
    return largest_.batches * largest_.rows * ceil_div(largest_.columns, kWarp);
  }
  int64_t marks_size() const {
    return row_marks_size() + largest_.batches * largest_.columns * ceil_div(largest_.rows, kWarp);
  }

  void plan_panels(const PairOptions& options) {
    const bool holds_entries = !on_tensor_cores() || options.backward;
    const int64_t budget =
        holds_entries ? chosen_tuning.panel_entries * sizeof(float) / sizeof(T) : INT64_MAX;
    const int64_t n = problem_.n;
    const int64_t padded = round_up(problem_.m, 8);  // tensor cores want rows on 16 bytes
    const auto fitting = [&](int64_t other_side) { return budget / other_side / kSide * kSide; };
    const int64_t rows = min(min(n, kMaxPanelSide), max(chosen_tuning.panel_rows, fitting(padded)));
    const int64_t width = min(min(padded, kMaxPanelSide),
                              rows <= budget / padded ? padded : max(kSide, fitting(rows)));
    const bool whole = rows == n && width == padded;
    largest_ = {
        .batches =
            whole ? min(min(problem_.batch, kMaxGridDepth), max(1, budget / (n * padded))) : 1,
        .rows = static_cast<int>(rows),
        .columns = static_cast<int>(min(problem_.m, width)),
        .stride = static_cast<int>(width)};
    if (holds_entries) largest_.values = allocate<T>(context_, panel_size());

    const bool fits = options.reuse == Reuse::kByRows ? width == padded
                                                      : whole && largest_.batches == problem_.batch;
    keeps_gaps_ = options.reuse != Reuse::kNone && fits;
  }

  // Near to square, so that the tiles in flight share their operands in L2. Each split has partial
  // results for every row, so a long side gets fewer.
  void plan_grid(const PairOptions& options) {
    constexpr int64_t kMaxPartials = int64_t{1} << 22;
    const int64_t side = tile_side(from_);
    const int64_t wanted = chosen_tuning.target_blocks * kSide / side;
    const int64_t blocks = options.reduces ? ceil_div(wanted, largest_.batches) : INT32_MAX;
    // Past kMaxPartials, the two sides have equally many.
    const auto most_splits = [&](int64_t rows, int64_t other_rows) {
      const auto even = static_cast<int64_t>(std::sqrt(double(blocks) * other_rows / rows));
      return max(max(4, even), kMaxPartials / (problem_.batch * rows));
    };
    const int64_t across = min(ceil_div(largest_.columns, side),
                               min(options.max_row_splits, most_splits(problem_.n, problem_.m)));
    const int64_t down = min(ceil_div(largest_.rows, side), most_splits(problem_.m, problem_.n));
    const auto square = static_cast<int64_t>(std::sqrt(double(blocks)));
    row_splits = min(across, max(square, blocks / down));
    column_splits = min(down, ceil_div(blocks, row_splits));
  }

  template <class Epilogue>
  void walk(const Panel<T>& panel, const Epilogue& epilogue) const {
    // A launch has a block for each pair of splits.
    const auto run = [&]<Products From>() {
      using Shape = Tile<T, From, Gaps>;
      for (int64_t top = 0; top < panel.rows; top += column_splits * Shape::kSide) {
        for (int64_t left = 0; left < panel.columns; left += row_splits * Shape::kSide) {
          const dim3 grid(min(row_splits, ceil_div(panel.columns - left, Shape::kSide)),
                          min(column_splits, ceil_div(panel.rows - top, Shape::kSide)),
                          panel.batches);
          launch_with_shared(context_, run_tile<T, Epilogue, From>, grid, Shape::kThreads,
                             Shape::kSharedBytes, operands_, panel, static_cast<int>(top),
                             static_cast<int>(left), epilogue);
        }
      }
    };
    if constexpr (kSingle<T>) {
      if (on_tensor_cores()) return run.template operator()<Products::kTensorCores>();
    }
    if (!panel.has_gaps) {
      blas_->multiply({panel.batches, panel.rows, panel.columns, problem_.dim},
                      x_rows(panel, operands_.x.z), y_rows(panel, operands_.y.z, true),
                      entries(panel, panel.values), false, kGemmRun<T>);
    }
    run.template operator()<Products::kPanel>();
  }

  // A panel's rows of x, or of y.
  template <class U>
  Matrix<U> x_rows(const Panel<T>& panel, U* data) const {
    return {data + (panel.first_batch * problem_.n + panel.first_row) * stride_, stride_,
            problem_.n * stride_};
  }
  template <class U>
  Matrix<U> y_rows(const Panel<T>& panel, U* data, bool transposed = false) const {
    return {data + (panel.first_batch * problem_.m + panel.first_column) * stride_, stride_,
            problem_.m * stride_, transposed};
  }
  template <class U>
  static Matrix<U> entries(const Panel<T>& panel, U* data, bool transposed = false) {
    return {data, panel.stride, int64_t{panel.rows} * panel.stride, transposed};
  }

  template <class F>
  void for_each_panel(const F& body) const {
    Panel<T> panel = largest_;
    for (; panel.first_batch < problem_.batch; panel.first_batch += largest_.batches) {
      panel.batches = min(largest_.batches, problem_.batch - panel.first_batch);
      for (panel.first_row = 0; panel.first_row < problem_.n; panel.first_row += largest_.rows) {
        panel.rows = static_cast<int>(min(largest_.rows, problem_.n - panel.first_row));
        for (panel.first_column = 0; panel.first_column < problem_.m;
             panel.first_column += largest_.columns) {
          panel.columns = static_cast<int>(min(largest_.columns, problem_.m - panel.first_column));
          body(panel);
        }
      }
    }
  }

  GradPanel<T> grad_panel(unsigned* marks) {
    GradPanel<T> out;
    if (on_tensor_cores()) {
      out.planes = high_low_planes(panel_size());
    } else {
      out.entry_grads = allocate<T>(context_, panel_size());
    }
    // A tile has read its values by the time it writes over them.
    out.recomputed = largest_.values;
    const auto words = [](int bits) { return static_cast<int>(ceil_div(bits, kWarp)); };
    out.rows = {marks, largest_.rows, words(largest_.columns)};
    out.columns = {marks + row_marks_size(), largest_.columns, words(largest_.rows)};
    return out;
  }

  // Adds the panel's Σ g·z (see RowGradient) to each side that needs it.
  void gather(const Panel<T>& panel, const GradPanel<T>& entry_grads, T* x_products,
              T* y_products) const {
    const int64_t width = stride_;
    const auto multiply = [&](auto* weights, auto* x_z, auto* y_z, bool accumulate,
                              int64_t run = INT64_MAX) {
      if (x_products) {
        blas_->multiply({panel.batches, panel.rows, width, panel.columns}, entries(panel, weights),
                        y_rows(panel, y_z), Matrix<T>{x_products, width, panel.rows * width},
                        accumulate || panel.first_column > 0, run);
      }
      if (y_products) {
        blas_->multiply({panel.batches, panel.columns, width, panel.rows},
                        entries(panel, weights, true), x_rows(panel, x_z),
                        Matrix<T>{y_products, width, problem_.m * width},
                        accumulate || panel.first_row > 0, run);
      }
    };
    if (on_tensor_cores()) {
      const HighLowPlanes& x = operands_.x.planes;
      const HighLowPlanes& y = operands_.y.planes;
      multiply(entry_grads.planes.low, x.high, y.high, false);
      multiply(entry_grads.planes.high, x.low, y.low, true);
      multiply(entry_grads.planes.high, x.high, y.high, true, kMaxTensorRun);
    } else {
      multiply(entry_grads.entry_grads, operands_.x.z, operands_.y.z, false);
    }
    const int64_t total_rows = (x_products ? panel.rows : 0) + (y_products ? panel.columns : 0);
    if (total_rows == 0) return;
    launch(context_, add_chord_grads<T>, blocks_for(panel.batches * total_rows, kWarpsPerBlock),
           kBlock, operands_, panel, entry_grads, x_products, y_products);
  }

  void finish(const Side<T>& side, const SplitSums<T>& radial, const T* products, int64_t first_id,
              int64_t count, T* out, bool space_only) const {
    launch(context_, write_gradients<T>, blocks_for(count, kWarpsPerBlock), kBlock, operands_, side,
           radial, products, first_id, count, out, space_only ? 0 : 1);
  }

  Panel<T> largest_;
  std::unique_ptr<Blas> blas_;
  // Whether `backward` runs each panel forward first, as `strip_`, and uses its gaps again.
  bool keeps_gaps_ = false;
  std::optional<Panel<T>> strip_;
};

}  // namespace lf::inline LF_TARGET

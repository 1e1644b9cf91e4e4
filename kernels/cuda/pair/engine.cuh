// The pair engine on the GPU: cuts the problem into panels and launches each.
#pragma once

#include <optional>

#include "kernels/cuda/pair/engine_base.cuh"

namespace lf::inline LF_TARGET {

template <class T>
class PairEngine : public EngineBase<T> {
  using Base = EngineBase<T>;
  using Base::context_, Base::problem_, Base::tuning_, Base::path_, Base::operands_;
  using Base::stride, Base::high_low_planes, Base::x_rows, Base::y_rows, Base::entries;

 public:
  static constexpr bool kFinalizesRows = true;
  int64_t row_splits = 1;

  PairEngine(Context& context, const PairProblem<T>& problem, const PairOptions& options)
      : Base(context, problem, options, product_path<T>(), worth_centring(problem)) {
    plan(options);
    Base::prepare(GivenRows{});
    if (path_ == Path::kGemm || options.backward) blas_.emplace(context);
  }

  template <class U>
  U* zeros(int64_t count) {
    U* data = allocate<U>(context_, count);
    check(
        cudaMemsetAsync(data, 0, count * sizeof(U), static_cast<cudaStream_t>(context_.stream())));
    return data;
  }

  template <class Epilogue>
  void run_tiles(const Epilogue& epilogue) {
    const auto run = [&](Panel<T> panel) {
      if (path_ == Path::kGemm) Base::multiply(*blas_, panel);
      if (path_ == Path::kTensorCores && !keeps_products_) panel.products = nullptr;
      Base::walk(Base::products(), forward_grid_, panel, epilogue);
    };
    strip_ ? run(*strip_) : for_each_panel(run);
  }

  template <class Finalize>
  void run_tiles(const SoftminEpilogue<T>& epilogue, int64_t first, int64_t count,
                 const Finalize& finalize) {
    if (!split_states_.rows.data) {
      const int64_t total_rows = operands_.x.side.total_rows;
      const int64_t row_states = 2 * total_rows * forward_grid_.x;
      const int64_t column_states =
          epilogue.options.symmetric ? 2 * total_rows * forward_grid_.y : 0;
      T* const states = zeros<T>(4 * (row_states + column_states));
      split_states_ = {epilogue.options,
                       {states, row_states},
                       {states + 4 * row_states, column_states},
                       nullptr};
    }
    run_tiles(split_states_);
    launch(context_, finalize_softmaxes<T, Finalize>, blocks_for(count, kWarpsPerBlock), kBlock,
           operands_, split_states_, epilogue, first, count, finalize);
  }

  template <class Weights, class Ready>
  GradCurvSums backward(const Weights& weights, const PairGradients<T>& grads, const Ready& ready) {
    if (!keeps_products_) ready(0, operands_.x.side.total_rows);
    const Products from = keeps_products_ ? Products::kPanel : Base::products();
    const dim3 grid = Base::grid_for(from, largest_);
    const int64_t blocks = largest_.batches * grid.x * grid.y;
    const int64_t x_sums = grads.x ? grid.x * operands_.x.side.total_rows : 0;
    const int64_t y_sums = grads.y ? 2 * operands_.y.side.total_rows * grid.y : 0;
    double* grad_curv_sums =
        zeros<double>(blocks + (x_sums + y_sums) * 2 * sizeof(T) / sizeof(double));
    T* sums = reinterpret_cast<T*>(grad_curv_sums + blocks);
    BackwardEpilogue<T, Weights> epilogue{
        weights, grad_panel(), {}, {}, grads.curv ? grad_curv_sums : nullptr};
    if (std::is_same_v<Weights, ScoreWeights<T>>)
      epilogue.out.flipped = allocate<bool>(context_, panel_size());
    if (grads.x) epilogue.x = {sums, sums + x_sums, grid.x};
    if (grads.y) epilogue.y = {sums + 2 * x_sums, sums + 2 * x_sums + y_sums, 2 * int64_t{grid.y}};

    // Rows of x finish with their strip of panels, and rows of y with their batch entries.
    const auto products_for = [&](const T* needed, int64_t count) {
      return needed ? allocate<T>(context_, largest_.batches * count * stride()) : nullptr;
    };
    T* x_products = products_for(grads.x, largest_.rows);
    T* y_products = products_for(grads.y, problem_.m);
    for_each_panel([&](Panel<T> panel) {
      const int64_t first_id = panel.first_batch * problem_.n + panel.first_row;
      if (keeps_products_) {
        strip_ = panel;
        ready(first_id, panel.batches * panel.rows);
      } else if (path_ == Path::kGemm) {
        Base::multiply(*blas_, panel);
      } else {
        panel.products = nullptr;
      }
      Base::walk(from, grid, panel, epilogue);
      gather(panel, epilogue.out, x_products,
             y_products ? y_products + panel.first_column * stride() : nullptr);
      if (panel.first_column + panel.columns < problem_.m) return;
      if (grads.x) {
        finish(operands_.x.side, epilogue.x, x_products, first_id, panel.batches * panel.rows,
               grads.x, grads.space_only);
      }
      if (grads.y && panel.first_row + panel.rows == problem_.n) {
        finish(operands_.y.side, epilogue.y, y_products, panel.first_batch * problem_.m,
               panel.batches * problem_.m, grads.y, grads.space_only);
      }
    });
    return {grad_curv_sums, blocks};
  }

 private:
  static constexpr int64_t kSide = TensorProduct::kSide;
  // Tensor cores truncate, so the backward products sum at most this many terms in one call.
  static constexpr int64_t kMaxTensorRun = 4096;

  int64_t panel_size() const { return largest_.batches * largest_.rows * largest_.stride; }
  int64_t row_marks_size() const {
    return largest_.batches * largest_.rows * ceil_div(largest_.columns, kWarp);
  }
  int64_t marks_size() const {
    return row_marks_size() + largest_.batches * largest_.columns * ceil_div(largest_.rows, kWarp);
  }

  void plan(const PairOptions& options) {
    const bool holds_entries = path_ == Path::kGemm || options.backward;
    const int64_t budget =
        holds_entries ? tuning_.panel_entries * sizeof(float) / sizeof(T) : INT64_MAX;
    const int64_t n = problem_.n;
    const int64_t padded = round_up(problem_.m, 8);  // tensor cores want rows on 16 bytes
    const auto fitting = [&](int64_t other_side) { return budget / other_side / kSide * kSide; };
    const int64_t rows = min(min(n, kMaxPanelSide), max(tuning_.panel_rows, fitting(padded)));
    const int64_t width = min(min(padded, kMaxPanelSide), max(kSide, fitting(rows)));
    const bool whole = rows == n && width == padded;
    largest_ = {
        .batches =
            whole ? min(min(problem_.batch, kMaxGridDepth), max(1, budget / (n * padded))) : 1,
        .rows = static_cast<int>(rows),
        .columns = static_cast<int>(min(problem_.m, width)),
        .stride = static_cast<int>(width)};
    if (holds_entries) largest_.products = allocate<T>(context_, panel_size());

    const bool fits = options.reuse == Reuse::kByRows ? width == padded : whole;
    keeps_products_ = options.reuse != Reuse::kNone && fits;
    forward_grid_ = Base::grid_for(Base::products(), largest_, options.max_row_splits);
    row_splits = forward_grid_.x;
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

  GradPanel<T> grad_panel() {
    GradPanel<T> out;
    if (path_ == Path::kTensorCores) {
      out.planes = high_low_planes(panel_size());
    } else {
      out.entry_grads = allocate<T>(context_, panel_size());
    }
    // A tile has read its products by the time it writes over them.
    out.recomputed = largest_.products;
    unsigned* const marks = zeros<unsigned>(marks_size());
    const auto words = [](int bits) { return static_cast<int>(ceil_div(bits, kWarp)); };
    out.rows = {marks, largest_.rows, words(largest_.columns)};
    out.columns = {marks + row_marks_size(), largest_.columns, words(largest_.rows)};
    return out;
  }

  // Adds the panel's Σ g·z_other (see RowGradient) to each side that needs it.
  void gather(const Panel<T>& panel, const GradPanel<T>& entry_grads, T* x_products,
              T* y_products) const {
    const int64_t width = stride();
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
    if (path_ == Path::kTensorCores) {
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

  void finish(const Side<T>& side, const SplitSums<T>& sums, const T* products, int64_t first_id,
              int64_t count, T* out, bool space_only) const {
    launch(context_, write_gradients<T>, blocks_for(count, kWarpsPerBlock), kBlock, operands_, side,
           sums, products, first_id, count, out, space_only ? 0 : 1);
  }

  Panel<T> largest_;
  dim3 forward_grid_;
  std::optional<Blas> blas_;
  SoftminEpilogue<T> split_states_{};
  // Whether `backward` runs each panel forward first, as `strip_`, and uses those products again.
  bool keeps_products_ = false;
  std::optional<Panel<T>> strip_;
};

}  // namespace lf::inline LF_TARGET

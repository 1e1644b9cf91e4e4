// The epilogues: what a pair engine can be asked to do with each tile of products.
//
// The pair ops are written once, over an Engine that each back end supplies:
//
//   Engine(context, problem, options)  prepares both sides
//   row_splits, column_splits          how many workers share a row, or a column, as in split-K
//   zeros<U>(count)                    cleared device memory
//   run_tiles(epilogue)                forms every tile, and runs a forward epilogue on it
//   backward(weights, grads, ready)    writes the rows' gradients. It calls ready(first, count)
//                                      before it needs those rows' weights; a run_tiles from
//                                      within covers just them
//   each(first, count, f)              f(index), in any order
//   each_row(first, count, f)          f(accessor), likewise
//   total(count, term, finish)         finish(the sum of term(index)), in a fixed order
//
// Epilogues that look at columns take an accessor (drivers/accessor.h) on one or several of them.
#pragma once

#include "kernels/api/pair.h"
#include "kernels/drivers/accessor.h"
#include "kernels/drivers/pair/heap.h"
#include "kernels/math/pair/angle.h"
#include "kernels/math/pair/softmin.h"

namespace lf::inline LF_TARGET {

// Whether the backward pass may use the products of the forward pass, if they fit in memory: not
// at all, a strip of rows at a time, or only if the whole matrix fits.
enum class Reuse { kNone, kByRows, kWhole };

struct PairOptions {
  bool backward = false;
  bool strict = false;  // see recompute_threshold
  Reuse reuse = Reuse::kNone;
  int64_t max_row_splits = INT64_MAX;
};

// Writes every entry.
template <class T>
struct StoreEpilogue {
  PairValue value;
  Destination out;
};

// Writes every PairValue::kScore.
template <class T>
struct ScoreEpilogue {
  Destination out;

  template <class N>
  static LF_FN N entry(const Polar<N>& x, const Polar<N>& y, const AngleTerms<N>& terms) {
    return -terms.angle(y, x);
  }
};

// Keeps each row's k best entries, in one heap per split.
template <class T>
struct TopKEpilogue {
  int64_t k;
  bool largest;
  int64_t total_rows;
  Candidate<T>* items;
  int64_t* sizes;

  LF_FN Heap<T> heap(int64_t split, int64_t row_id) const {
    return {items + (split * total_rows + row_id) * k, sizes[split * total_rows + row_id], k};
  }
  // As in torch.topk, NaN counts as the largest.
  template <class N>
  LF_FN N key(const N& distance) const {
    const N ordered = minimum(N(INFINITY), distance);
    return largest ? -ordered : ordered;
  }
  LF_FN T distance(T key) const { return abs(key) < T(INFINITY) ? abs(key) : T(NAN); }
};

// Four values per row in four planes, so that a vector of rows loads at once.
template <template <class> class Record, class T>
struct Planes {
  T* data;
  int64_t size;  // of a plane

  template <class F>
  LF_FN auto get(int64_t index, const F& load) const {
    const T* at = data + index;
    return Record<decltype(load(at))>{load(at), load(at + size), load(at + 2 * size),
                                      load(at + 3 * size)};
  }
  LF_FN Record<T> get(int64_t index) const {
    return get(index, [](const T* at) { return *at; });
  }
  template <class N, class F>
  LF_FN void set(int64_t index, const Record<N>& record, const F& store) const {
    const auto& [first, second, third, fourth] = record;
    store(first, data + index);
    store(second, data + index + size);
    store(third, data + index + 2 * size);
    store(fourth, data + index + 3 * size);
  }
  LF_FN void set(int64_t index, const Record<T>& record) const {
    set(index, record, [](T value, T* at) { *at = value; });
  }
};

// The column that row `row` is paired with; -1 if it is ignored.
template <class T>
LF_FN int64_t target_of(const InfoNceOptions<T>& options, int64_t row_id, int64_t row) {
  if (!options.target) return row;
  const int64_t target = options.target[row_id];
  if (target == options.ignore_index) return -1;
  return target < 0 ? INT64_MAX : target;
}

// Folds each row, and each column if symmetric, into a Softmin per split. The target's entry is
// always recomputed, and goes to `target_expm1_dist`.
template <class T>
struct SoftminEpilogue {
  InfoNceOptions<T> options;
  Planes<Softmin, T> rows;     // (row splits, batch, n)
  Planes<Softmin, T> columns;  // (column splits, batch, m)
  T* target_expm1_dist;
};

struct NoColumn {};

// The backward pass asks one of the Weights below for ∂loss/∂value at each entry: `row` and
// `column` once for each, then the row's `weight`. These come from a matrix.
template <class T, PairValue Value>
struct MatrixWeights {
  static constexpr PairValue kValue = Value;
  Source grad_output;

  struct Row {
    const void* data;
    Format format;

    template <class At, class N>
    LF_DEVICE_FN N weight(const At& at, NoColumn /*column*/, const N& /*expm1_dist*/) const {
      N value;
      with_format<T, true>(data, format, [&](auto* row) { value = at.load(row); });
      return value;
    }
  };
  template <class At>
  LF_FN NoColumn column(int64_t /*batch*/, const At& /*at*/) const {
    return {};
  }
  LF_FN Row row(int64_t batch, int64_t index, const Curvature<T>& /*curv*/) const {
    const int64_t offset = offset_of(grad_output, batch, index) * bytes_of<T>(grad_output.format);
    return {static_cast<const char*>(grad_output.data) + offset, grad_output.format};
  }
};

template <class T, bool Symmetric>
struct SoftmaxWeights {
  static constexpr PairValue kValue = PairValue::kDistance;
  InfoNceOptions<T> options;
  int64_t n;
  Planes<SoftmaxSlope, T> rows;
  Planes<SoftmaxSlope, T> columns;

  struct Row {
    SoftmaxSlope<T> own;
    int64_t target;
    T sharpness;

    template <class At, class Column, class N>
    LF_DEVICE_FN N weight(const At& at, const Column& column, const N& expm1_dist) const {
      const SoftmaxSlope<N> slope{own.nearest, own.soft, own.flat, own.at_target};
      N elsewhere = slope.elsewhere(expm1_dist, sharpness);
      N at_target = slope.at_target;
      if constexpr (Symmetric) {
        const SoftmaxSlope<N> down{column.nearest, column.soft, column.flat, column.at_target};
        elsewhere = elsewhere + down.elsewhere(expm1_dist, sharpness);
        at_target = at_target + down.at_target;
      }
      return where(at.is(target), at_target, elsewhere);
    }
  };
  template <class At>
  LF_DEVICE_FN auto column(int64_t batch, const At& at) const {
    if constexpr (Symmetric) {
      return columns.get(batch * n, [&](const T* from) { return at.load(from); });
    } else {
      return NoColumn{};
    }
  }
  LF_FN Row row(int64_t batch, int64_t index, const Curvature<T>& curv) const {
    const int64_t row_id = batch * n + index;
    return {rows.get(row_id), target_of(options, row_id, index),
            curv.inverse_root / positive_value(options.temperature)};
  }
};

// Scores are not functions of their gaps, so they have a gradient of their own.
template <class T>
struct ScoreWeights : MatrixWeights<T, PairValue::kScore> {
  template <class N, class Flag>
  static LF_FN EntryGrad<N> entry_grad(const Curvature<T>& curv, const Polar<N>& x,
                                       const Polar<N>& y, const AngleTerms<N>& terms,
                                       const Flag& flipped, const N& weight) {
    const EntryGrad<N> grad = angle_grad(curv, y, x, terms, flipped, -weight);
    return {grad.angular, grad.radial_y, grad.radial_x, grad.log_curv};
  }
};

// Partial sums of κ·∂loss/∂κ, in device memory.
struct GradCurvSums {
  double* data;
  int64_t count;
};

// What the ops add up over their rows.
struct Totals {
  double log_curv = 0;
  double temperature = 0;
  double loss = 0;
  double counted = 0;

  friend LF_FN Totals operator+(const Totals& a, const Totals& b) {
    return {a.log_curv + b.log_curv, a.temperature + b.temperature, a.loss + b.loss,
            a.counted + b.counted};
  }
};

// The gradients of curvature and temperature, as terms still to be added.
template <class T>
struct ScalarGradients {
  Scalar<T> curv;
  PairGradients<T> grads;
  GradCurvSums grad_curv_sums;
  const T* temperature_terms = nullptr;
  int64_t total_rows = 0;

  int64_t count() const { return max(total_rows, grad_curv_sums.count); }
  LF_FN Totals term(int64_t index) const {
    return {index < grad_curv_sums.count ? grad_curv_sums.data[index] : 0.0,
            index < total_rows ? double(temperature_terms[index]) : 0.0};
  }
  LF_FN void finish(const Totals& totals) const {
    if (grads.curv) *grads.curv = T(totals.log_curv / positive_value(curv));
    if (grads.temperature) *grads.temperature = T(totals.temperature);
  }
};

template <class Engine, class T>
void finish_scalars(Engine& engine, const ScalarGradients<T>& scalars) {
  if (!scalars.grads.curv && !scalars.grads.temperature) return;
  engine.total(
      scalars.count(), [=] LF_LAMBDA(int64_t index) { return scalars.term(index); },
      [=] LF_LAMBDA(const Totals& totals) { scalars.finish(totals); });
}

}  // namespace lf::inline LF_TARGET

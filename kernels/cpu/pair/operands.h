// The pair engine's passes over whole rows on the CPU: preparing them, and finishing gradients.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernels/cpu/pair/centres.h"
#include "kernels/drivers/pair/side.h"

namespace lf::inline LF_TARGET {

// Where one side's gradient gathers.
template <class T>
struct GradAccumulator {
  SplitSums<T> angular;  // see RowGradient
  SplitSums<T> radial;
  T* products = nullptr;  // Σ g·z, for each split
  int64_t batch_stride = 0;
  int64_t row_stride = 0;

  T* at(const Side<T>& side, int64_t split, int64_t batch, int64_t row) const {
    if (!products) return nullptr;
    return products + (split * side.total_rows + row) * row_stride + batch * batch_stride;
  }
};

// One side is packed for the matrix product. Without centring that is the shorter, and the other is
// read where it lies. With several centres, a copy of z goes on with a column for each, and has ρ
// in its own: the backward products then also give Σ g·ρ for each centre.
template <class T>
class PairOperands {
  using V = Vec<T>;
  using F64 = Vec<double>;
  static constexpr int kLanes = V::kLanes;

 public:
  const int64_t dim;
  const Centres<T> centres;
  const int64_t product_width;  // of the backward products
  // Of copies: an odd number of cache lines once rows are long, to spread them over the cache.
  const int64_t stride;
  const T curv;
  const Side<T> x;
  const Side<T> y;
  const bool packs_x;
  Memberships<T> x_memberships;
  Memberships<T> y_memberships;
  Strided<T> x_z;
  Strided<T> y_z;

  PairOperands(Context& context, const PairProblem<T>& problem, bool backward)
      : dim(problem.dim),
        centres(context, problem),
        product_width(clustered() ? centre_column() + round_up(centres.most(), kLanes) : dim),
        stride(product_width <= 64 ? round_up(product_width, kLanes)
                                   : (ceil_div(product_width, kCacheLine) | 1) * kCacheLine),
        curv(positive_value(problem.curv)),
        x(context, problem.x, problem.batch, problem.n, problem.n),
        y(context, problem.y, problem.batch, problem.m, round_up(problem.m, kLanes)),
        packs_x(!centred() && problem.n < problem.m && dim > kLanes),
        x_z(problem.x),
        y_z(problem.y),
        context_(context),
        batch_(problem.batch),
        packed_pitch_(round_up(packs_x ? problem.n : problem.m, kLanes)),
        packed_(allocate<T>(context, batch_ * packed_pitch_ * dim)),
        zeros_(allocate<T>(context, stride)) {
    std::memset(zeros_, 0, stride * sizeof(T));
    if (clustered()) {
      x_memberships = {context, x.total_rows, true};
      y_memberships = {context, y.total_rows, false};
      // Tiles read whole vectors.
      std::fill_n(x_memberships.halves, kMaxCentres * x.total_rows, 0);
      std::fill_n(y_memberships.halves, kMaxCentres * y.total_rows, 0);
      std::fill_n(y_memberships.centre, y.total_rows, 0);
    }
    // The backward products read whole vectors, and need zeros for an unusable row.
    const bool copies = centred() || (backward && dim < kLanes);
    if (!prepare_all(copies, backward) && !copies && backward) prepare_all(true, true);
  }

  bool centred() const { return centres.most() > 0; }
  bool clustered() const { return centres.most() > 1; }
  int64_t centre_column() const { return round_up(dim, kLanes); }
  // Tiles start at multiples of this.
  int64_t row_step() const { return packs_x ? kLanes : 1; }
  // (rows / lanes, dim, lanes)
  T* packed_at(int64_t batch, int64_t first) const {
    return packed_ + (batch * packed_pitch_ + first) * dim;
  }

  void write_gradient(const Side<T>& side, const GradAccumulator<T>& accumulator, T* out,
                      int time_column) const {
    const int64_t splits = accumulator.radial.splits;
    run_ranges(context_, batch_ * side.count, 1, (1 + splits) * dim + 100, [&](Range range) {
      for (int64_t index = range.begin; index < range.end; ++index) {
        const int64_t batch = index / side.count;
        const int64_t row = index % side.count;
        const int64_t row_id = batch * side.pitch + row;
        const T* products = accumulator.at(side, 0, batch, row);
        const int64_t split_stride = side.total_rows * accumulator.row_stride;
        const int count = centres.count(batch);
        double by_centre[kMaxCentres];
        double angular = by_centre[0] = clustered() ? 0 : accumulator.angular.sum(row_id);
        for (int k = 0; clustered() && k < count; ++k) {
          by_centre[k] = 0;
          for (int64_t split = 0; split < splits; ++split)
            by_centre[k] += products[split * split_stride + centre_column() + k];
          angular += by_centre[k];
        }
        const RowGradient gradient(side.norm[row_id], curv, angular,
                                   accumulator.radial.sum(row_id));
        const T* source = row_at(side.source, batch, row);
        T* to = out + index * (dim + time_column) + time_column;
        if (time_column > 0) to[-1] = 0;
        const auto write = [&]<class N>(N) {
          for_each_vector<N>(dim, [&](int64_t at, auto... lanes) {
            N others = N::load(products + at, lanes...);
            for (int64_t split = 1; split < splits; ++split)
              others = others + N::load(products + split * split_stride + at);
            if constexpr (!kSingle<N>) {
              for (int k = 0; k < count; ++k)
                others = fma(N::load(centres.at(batch, k) + at, lanes...), by_centre[k], others);
            }
            gradient.element(N::load(source + at, lanes...), others).store(to + at, lanes...);
          });
        };
        // Only taking the centres back out needs double.
        centred() ? write(F64{}) : write(V{});
      }
    });
  }

 private:
  static constexpr int64_t kCacheLine = 64 / sizeof(T);

  // Returns whether every row is usable.
  bool prepare_all(bool copies, bool backward) {
    const int64_t prepared = x.total_rows + y.total_rows;
    const int64_t parts = useful_threads(context_, prepared * ((copies ? 3 : 1) * dim + 50));
    const auto copy_of = [&](const Side<T>& side, Strided<T>& z) {
      T* data = allocate<T>(context_, side.total_rows * stride);
      z = {data, side.pitch * stride, stride};
      return data;
    };
    T* const x_copy = copies ? copy_of(x, x_z) : nullptr;
    T* const y_copy = copies && backward ? copy_of(y, y_z) : nullptr;
    T* const scratch =
        copies && !backward ? allocate<T>(context_, parts * kLanes * stride) : nullptr;
    std::atomic<bool> all_usable = true;
    run_tasks(context_, parts, [&](int64_t part) {
      for (const Side<T>* side : {&x, &y}) {
        T* const copy = side == &x ? x_copy : y_copy;
        const int64_t per_batch = ceil_div(side->count, kLanes);
        const Range groups = part_of(batch_ * per_batch, 1, parts, part);
        for (int64_t group = groups.begin; group < groups.end; ++group) {
          const int64_t batch = group / per_batch;
          const int64_t first = group % per_batch * kLanes;
          T* const room = copy      ? copy + (batch * side->pitch + first) * stride
                          : scratch ? scratch + part * kLanes * stride
                                    : nullptr;
          if (!prepare(*side, batch, first, min(kLanes, side->count - first), room))
            all_usable = false;
        }
      }
    });
    return all_usable;
  }

  // Up to a vector's worth of rows. Their z is written to `room` unless that is null. The rows
  // that pad y become the origin. Returns whether every row is usable.
  bool prepare(const Side<T>& side, int64_t batch, int64_t first, int64_t count, T* room) const {
    const T* z[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      z[lane] = lane < count ? row_at(side.source, batch, first + lane) : zeros_;
    const int64_t total_rows = &side == &y ? kLanes : count;
    bool all_usable = true;
    for (int64_t lead = 0; lead < total_rows; lead += F64::kLanes) {
      const int real = static_cast<int>(max(0, min(F64::kLanes, count - lead)));
      const auto sum_of = [&](const auto& terms) {
        F64 each[F64::kLanes];
        for (int k = 0; k < F64::kLanes; ++k) each[k] = k < real ? terms(k, z[lead + k]) : 0;
        return sum_each(each);
      };
      F64 squared_z = sum_of([&](int, const T* row) { return dot_f64(row, row, dim); });
      const auto usable = usable_row<T>(squared_z);
      all_usable &= lane_bits(!usable) == 0;
      const F64 norm = row_norm<T>(squared_z);
      F64 key = NAN;
      for (int k = 0; room && k < real; ++k) {
        if (norm[k] == 0) z[lead + k] = zeros_;
      }
      if (centred()) {
        key = sum_of([&](int, const T* row) { return centres.key_terms(row); });
        squared_z = sum_of([&](int k, const T* row) {
          return centre(side, batch, first + lead + k, row, norm[k], room + (lead + k) * stride);
        });
        squared_z = F64::from_lanes([&](int k) {
          if (k >= real || !on_centre<T>(norm[k], squared_z[k])) return squared_z[k];
          std::memset(room + (lead + k) * stride, 0, dim * sizeof(T));
          return 0.0;
        });
      }
      for (int k = 0; room && k < real; ++k) {
        T* const copy = room + (lead + k) * stride;
        const T* const row = std::exchange(z[lead + k], copy);
        for_each_vector<V>(centred() ? 0 : dim, [=](int64_t at, auto... lanes) {
          V::load(row + at, lanes...).store(copy + at);
        });
      }
      const int stored = static_cast<int>(min(F64::kLanes, total_rows - lead));
      side.set(batch * side.pitch + first + lead, make_polar<T>(usable, norm, squared_z, key, curv),
               [stored](F64 value, auto* at) { value.store(at, stored); });
    }
    if ((&side == &x) == packs_x) pack(z, packed_at(batch, first));
    return all_usable;
  }

  // Writes a row's z, and returns the terms of its squared norm.
  F64 centre(const Side<T>& side, int64_t batch, int64_t index, const T* row, double norm,
             T* z) const {
    int own = 0;
    if (clustered()) {
      own = centres.assign(row, norm, batch, z, &side == &x ? x_memberships : y_memberships,
                           batch * side.pitch + index);
      std::fill(z + centre_column(), z + product_width, 0);
      z[centre_column() + own] = T(norm);
    }
    return centres.subtract(row, norm, centres.at(batch, own), z);
  }

  [[gnu::flatten]] void pack(const T* const* z, T* packed) const {
    for_each_vector<V>(dim, [&](int64_t at, auto... lanes) {
      transpose_square<T>([&](int lane) { return V::load(z[lane] + at, lanes...); },
                          min(kLanes, dim - at),
                          [&](int k, V value) { value.store(packed + (at + k) * kLanes); });
    });
  }

  Context& context_;
  const int64_t batch_;
  const int64_t packed_pitch_;
  T* const packed_;
  T* const zeros_;
};

}  // namespace lf::inline LF_TARGET

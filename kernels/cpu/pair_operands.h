// The pair engine's passes over whole rows on the CPU: preparing them, and finishing gradients.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernels/cpu/pair_centres.h"

namespace lf::inline LF_TARGET {

// Where one side's gradient gathers.
template <class T>
struct Gathered {
  LineSums<T> sums;
  T* products = nullptr;  // Σ pull·z_other, for each slot
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  bool finishes = false;  // they lie in the gradient itself, and a line's last one finishes it

  T* at(const Side<T>& side, int64_t slot, int64_t batch, int64_t row) const {
    return products + (slot * side.lines + row) * row_stride + batch * batch_stride;
  }
};

// Given to operands that are only pulled on, and so need nothing else of their rows.
struct KnownNorms {
  const double* x = nullptr;
  const double* y = nullptr;
};

struct OperandOptions {
  bool backward;
  bool may_centre;
  KnownNorms known;
  // Whether a single worker has each row of x, and of y.
  bool owns_x;
  bool owns_y;
};

// One side is packed for the matrix product. Without centring that is the shorter, and the other is
// read where it lies.
template <class T>
class PairOperands {
  using V = Vec<T>;
  using Wide = Vec<double>;
  static constexpr int kLanes = V::kLanes;

 public:
  const int64_t dim;
  const int64_t
      stride;  // of copies; an odd number of cache lines once rows are long, to spread them
  const T curv;
  const Side<T> x;
  const Side<T> y;
  const Centres<T> centres;
  const bool packs_x;
  const bool thin;  // that side is so short that it is not packed after all
  Strided<T> x_z;
  Strided<T> y_z;

  PairOperands(Context& context, const PairProblem<T>& problem, const OperandOptions& options)
      : dim(problem.dim),
        stride(dim <= 64 ? round_up(dim, kLanes) : (ceil_div(dim, kLine) | 1) * kLine),
        curv(positive_value(problem.curv)),
        x(context, problem.x, problem.batch, problem.n, problem.n),
        y(context, problem.y, problem.batch, problem.m, round_up(problem.m, kLanes)),
        centres(context, problem, options.may_centre),
        packs_x(!centred() && problem.n < problem.m && dim > kLanes),
        thin(least(problem.n, problem.m) <= kLanes / 2 &&
             dim >= kLanes * least(problem.n, problem.m)),
        x_z(problem.x),
        y_z(problem.y),
        context_(context),
        batch_(problem.batch),
        packed_pitch_(thin || options.known.x ? 0
                                              : round_up(packs_x ? problem.n : problem.m, kLanes)),
        packed_(allocate<T>(context, batch_ * packed_pitch_ * dim)),
        zeros_(allocate<T>(context, stride)) {
    std::memset(zeros_, 0, stride * sizeof(T));
    if (!centred() && !options.backward && (packs_x ? options.owns_y : options.owns_x))
      deferred_ = packs_x ? &y : &x;
    // The backward products read whole vectors, and need zeros for an unusable row.
    const bool copies = centred() || (options.backward && dim < kLanes);
    if (!copies && options.known.x && adopt(x, options.known.x) && adopt(y, options.known.y))
      return;
    if (!prepare_all(copies, options.backward) && !copies && options.backward)
      prepare_all(true, true);
  }

  bool centred() const { return centres.used(); }
  // Tiles start at multiples of this.
  int64_t row_step() const { return packs_x ? kLanes : 1; }
  // (lines / lanes, dim, lanes)
  T* packed_at(int64_t batch, int64_t first) const {
    return packed_ + (batch * packed_pitch_ + first) * dim;
  }

  // A long side is prepared as the tiles reach it, so that it comes from memory once.
  void approach_rows(int64_t batch, Range rows) const { approach(x, batch, rows); }
  void approach_columns(int64_t batch, Range columns) const { approach(y, batch, columns); }

  void write_gradient(const Side<T>& side, const Gathered<T>& gathered, T* out,
                      int time_column) const {
    const int64_t slots = gathered.sums.slots;
    run_ranges(context_, batch_ * side.count, 1, (1 + slots) * dim + 100, [&](Range range) {
      for (int64_t index = range.begin; index < range.end; ++index) {
        const int64_t batch = index / side.count;
        const int64_t row = index % side.count;
        const RowGradient gradient = gathered.sums.gradient(side, batch * side.pitch + row, curv);
        const T* source = row_at(side.source, batch, row);
        T* to = out + index * (dim + time_column) + time_column;
        if (time_column > 0) to[-1] = 0;
        const T* products = gathered.at(side, 0, batch, row);
        const int64_t slot_stride = side.lines * gathered.row_stride;
        const auto write = [&]<class N>(N, const auto& centre_at) {
          for_each_vector<N>(dim, [=](int64_t at, auto... lanes) {
            N product = N::load(products + at, lanes...);
            for (int64_t slot = 1; slot < slots; ++slot)
              product = product + N::load(products + slot * slot_stride + at);
            gradient.element(N::load(source + at, lanes...), centre_at(at, lanes...), product)
                .store(to + at, lanes...);
          });
        };
        // Only taking the centre back out needs double.
        if (centred()) {
          write(Wide{}, [centre = centres.at(batch)](int64_t at, auto... lanes) {
            return Wide::load(centre + at, lanes...);
          });
        } else {
          write(V{}, [](auto...) { return V(0); });
        }
      }
    });
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);

  // Returns whether every row is surely usable. One that is not has the origin's norm.
  static bool adopt(const Side<T>& side, const double* norms) {
    std::copy_n(norms, side.count, side.norm);
    return std::count(norms, norms + side.count, 0.0) == 0;
  }

  // Returns whether every row is usable.
  bool prepare_all(bool copies, bool backward) {
    const int64_t prepared = (deferred_ == &x ? 0 : x.lines) + (deferred_ == &y ? 0 : y.lines);
    const int64_t parts = useful_threads(context_, prepared * ((copies ? 3 : 1) * dim + 50));
    const auto copy_of = [&](const Side<T>& side, Strided<T>& z) {
      T* data = allocate<T>(context_, side.lines * stride);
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
        if (side == deferred_) continue;
        T* const copy = side == &x ? x_copy : y_copy;
        const int64_t per_batch = ceil_div(side->count, kLanes);
        const Range groups = part_of(batch_ * per_batch, 1, parts, part);
        for (int64_t group = groups.begin; group < groups.end; ++group) {
          const int64_t batch = group / per_batch;
          const int64_t first = group % per_batch * kLanes;
          T* const room = copy      ? copy + (batch * side->pitch + first) * stride
                          : scratch ? scratch + part * kLanes * stride
                                    : nullptr;
          if (!prepare(*side, batch, first, least(kLanes, side->count - first), room))
            all_usable = false;
        }
      }
    });
    return all_usable;
  }

  void approach(const Side<T>& side, int64_t batch, Range rows) const {
    for (int64_t first = rows.begin; &side == deferred_ && first < rows.end; first += kLanes) {
      prepare(side, batch, first, least(kLanes, rows.end - first), nullptr);
    }
  }

  // Up to a vector's worth of rows. Their z is written to `room` unless that is null. The lines
  // that pad y become the origin. Returns whether every row is usable.
  bool prepare(const Side<T>& side, int64_t batch, int64_t first, int64_t count, T* room) const {
    const T* z[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      z[lane] = lane < count ? row_at(side.source, batch, first + lane) : zeros_;
    const int64_t lines = &side == &y ? kLanes : count;
    bool all_usable = true;
    for (int64_t lead = 0; lead < lines; lead += Wide::kLanes) {
      const int real = static_cast<int>(most(0, least(Wide::kLanes, count - lead)));
      const auto sum_of = [&](const auto& terms) {
        Wide each[Wide::kLanes];
        for (int k = 0; k < Wide::kLanes; ++k) each[k] = k < real ? terms(k, z[lead + k]) : 0;
        return sum_each(each);
      };
      Wide squared_z = sum_of([&](int, const T* row) { return wide_product(row, row, dim); });
      const auto usable = usable_row<T>(squared_z);
      all_usable &= lane_bits(!usable) == 0;
      const Wide norm = row_norm<T>(squared_z);
      Wide key = NAN;
      for (int k = 0; room && k < real; ++k) {
        if (norm[k] == 0) z[lead + k] = zeros_;
      }
      if (centred()) {
        key = sum_of([&](int, const T* row) { return centres.key_terms(row); });
        squared_z = sum_of([&](int k, const T* row) {
          return centres.subtract(row, norm[k], batch, room + (lead + k) * stride);
        });
      }
      for (int k = 0; room && k < real; ++k) {
        T* const copy = room + (lead + k) * stride;
        const T* const row = std::exchange(z[lead + k], copy);
        for_each_vector<V>(centred() ? 0 : dim, [=](int64_t at, auto... lanes) {
          V::load(row + at, lanes...).store(copy + at);
        });
      }
      const int stored = static_cast<int>(least(Wide::kLanes, lines - lead));
      side.set(batch * side.pitch + first + lead, make_polar<T>(usable, norm, squared_z, key, curv),
               [stored](Wide value, auto* at) { value.store(at, stored); });
    }
    if ((&side == &x) == packs_x && packed_pitch_ > 0) pack(z, packed_at(batch, first));
    return all_usable;
  }

  [[gnu::flatten]] void pack(const T* const* z, T* packed) const {
    for_each_vector<V>(dim, [&](int64_t at, auto... lanes) {
      transpose_square<T>([&](int lane) { return V::load(z[lane] + at, lanes...); },
                          least(kLanes, dim - at),
                          [&](int k, V value) { value.store(packed + (at + k) * kLanes); });
    });
  }

  Context& context_;
  const int64_t batch_;
  const int64_t packed_pitch_;
  T* const packed_;
  T* const zeros_;
  const Side<T>* deferred_ = nullptr;
};

}  // namespace lf::inline LF_TARGET

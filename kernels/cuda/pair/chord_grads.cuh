// The gradients of recomputed entries on the GPU, which go along their chords.
#pragma once

#include "kernels/cuda/pair/operands.cuh"

namespace lf::inline LF_TARGET {

// A bit for each entry of a panel, in words along its rows or along its columns.
struct Marks {
  unsigned* data = nullptr;  // (batches, rows, words)
  int total_rows = 0;
  int words = 0;

  __device__ unsigned* of(int64_t batch, int row_id) const {
    return data + (batch * total_rows + row_id) * words;
  }
};

// A panel's gradients. Recomputed entries would cancel in the matrix products, so they are 0 there,
// and are marked and kept in `recomputed`.
template <class T>
struct GradPanel {
  T* entry_grads = nullptr;  // or `planes`, on the tensor-core path
  HighLowPlanes planes{};
  T* recomputed = nullptr;
  bool* flipped = nullptr;  // beside `recomputed`, for angles: whether the chord turns y round
  Marks rows{};
  Marks columns{};
};

// The components that a lane of add_chord_grads holds at a time.
inline constexpr int kChordItems = 8;

// Adds the gradients of a panel's recomputed entries along their chords, and clears their marks. A
// warp owns a row of x, or of y.
template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    add_chord_grads(PairOperands<T> operands, Panel<T> panel, GradPanel<T> entry_grads,
                    T* x_products, T* y_products) {
  const int64_t x_warps = x_products ? panel.batches * panel.rows : 0;
  const int64_t y_warps = y_products ? panel.batches * panel.columns : 0;
  const bool is_x = warp_in_grid() < x_warps;
  const int64_t index = warp_in_grid() - (is_x ? 0 : x_warps);
  if (!is_x && index >= y_warps) return;

  const Side<T> own = is_x ? operands.x.side : operands.y.side;
  const Side<T> other = is_x ? operands.y.side : operands.x.side;
  const Marks marks = is_x ? entry_grads.rows : entry_grads.columns;
  const int count = is_x ? panel.rows : panel.columns;
  const int local_batch = static_cast<int>(index) / count;
  const int row_id = static_cast<int>(index) % count;
  const int64_t batch = panel.first_batch + local_batch;
  const int64_t row = (is_x ? panel.first_row : panel.first_column) + row_id;
  const int64_t first_partner = is_x ? panel.first_column : panel.first_row;
  T* const products = (is_x ? x_products : y_products) + index * operands.stride;

  const T* const own_row = row_at(own.source, batch, row);
  const T* const partners = row_at(other.source, batch, first_partner);

  // Each lane prepares the chord of the next mark in its word, and the warp takes them in turn.
  const auto add_words = [&](int word, unsigned bits, int first) {
    // Calls body(item, component) for this lane's components from `first` on.
    const auto for_each_item = [&](const auto& body) {
      LF_UNROLL
      for (int k = 0; k < kChordItems; ++k) {
        if (k == kChordItems / 4 && first + k * kWarp >= operands.dim) break;
        body(k, min(first + k * kWarp + lane_index(), operands.dim - 1));
      }
    };
    T elements[kChordItems];
    T sums[kChordItems] = {};
    for_each_item([&](int k, int at) { elements[k] = own_row[at]; });
    for (; __any_sync(kAllLanes, bits != 0); bits &= bits - 1) {
      const int partner = word * kWarp + __ffs(static_cast<int>(bits)) - 1;
      const int64_t entry =
          (int64_t{local_batch} * panel.rows + (is_x ? row_id : partner)) * panel.stride +
          (is_x ? partner : row_id);
      const T grad = bits != 0 ? entry_grads.recomputed[entry] : T(0);
      const Chord<T> chord(
          grad != 0 ? other.norm[batch * other.count + first_partner + partner] : 1,
          own.norm[batch * own.count + row], positive_value(operands.curv),
          grad != 0 && entry_grads.flipped && entry_grads.flipped[entry]);
      for_each_bit(__ballot_sync(kAllLanes, grad != 0), [&](int lane) {
        const T* const across = partners + from_lane(partner, lane) * other.source.inner_stride;
        const T scale = from_lane(-grad * chord.y_slope(), lane);
        const T high = from_lane(chord.high, lane);
        const T low = from_lane(chord.low, lane);
        for_each_item([&](int k, int at) {
          sums[k] = fma(scale, chord_element(high, low, across[at], elements[k]), sums[k]);
        });
      });
    }
    for_each_item([&](int k, int at) {
      if (first + k * kWarp + lane_index() < operands.dim) products[at] += sums[k];
    });
  };
  for (int first_word = 0; first_word < marks.words; first_word += kWarp) {
    const int word = first_word + lane_index();
    const unsigned bits = word < marks.words ? marks.of(local_batch, row_id)[word] : 0;
    if (!__any_sync(kAllLanes, bits != 0)) continue;
    if (bits != 0) marks.of(local_batch, row_id)[word] = 0;
    for (int first = 0; first < operands.dim; first += kChordItems * kWarp)
      add_words(word, bits, first);
  }
}

}  // namespace lf::inline LF_TARGET

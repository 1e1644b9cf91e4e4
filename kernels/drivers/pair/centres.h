// How the centres of math/pair/polar.h are chosen. Any choice is right; a good one leaves few
// entries to recompute.
//
// The first is the mean direction of a sample of y. Sample rows that lie far closer to each other
// than to that mean form a cluster, which gets its own mean as a centre. Distances within the
// sample come from short sketches. Each row of either side then takes its nearest centre.
#pragma once

#include <bit>

#include "kernels/api/indexing.h"
#include "kernels/api/pair.h"
#include "kernels/math/pair/polar.h"

namespace lf::inline LF_TARGET {

inline constexpr int kCentreSample = 64;
inline constexpr int kMaxCentres = 16;
inline constexpr int kSketchSize = 32;

// A bit for each row of the sample.
using SampleSet = std::uint64_t;

// Against few rows, centring a row costs more than recomputing all of its entries would.
template <class T>
bool worth_centring(const PairProblem<T>& problem) {
  return min(problem.n, problem.m) >= 48 && problem.n * problem.m >= 16384;
}

LF_FN std::uint32_t scrambled(std::uint32_t bits) {
  bits = (bits + 1) * 0x9E3779B1U;
  return (bits ^ bits >> 15) * 0x85EBCA6BU;
}

// A row from the k-th of `sample` equal stretches. Even spacing could pick every outlier.
LF_FN int64_t sample_row(int k, int sample, int64_t count) {
  const int64_t stretch = count / sample;
  return k * count / sample + (scrambled(k) >> 16) * stretch / 65536;
}

// Component `at` goes into entry at % kSketchSize of a sketch, with this sign.
LF_FN float sketch_sign(int64_t at) {
  return scrambled(static_cast<std::uint32_t>(at)) >> 31 != 0 ? -1 : 1;
}

// Of two sketches, about the first centre: their entry's gap would be under 8% of its scale.
template <class N>
LF_FN auto are_neighbours(const N& product, const N& squares) {
  return product > N(0.46F) * squares;
}

// The first row of a cluster stands for it.
LF_FN int cluster_size(int k, SampleSet neighbours) {
  const SampleSet earlier = (SampleSet{1} << k) - 1;
#ifdef __CUDA_ARCH__
  const int size = __popcll(neighbours);  // nvcc accepts std::popcount here, and drops it
#else
  const int size = std::popcount(neighbours);
#endif
  return (neighbours & earlier) == 0 && size >= 2 ? size : 0;
}

// The centre that sample row k supplies, the largest cluster first; 0 if it supplies none.
LF_FN int centre_from(int k, const int* cluster_sizes) {
  if (cluster_sizes[k] == 0) return 0;
  int centre = 1;
  int largest = 0;
  for (int other = 0; other < kCentreSample; ++other) {
    centre += cluster_sizes[other] + int{other < k} > cluster_sizes[k];
    largest = max(largest, cluster_sizes[other]);
  }
  // Pairs also come by chance, so they alone do not make a batch pay for several centres.
  return largest > 2 && centre < kMaxCentres ? centre : 0;
}

struct CentreTable {
  int64_t dim = 0;
  int* counts = nullptr;          // (batch,); null for no centring
  double* centres = nullptr;      // (batch, kMaxCentres, dim)
  double* separations = nullptr;  // (batch, kMaxCentres, kMaxCentres), squared
  double* key_weights = nullptr;  // (dim,)

  CentreTable() = default;
  CentreTable(Context& context, int64_t batch, int64_t dim)
      : dim(dim),
        counts(allocate<int>(context, batch)),
        centres(allocate<double>(context, batch * kMaxCentres * dim)),
        separations(allocate<double>(context, batch * kMaxCentres * kMaxCentres)),
        key_weights(allocate<double>(context, dim)) {}

  LF_FN int count(int64_t batch) const { return counts ? counts[batch] : 0; }
  LF_FN double* at(int64_t batch, int centre) const {
    return centres + (batch * kMaxCentres + centre) * dim;
  }
  LF_FN double& separation(int64_t batch, int a, int b) const {
    return separations[(batch * kMaxCentres + a) * kMaxCentres + b];
  }
};

// Where there are several centres: each row's own, and its cross_half towards each. A row of x has
// these together, and the rows of y have a plane for each centre, which is how a tile reads them.
template <class T>
struct Memberships {
  T* centre = nullptr;
  T* halves = nullptr;
  int64_t row_stride = 0;
  int64_t centre_stride = 0;

  Memberships() = default;
  Memberships(Context& context, int64_t total_rows, bool is_x)
      : centre(allocate<T>(context, total_rows)),
        halves(allocate<T>(context, kMaxCentres * total_rows)),
        row_stride(is_x ? kMaxCentres : 1),
        centre_stride(is_x ? 1 : total_rows) {}

  LF_FN T& half(int64_t row_id, int towards) const {
    return halves[row_id * row_stride + towards * centre_stride];
  }
};

}  // namespace lf::inline LF_TARGET

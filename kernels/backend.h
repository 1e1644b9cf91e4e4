// The whole interface between the torch glue and a back end: plain structs and function pointers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lf {

using std::int64_t;

// What a kernel borrows from its caller for the length of one call.
class Context {
 public:
  using Task = void (*)(const void* closure, int64_t index);

  // Uninitialised device memory, 64-byte aligned, that lives as long as the context.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual int threads() = 0;
  virtual void parallel_for(int64_t count, Task task, const void* closure) = 0;
  // Throws if the user has asked to stop. Long loops on the host call it, from any thread.
  virtual void check_interrupt() {}
  virtual void* stream() = 0;       // cudaStream_t
  virtual void* blas_handle() = 0;  // cublasHandle_t, bound to stream()

 protected:
  ~Context() = default;
};

// Rows on a two-level grid. A stride of 0 broadcasts; the elements of a row are adjacent.
template <class T>
struct Strided {
  const T* data = nullptr;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;

  bool operator==(const Strided&) const = default;
};

// A constant, or (when `data` is set) values in device memory.
template <class T>
struct Scalar : Strided<T> {
  T constant = 0;
};

// How the rows of a float problem lie in memory. Only a back end that `reads_halves` is given the
// 16-bit formats.
enum class Format { kNative, kFloat16, kBfloat16 };

struct Source : Strided<void> {
  Format format = Format::kNative;
  // Other than 1 only on a back end that `reads_columns`, and then inner_stride is 1.
  int64_t element_stride = 1;
};

// Contiguous, with one entry per broadcast row; null if it is not wanted.
struct Destination {
  void* data = nullptr;
  Format format = Format::kNative;
};

inline constexpr int kMaxRows = 3;
inline constexpr int kMaxResults = 2;

template <class T>
struct RowProblem {
  int op = 0;  // index into RowOps
  int64_t outer = 0;
  int64_t inner = 0;
  int64_t dim = 0;          // space components
  bool space_only = false;  // points and tangents have no time column
  Source rows[kMaxRows];    // at the first space component
  Scalar<T> curv;
  Scalar<T> param;
};

// The upstream gradient of one term of a loss: weight · *total + *own, where `own` may be null.
template <class T>
struct Factor {
  const T* total = nullptr;
  T weight = 1;
  const T* own = nullptr;
};

// The gradient of a broadcast input, in the input's own shape and in the type computed in.
struct Summed {
  int64_t size = 0;  // in elements; 0 for a gradient with one entry per broadcast row
  int64_t width = 0;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;  // 0 or `width`
};

template <class T>
struct RowGradients {
  // For each result, in one format: at the first space component, or at the scalar.
  Source upstream[kMaxResults] = {};
  Factor<T> of_mean = {};           // in its place, for the mean of a scalar result
  Destination rows[kMaxRows] = {};  // the last input's may take the place of upstream
  T* curv = nullptr;                // one per broadcast row
  T* param = nullptr;
  Summed summed[kMaxRows] = {};  // only on a back end that `sums_broadcasts`
};

// A row op that is one step of a loss. Each row depends only on the same row of the steps before.
template <class T>
struct RowPass {
  RowProblem<T> problem;
  Destination out;
};

template <class T>
struct RowPassBackward {
  RowProblem<T> problem;
  RowGradients<T> grads;
};

template <class T>
struct PairProblem {
  int64_t batch = 0;
  int64_t n = 0;
  int64_t m = 0;
  int64_t dim = 0;
  Strided<T> x;  // (batch, n) rows, at the first space component
  Strided<T> y;  // (batch, m)
  Scalar<T> curv;
};

template <class T>
struct PairGradients {
  bool space_only = false;
  T* x = nullptr;  // (batch, n, dim + time)
  T* y = nullptr;  // (batch, m, dim + time)
  T* curv = nullptr;
  T* temperature = nullptr;
};

// kAngle is the exterior angle at x towards y, and kScore is minus the one at y towards x.
enum class PairValue { kDistance, kInner, kAngle, kScore };

constexpr bool is_angle(PairValue value) { return value >= PairValue::kAngle; }

template <class T>
struct Contrast {
  const int64_t* target = nullptr;  // (batch, n); null pairs row i with row i
  int64_t ignore_index = 0;
  Scalar<T> temperature;
  T label_smoothing = 0;
  bool symmetric = false;
};

// line_losses leaves its backward pass this many values per softmax.
inline constexpr int kSavedPerLine = 4;

// What becomes of the lines' losses.
template <class T>
struct Reduced {
  bool mean = true;
  T* loss = nullptr;
  // A second loss may join in, with one term for each line. No line is then ignored.
  const T* row_terms = nullptr;
  T* row_mean = nullptr;
  T* total = nullptr;  // loss_weight·loss + row_weight·row_mean
  T loss_weight = 1;
  T row_weight = 1;
  // If these lines are part of a mean: how many the whole counts.
  int64_t whole_count = -1;
};

inline constexpr int kScaledParts = 4;

// Scales gradients that were taken for an upstream of 1.
template <class T>
struct Scaling {
  struct Part {
    const T* from = nullptr;
    T* to = nullptr;
    int64_t size = 0;
    bool adds = false;  // to what `to` holds
  };
  Factor<T> factor;
  Part parts[kScaledParts];
};

// The backward pass of a reduced loss, whose first two parts are the gradients of x and of y.
template <class T>
struct LossBackward {
  Scaling<T> scaling;
  // Of the forward problem, unless it had batches.
  int64_t n = 0;
  int64_t m = 0;
  int64_t dim = 0;
  // Over the rows of x; null if there is none.
  const RowPassBackward<T>* before = nullptr;
  const RowPassBackward<T>* after = nullptr;
};

// Rows with labels, and a table with a row for each class.
struct Labels {
  int64_t count = 0;
  int64_t classes = 0;
  int64_t width = 0;
  const int64_t* labels = nullptr;
};

// A rollout's status has one plane of `count` integers for each of these.
enum RolloutPlane { kSteps, kPrediction, kLive, kDiverged, kRolloutPlanes };

template <class T>
struct RolloutStep {
  RowProblem<T> move;    // the op that proposes each row's next state
  PairProblem<T> pairs;  // from `state` to the prototypes
  Scalar<T> radius;      // one per row
  // The previous step's results; null at the start.
  const T* last_state = nullptr;
  const T* last_scores = nullptr;
  const int64_t* last_status = nullptr;
  T* state = nullptr;
  T* scores = nullptr;
  int64_t* status = nullptr;
};

// Callers leave out empty problems.
template <class T>
struct Kernels {
  void (*rows)(Context&, const RowProblem<T>&, Destination out);
  void (*rows_backward)(Context&, const RowProblem<T>&, const RowGradients<T>&);
  void (*pairwise)(Context&, const PairProblem<T>&, PairValue, Destination out);
  void (*pairwise_backward)(Context&, const PairProblem<T>&, PairValue, const Source& upstream,
                            const PairGradients<T>&);
  // If x is y, a row's one largest may leave out pairs that another row has.
  void (*select)(Context&, const PairProblem<T>&, int64_t k, bool largest, T* values,
                 int64_t* indices);
  void (*line_losses)(Context&, const PairProblem<T>&, const Contrast<T>&, T* losses, T* saved);
  void (*line_losses_backward)(Context&, const PairProblem<T>&, const Contrast<T>&, const T* saved,
                               const T* upstream, const PairGradients<T>&);
  // The lines' mean or sum, and its gradients. The passes come first, and may write x.
  void (*reduced_loss)(Context&, std::span<const RowPass<T>>, const PairProblem<T>&,
                       const Contrast<T>&, const Reduced<T>&, const PairGradients<T>&);
  void (*reduced_loss_backward)(Context&, const LossBackward<T>&);
  void (*pick_by_label)(Context&, const Labels&, const T* table, T* rows);
  void (*sum_by_label)(Context&, const Labels&, const T* rows, T* table);
  void (*rollout_step)(Context&, const RolloutStep<T>&);
};

struct FlowBackend;  // in flow_backend.h
struct PairTuning;   // in cuda/tuning.h

struct Backend {
  const char* name;
  bool host_memory;  // the caller may read arguments to check them, without waiting for a device
  bool reads_halves;
  bool reads_columns;
  bool sums_broadcasts;
  Kernels<float> f32;
  Kernels<double> f64;
  const FlowBackend* flow;
  PairTuning* tuning = nullptr;  // a GPU's
};

// The SIMD levels that this processor runs, best first, then a null.
const Backend* const* cpu_backends();
const Backend& cuda_backend();

}  // namespace lf

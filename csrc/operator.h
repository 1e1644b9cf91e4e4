// What an op supplies to be registered: its checks, its kernels and its composite.
#pragma once

#include <ATen/core/Tensor.h>

#include <bit>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace lf {

using Tensors = std::vector<at::Tensor>;

enum class Role {
  kValues,    // a floating-point tensor that takes part in type promotion
  kIntegers,  // an int64 tensor
  kPositive,  // a scalar: one finite value above 0
  kNonNegative,
  kPerRow,  // a scalar: one value, or one per row
};

struct Parameter {
  const char* name;
  Role role;
};

// In settings[0]: the results are at least float32.
inline constexpr int64_t kAutocast = int64_t{1} << 32;

struct Signature {
  std::string name;
  std::vector<Parameter> tensors;
  std::vector<Parameter> scalars;  // each a float or a tensor
  std::size_t settings = 0;

  // For the mask of scalars that are tensors; see Call.
  std::size_t inputs(uint64_t mask) const {
    return tensors.size() + std::popcount(mask & ~kAutocast);
  }
};

// The arguments of torch.ops.lorentzflow.forward. `inputs` has the tensors, then those scalars that
// are tensors; bit k of settings[0] says whether scalar k is one, or else is numbers[k].
struct Call {
  std::string_view op;
  at::TensorList inputs;
  at::ArrayRef<double> numbers;
  at::IntArrayRef settings;
};

struct Output {
  c10::SymDimVector sizes;
  at::ScalarType dtype;
};
using Outputs = c10::SmallVector<Output, 8>;

class Arguments;
class Launch;

// The first output is the result. Any others have no derivative, and come back to `backward`.
class Operator {
 public:
  explicit Operator(Signature signature) : signature(std::move(signature)) {}
  virtual ~Operator() = default;
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;

  // Checks the shapes, which may be symbolic.
  virtual Outputs describe(const Arguments& arguments) const = 0;

  // Fills contiguous outputs, whose floating-point type is the one computed in.
  virtual void forward(Launch& launch, Tensors& outputs) const = 0;

  // If so, a 16-bit output comes to `forward` as it is, on a back end that reads halves.
  virtual bool writes_halves() const { return false; }

  // Sets the gradient of each input that launch.wants(); it may still have a broadcast shape.
  virtual void backward(Launch& launch, const at::Tensor& upstream, at::TensorList saved,
                        Tensors& gradients) const = 0;

  // If so, the result is a total and its terms, and `upstream` may be that of the total alone.
  virtual bool returns_terms() const { return false; }

  // If so, the result is two tensors stacked. Their gradients may come apart, which saves a copy:
  // as `upstream`, and as the one tensor in `saved`.
  virtual bool returns_pair() const { return false; }

  // The outputs that callers read, from differentiable PyTorch ops in float64.
  virtual Tensors composite(const Arguments& arguments) const = 0;

  const Signature signature;
};

using Operators = std::vector<std::unique_ptr<const Operator>>;

void add_row_operators(Operators& operators);
void add_pair_operators(Operators& operators);
void add_contrast_operators(Operators& operators);
void add_hfm_operators(Operators& operators);
void add_rollout_operators(Operators& operators);
void add_flow_operators(Operators& operators);
void add_motion_operators(Operators& operators);

const Operator& find_operator(std::string_view name);

// An op's kernel and its composite, for use inside another op's.
Tensors run_kernel(const Call& call);
Tensors run_backward_kernel(const Call& call, const at::Tensor& upstream, at::TensorList saved,
                            int64_t wanted);
Tensors run_composite(const Call& call);

// torch.ops.lorentzflow.forward, through the dispatcher.
Tensors dispatch(const Call& call);
// For an op that `returns_terms` or `returns_pair`: each of them, as a tensor of its own.
Tensors dispatch_terms(const Call& call);

}  // namespace lf

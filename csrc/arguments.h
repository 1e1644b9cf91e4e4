// A call's arguments by position, checked against the op's signature.
#pragma once

#include "csrc/operator.h"

namespace lf {

// Raises `Error`, with the op's name before the message.
#define LF_REQUIRE(Error, arguments, condition, ...) \
  TORCH_CHECK_WITH(Error, condition, (arguments).op.signature.name, ": ", __VA_ARGS__)

class Arguments {
 public:
  explicit Arguments(const Call& call);

  const at::Tensor& tensor(std::size_t index) const { return call.inputs[index]; }
  const char* name(std::size_t index) const { return op.signature.tensors[index].name; }
  int64_t setting(std::size_t index) const { return call.settings[index + 1]; }

  // The scalar's place among the inputs, or -1 if it is a float.
  int scalar_input(std::size_t scalar) const;
  const at::Tensor* scalar_tensor(std::size_t scalar) const;
  void check_value(std::size_t scalar, double value) const;
  // For composites: in float64, with NaN for a value that its role forbids.
  at::Tensor wide_scalar(std::size_t scalar) const;

  // The components in a row of tensor `index`, after `time_columns`; checks its shape.
  c10::SymInt space_dim(std::size_t index, int time_columns, int64_t min_rank = 1) const;
  // Broadcasts `shape` with all but the last `trailing` dimensions of `tensor`.
  void broadcast(c10::SymDimVector& shape, const char* name, const at::Tensor& tensor,
                 int64_t trailing) const;

  const Call call;
  const Operator& op;
  at::Device device = at::kCPU;
  at::ScalarType result_type = at::ScalarType::Undefined;  // by PyTorch's promotion
  at::ScalarType compute_type = at::kFloat;

 private:
  void check_input(const Parameter& parameter, const at::Tensor& input, bool is_scalar);

  // Converted once, so that a gradient is summed in float64 before it is rounded.
  mutable Tensors wide_scalars_;
};

inline constexpr std::size_t kZeroScalar = SIZE_MAX;

// The result of another op's composite, given some of the outer op's scalars by index.
at::Tensor nested_composite(std::string_view op, const Arguments& outer, Tensors tensors,
                            std::initializer_list<std::size_t> scalars,
                            std::initializer_list<int64_t> settings);

}  // namespace lf

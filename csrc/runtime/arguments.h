// A call's arguments, checked against the op's declaration.
#pragma once

#include "csrc/dispatch/call.h"

namespace lf {

// Raises `Error`, with the op's name before the message.
#define LF_REQUIRE(Error, arguments, condition, ...) \
  TORCH_CHECK_WITH(Error, condition, (arguments).call.op->in_errors, ": ", __VA_ARGS__)

// Inputs go by their place in the declaration.
class Arguments {
 public:
  explicit Arguments(const Call& call);

  bool has(std::size_t input) const { return call.variables[input].defined(); }
  const at::Tensor& tensor(std::size_t input) const { return call.variables[input]; }
  const char* name(std::size_t input) const { return call.op->inputs[input].in_errors; }
  bool flag(std::string_view option) const { return call.option(option).toBool(); }
  const at::Tensor& grad_output() const { return call.grad_outputs()[0]; }

  // Of a scalar that is not given as a tensor.
  double value(std::size_t input) const;
  void check_value(std::size_t input, double value) const;
  // For composites: a scalar in float64, with NaN for a value that its role forbids.
  at::Tensor scalar_f64(std::size_t input) const;

  // The components in a row of an input, after `time_columns`; checks its shape.
  c10::SymInt space_dim(std::size_t input, int time_columns, int64_t min_rank = 1) const;
  // Broadcasts `shape` with all but the last `trailing` dimensions of an input.
  void broadcast(c10::SymDimVector& shape, std::size_t input, int64_t trailing) const;

  const Call& call;
  at::Device device = at::kCPU;
  at::ScalarType result_type = at::ScalarType::Undefined;  // by PyTorch's promotion
  at::ScalarType compute_type = at::kFloat;

 private:
  void check_input(const Input& declared, const at::Tensor& input);
};

}  // namespace lf

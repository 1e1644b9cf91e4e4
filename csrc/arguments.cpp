#include "csrc/arguments.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <cfloat>
#include <cmath>

namespace lf {
namespace {

std::string dtype_name(const at::Tensor& tensor) {
  return "torch." + std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

bool is_supported_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16;
}

}  // namespace

Arguments::Arguments(const Call& call) : call(call), op(find_operator(call.op)) {
  const Signature& signature = op.signature;
  const bool matches =
      call.settings.size() == signature.settings + 1 &&
      call.numbers.size() == signature.scalars.size() &&
      static_cast<uint64_t>(call.settings[0] & ~kAutocast) >> signature.scalars.size() == 0 &&
      call.inputs.size() == signature.inputs(call.settings[0]);
  LF_REQUIRE(ValueError, *this, matches, call.inputs.size(), " inputs, numbers ", call.numbers,
             " and settings ", call.settings, " do not match its signature");

  device = tensor(0).device();
  for (std::size_t k = 0; k < signature.tensors.size(); ++k) {
    check_input(signature.tensors[k], tensor(k), false);
  }
  for (std::size_t k = 0; k < signature.scalars.size(); ++k) {
    if (const at::Tensor* input = scalar_tensor(k)) check_input(signature.scalars[k], *input, true);
  }
  if (result_type == at::kDouble) compute_type = at::kDouble;
  if ((call.settings[0] & kAutocast) != 0) result_type = compute_type;
  for (std::size_t k = 0; k < signature.scalars.size(); ++k) {
    if (!scalar_tensor(k)) check_value(k, call.numbers[k]);
  }
}

void Arguments::check_input(const Parameter& parameter, const at::Tensor& input, bool is_scalar) {
  const char* name = parameter.name;
  const at::ScalarType type = input.scalar_type();
  LF_REQUIRE(TypeError, *this, input.layout() == at::kStrided && !input.is_nested(), name,
             " must be a dense tensor, got layout ", input.layout());
  LF_REQUIRE(ValueError, *this,
             input.device() == device || (is_scalar && input.dim() == 0 && input.is_cpu()), name,
             " is on device ", input.device(), " but ", this->name(0), " is on device ", device);
  if (parameter.role == Role::kIntegers) {
    LF_REQUIRE(TypeError, *this, at::isIntegralType(type, false), name,
               " must have an integer dtype, got ", dtype_name(input));
    return;
  }
  const bool floating = is_supported_float(type);
  LF_REQUIRE(TypeError, *this, floating || (is_scalar && at::isIntegralType(type, false)), name,
             " must have dtype float16, bfloat16, float32 or float64, got ", dtype_name(input));
  if (floating && (!is_scalar || input.dim() > 0)) {
    result_type =
        result_type == at::ScalarType::Undefined ? type : c10::promoteTypes(result_type, type);
  }
  if (parameter.role == Role::kPerRow) {
    LF_REQUIRE(ValueError, *this, input.dim() == 0 || input.sym_size(-1) == 1, name,
               " must be one value, or one per row with shape (..., 1), got shape ",
               input.sym_sizes());
  } else if (is_scalar) {
    LF_REQUIRE(ValueError, *this, input.sym_numel() == 1, name, " must be one value, got shape ",
               input.sym_sizes());
  }
}

int Arguments::scalar_input(std::size_t scalar) const {
  const auto mask = static_cast<uint64_t>(call.settings[0]);
  if ((mask >> scalar & 1U) == 0) return -1;
  return static_cast<int>(op.signature.inputs(mask & ((1U << scalar) - 1)));
}

const at::Tensor* Arguments::scalar_tensor(std::size_t scalar) const {
  const int index = scalar_input(scalar);
  return index < 0 ? nullptr : &call.inputs[index];
}

void Arguments::check_value(std::size_t scalar, double value) const {
  const auto [name, role] = op.signature.scalars[scalar];
  if (role == Role::kPerRow) return;
  const bool positive = role == Role::kPositive;
  LF_REQUIRE(ValueError, *this, std::isfinite(value) && (positive ? value > 0 : value >= 0), name,
             " must be ", positive ? "positive" : "non-negative", " and finite, got ", value);
  LF_REQUIRE(ValueError, *this,
             compute_type == at::kDouble || (value <= FLT_MAX && (!positive || value >= FLT_MIN)),
             name, " is ", value, ", which is outside the range of float32");
}

at::Tensor Arguments::wide_scalar(std::size_t scalar) const {
  const at::Tensor* given = scalar_tensor(scalar);
  if (!given) return at::scalar_tensor(call.numbers[scalar], at::device(device).dtype(at::kDouble));
  wide_scalars_.resize(call.numbers.size());
  if (!wide_scalars_[scalar].defined()) wide_scalars_[scalar] = given->to(device, at::kDouble);
  at::Tensor value = wide_scalars_[scalar];
  const Role role = op.signature.scalars[scalar].role;
  if (role == Role::kPerRow) return value;
  value = value.reshape({});
  return at::where((role == Role::kPositive ? value > 0 : value >= 0) & (value < INFINITY), value,
                   NAN);
}

c10::SymInt Arguments::space_dim(std::size_t index, int time_columns, int64_t min_rank) const {
  const at::Tensor& rows = tensor(index);
  LF_REQUIRE(ValueError, *this, rows.dim() >= min_rank && rows.sym_size(-1) > time_columns,
             name(index), " must have shape (..., ", min_rank > 1 ? "rows, " : "",
             time_columns > 0 ? "D+1" : "D", ") with D >= 1, got shape ", rows.sym_sizes());
  LF_REQUIRE(ValueError, *this, rows.sym_size(-1) == tensor(0).sym_size(-1), name(0), " and ",
             name(index), " must have the same last dimension, got shapes ", tensor(0).sym_sizes(),
             " and ", rows.sym_sizes());
  return rows.sym_size(-1) - time_columns;
}

void Arguments::broadcast(c10::SymDimVector& shape, const char* name, const at::Tensor& tensor,
                          int64_t trailing) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  const auto rank = static_cast<std::size_t>(std::max<int64_t>(tensor.dim() - trailing, 0));
  if (shape.empty()) return shape.assign(sizes.begin(), sizes.begin() + rank);
  c10::SymDimVector merged(rank > shape.size() ? rank - shape.size() : 0, 1);
  merged.append(shape);
  for (std::size_t k = 0; k < rank; ++k) {
    c10::SymInt& size = merged[merged.size() - rank + k];
    if (sizes[k] == 1) continue;
    LF_REQUIRE(ValueError, *this, size == 1 || size == sizes[k], name, " has shape ", sizes,
               ", whose leading dimensions do not broadcast with ", c10::SymIntArrayRef(shape));
    size = sizes[k];
  }
  shape = std::move(merged);
}

at::Tensor nested_composite(std::string_view op, const Arguments& outer, Tensors tensors,
                            std::initializer_list<std::size_t> scalars,
                            std::initializer_list<int64_t> settings) {
  std::vector<double> numbers;
  std::vector<int64_t> all_settings{0};
  for (const std::size_t scalar : scalars) {
    if (scalar != kZeroScalar && outer.scalar_tensor(scalar)) {
      all_settings[0] |= int64_t{1} << numbers.size();
      tensors.push_back(outer.wide_scalar(scalar));
    }
    numbers.push_back(scalar == kZeroScalar ? 0 : outer.call.numbers[scalar]);
  }
  all_settings.insert(all_settings.end(), settings);
  return run_composite({op, tensors, numbers, all_settings})[0];
}

}  // namespace lf

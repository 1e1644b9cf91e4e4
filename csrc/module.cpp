// The Python module. `call` reaches the dispatcher without torch.ops' boxing, which would take
// longer than a small kernel does.
#include <ATen/PythonTorchFunctionTLS.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "csrc/launch.h"
#include "kernels/cuda/tuning.h"

namespace lf {
namespace {

namespace py = pybind11;

py::handle has_torch_function;  // set at import, and never released

// A tensor whose class leaves torch's functions as they are.
bool is_plain_tensor(PyObject* object) {
  if (THPVariable_CheckExact(object)) return true;
  if (!THPVariable_Check(object)) return false;
  return !has_torch_function(py::handle(object)).cast<bool>();
}

// call(op: str, tensors: tuple, scalars: tuple, settings: tuple) -> tuple of tensors, or None for
// any argument that is not a plain tensor or number, and under a TorchFunctionMode. Those are left
// to the Python side.
template <auto Dispatch>
PyObject* call(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 4 && PyUnicode_Check(arguments[0]) && PyTuple_Check(arguments[1]) &&
                       PyTuple_Check(arguments[2]) && PyTuple_Check(arguments[3]),
                   "call takes a name and three tuples");
  if (at::impl::torch_function_mode_enabled()) Py_RETURN_NONE;
  const auto items = [&](int index) {
    return c10::ArrayRef<PyObject*>(PySequence_Fast_ITEMS(arguments[index]),
                                    PyTuple_GET_SIZE(arguments[index]));
  };
  c10::SmallVector<at::Tensor, 8> inputs;
  c10::SmallVector<double, 4> numbers;
  c10::SmallVector<int64_t, 8> settings{0};
  for (PyObject* tensor : items(1)) {
    if (!is_plain_tensor(tensor)) Py_RETURN_NONE;
    inputs.push_back(THPVariable_Unpack(tensor));
  }
  for (PyObject* scalar : items(2)) {
    if (PyFloat_Check(scalar) || PyLong_Check(scalar)) {
      numbers.push_back(PyFloat_AsDouble(scalar));
    } else if (is_plain_tensor(scalar)) {
      settings[0] |= int64_t{1} << numbers.size();
      numbers.push_back(0);
      inputs.push_back(THPVariable_Unpack(scalar));
    } else {
      Py_RETURN_NONE;
    }
  }
  for (PyObject* setting : items(3)) {
    if (!PyLong_Check(setting)) Py_RETURN_NONE;
    settings.push_back(PyLong_AsLongLong(setting));
  }
  const char* op = PyUnicode_AsUTF8(arguments[0]);
  if (PyErr_Occurred()) return nullptr;

  Tensors outputs;
  {
    const py::gil_scoped_release unlocked;
    outputs = Dispatch({op, inputs, numbers, settings});
  }
  py::tuple result(outputs.size());
  for (std::size_t k = 0; k < outputs.size(); ++k) {
    PyObject* wrapped = THPVariable_Wrap(outputs[k]);
    if (!wrapped) return nullptr;
    PyTuple_SET_ITEM(result.ptr(), k, wrapped);
  }
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

std::vector<std::string> argument_names(const std::string& op) {
  const Signature& signature = find_operator(op).signature;
  std::vector<std::string> names;
  names.reserve(signature.tensors.size() + signature.scalars.size());
  for (const Parameter& tensor : signature.tensors) names.emplace_back(tensor.name);
  for (const Parameter& scalar : signature.scalars) names.emplace_back(scalar.name);
  return names;
}

py::dict cpu_levels() {
  py::dict levels;
  for (const Backend* const* level = cpu_backends(); *level; ++level) {
    levels[(*level)->name] = py::capsule(*level);
  }
  return levels;
}

// For tests and benchmarks: resets a back end's tuning, the GPU's by default, and changes these.
void tune(const std::optional<py::capsule>& backend, const py::kwargs& changes) {
  static const std::map<std::string, int64_t PairTuning::*> kSizes{
      {"tensor_cores_from", &PairTuning::tensor_cores_from},
      {"panel_entries", &PairTuning::panel_entries},
      {"panel_rows", &PairTuning::panel_rows},
      {"blocks_wanted", &PairTuning::blocks_wanted},
      {"line_max_work", &PairTuning::line_max_work},
      {"chord_max_columns", &PairTuning::chord_max_columns}};
  const Backend* chosen = backend ? backend->get_pointer<const Backend>() : gpu_backend();
  TORCH_CHECK_VALUE(chosen && chosen->tuning, "only a GPU's back end can be tuned");
  PairTuning tuning;
  for (const auto& [name, value] : changes) {
    tuning.*kSizes.at(name.cast<std::string>()) = value.cast<int64_t>();
  }
  *chosen->tuning = tuning;
}

}  // namespace
}  // namespace lf

PYBIND11_MODULE(_C, module) {
  lf::has_torch_function =
      pybind11::object(
          pybind11::module_::import("torch.overrides").attr("has_torch_function_unary"))
          .release();
  const auto fast = [](const char* name, auto* function) {
    return PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
                       METH_FASTCALL, nullptr};
  };
  static PyMethodDef methods[] = {
      fast("call", &lf::call<lf::dispatch>), fast("call_terms", &lf::call<lf::dispatch_terms>), {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw pybind11::error_already_set();
  module.def("argument_names", lf::argument_names);
  module.def("cpu_isa", [] { return lf::cpu_backend().name; });
  module.def("cpu_levels", lf::cpu_levels);
  module.def("tune", lf::tune);
  module.def("set_cpu_backend", [](const std::optional<pybind11::capsule>& backend) {
    lf::set_cpu_backend(backend ? backend->get_pointer<const lf::Backend>() : nullptr);
  });
}

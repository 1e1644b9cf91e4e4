// The emulated CUDA back end as a Python module, for tests to put in the CPU's place.
#include <pybind11/pybind11.h>

#include "kernels/cuda/platform.cuh"
#include "kernels/flow_backend.h"
#include "tests/emulator/strict_context.h"

namespace {

std::size_t last_workspace_bytes = 0;

template <class Table>
const Table& table_of(Table lf::Backend::*member) {
  return lf::cuda_backend().*member;
}
template <class Table>
const Table& table_of(Table lf::FlowBackend::*member) {
  return lf::cuda_backend().flow->*member;
}

// A kernel of the table, run on strict memory.
template <auto Table, auto Entry, class... Arguments>
void strictly(lf::Context& /*context*/, Arguments... arguments) {
  emulator::StrictContext context;
  (table_of(Table).*Entry)(context, arguments...);
  context.verify();
  last_workspace_bytes = context.bytes_allocated;
}

template <auto Table, class T>
constexpr lf::Kernels<T> strict_kernels() {
  using K = lf::Kernels<T>;
  return {strictly<Table, &K::rows>,
          strictly<Table, &K::rows_backward>,
          strictly<Table, &K::pairwise>,
          strictly<Table, &K::pairwise_backward>,
          strictly<Table, &K::select>,
          strictly<Table, &K::line_losses>,
          strictly<Table, &K::line_losses_backward>,
          strictly<Table, &K::reduced_loss>,
          strictly<Table, &K::reduced_loss_backward>,
          strictly<Table, &K::pick_by_label>,
          strictly<Table, &K::sum_by_label>,
          strictly<Table, &K::rollout_step>};
}

template <auto Table, class T>
constexpr lf::FlowKernels<T> strict_flow_kernels() {
  using K = lf::FlowKernels<T>;
  return {strictly<Table, &K::guided_step>,       strictly<Table, &K::guided_step_backward>,
          strictly<Table, &K::path_steps>,        strictly<Table, &K::distance>,
          strictly<Table, &K::distance_backward>, strictly<Table, &K::recover>,
          strictly<Table, &K::recover_backward>,  nullptr};
}

constexpr lf::FlowBackend kFlow{strict_flow_kernels<&lf::FlowBackend::f32, float>(),
                                strict_flow_kernels<&lf::FlowBackend::f64, double>()};

constexpr lf::Backend kBackend{"emulated",
                               false,
                               true,
                               false,
                               false,
                               strict_kernels<&lf::Backend::f32, float>(),
                               strict_kernels<&lf::Backend::f64, double>(),
                               &kFlow};

}  // namespace

PYBIND11_MODULE(emulated_cuda, module) {
  namespace py = pybind11;
  module.attr("backend") = py::capsule(&kBackend);
  module.def("launches", [] { return emulator::launches; });
  module.def("last_workspace_bytes", [] { return last_workspace_bytes; });
  module.def(
      "tune",
      [](bool always_blas, bool small_panels) {
        emulator::tuning = {};
        lf::PairTuning& tuning = emulator::tuning;
        if (always_blas) tuning.blas_min_dim = tuning.blas_min_side = tuning.blas_min_work = 0;
        if (!small_panels) return;
        tuning.panel_rows = 192;
        tuning.panel_columns = 128;
        tuning.blocks_wanted = 4;
        tuning.line_max_work = tuning.chord_max_columns = 0;
      },
      py::arg("always_blas"), py::arg("small_panels"));
}

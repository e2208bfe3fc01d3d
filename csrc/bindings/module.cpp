// marlx._native. Only marlx/_ops imports it.
#include <pybind11/stl.h>

#include "bindings/collectable.h"
#include "bindings/mlp.h"
#include "bindings/network.h"
#include "bindings/prepared.h"
#include "bindings/recurrent.h"
#include "bindings/snapshot.h"
#include "math/activations.h"

namespace marlx::bindings {
namespace {

template <class... More>
void define_kernel(py::module_& module, const char* name,
                   py::list (*function)(const Arguments&, More...)) {
  module.def(name, [function](py::handle tensors, py::handle codes, py::handle constants,
                              py::handle tables, bool ensemble, py::handle where, More... more) {
    return function({tensors, codes, constants, tables, ensemble, where}, more...);
  });
}

template <class Prepared>
void define_prepared(py::module_& module, const char* name) {
  py::class_<Prepared>(module, name, collectable<Prepared>(), py::module_local())
      .def(py::init([](py::handle tensors, py::handle codes, py::handle constants,
                       py::handle tables, bool ensemble, py::handle where, Index most_elements) {
        return new Prepared({tensors, codes, constants, tables, ensemble, where}, most_elements);
      }))
      .def("is_current", &Prepared::is_current)
      .def("forward", &Prepared::forward);
}

template <class... Kinds>
py::tuple names_of(Choices<Kinds...>) {
  return py::make_tuple(Kinds::kName...);
}

template <class... Cells>
py::tuple rows_of(Choices<Cells...>) {
  return py::make_tuple(
      py::make_tuple(Cells::kName, Cells::kGates, Cells::kStates, Cells::kKept)...);
}

Index fma_burst_on_torch_threads(Index iterations, int most_threads) {
  Threads threads = TorchThreads::get().available();
  threads.count = std::clamp(most_threads, 1, threads.count);
  return fma_burst(iterations, threads);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  Torch::get();
  TorchThreads::get();
  module.attr("VERSION") = MARLX_VERSION;
  module.attr("CPU_TARGET") = cpu_target();
  module.attr("SUPPORTED_CPU_TARGETS") = supported_cpu_targets();
  module.attr("CUDA_ARCHITECTURES") = cuda_architectures();
  module.attr("MAX_LAYERS") = MlpProblem::kMaxLayers;
  module.attr("MAX_STAGES") = NetworkProblem::kMaxStages;
  module.attr("MAX_PORTS") = NetworkProblem::kMaxPorts;
  module.attr("MAX_SOURCES") = Stage::kMaxSources;
  module.attr("MAX_AXIS_SIZE") = kMaxAxisSize;
  module.attr("MAX_ELEMENTS") = kMaxElements;
  module.attr("CPU_CHECKPOINTS") =
      std::pair(kCpuCheckpoints.interval, kCpuCheckpoints.replace_kept);
  module.attr("CUDA_CHECKPOINTS") =
      std::pair(kCudaCheckpoints.interval, kCudaCheckpoints.replace_kept);
  module.attr("ACTIVATIONS") = names_of(math::Activations{});
  module.attr("CELLS") = rows_of(math::Cells{});
  define_kernel(module, "mlp_forward", mlp_forward);
  define_kernel(module, "mlp_backward", mlp_backward);
  define_kernel(module, "recurrent_forward", recurrent_forward);
  define_kernel(module, "recurrent_backward", recurrent_backward);
  define_kernel(module, "network_forward", network_forward);
  define_kernel(module, "network_backward", network_backward);
  module.def("saved_stages", saved_stages);
  define_prepared<PreparedCall<Mlp>>(module, "PreparedMlp");
  define_prepared<PreparedCall<Network>>(module, "PreparedNetwork");
  py::class_<Snapshot>(module, "Snapshot", collectable<Snapshot>(), py::module_local())
      .def(py::init<const py::list&, const py::list&, const py::list&>())
      .def("holds", &Snapshot::holds);
  module.def("fma_burst", fma_burst_on_torch_threads, py::call_guard<py::gil_scoped_release>());
}

}  // namespace marlx::bindings

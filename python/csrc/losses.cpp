#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/python/csrc/bindings.h>

namespace deepshard::python {

void bind_losses(py::module_& module) {
  module.def("sum_of_cross_entropies", &kernels::sum_of_cross_entropies,
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace deepshard::python

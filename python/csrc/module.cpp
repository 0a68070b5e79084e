#include <deepshard/common/api.h>
#include <deepshard/common/host_language.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/python/csrc/bindings.h>

// NOLINTNEXTLINE(bugprone-*, misc-*, modernize-*): the macro is pybind11's
PYBIND11_MODULE(_C, module) {
  using namespace deepshard::python;  // NOLINT(google-build-using-namespace)
  module.attr("version") = DEEPSHARD_VERSION;
  module.def("has_accelerator", [] { return deepshard::device::accelerator() != nullptr; });
  module.def("set_api_names", deepshard::set_api_names);
  bind_errors(module);
  bind_groups(module);
  bind_config(module);
  bind_activation_checkpointing(module);
  bind_sharded_init(module);
  bind_losses(module);
  bind_pipeline(module);
  bind_parallel(module);
  bind_import(module);
  bind_engine(module);
}

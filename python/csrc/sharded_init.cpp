#include <deepshard/python/csrc/bindings.h>
#include <deepshard/zero/params/sharded_init.h>

namespace deepshard::python {
namespace {

/// Holds one of the engine's guards from the start of a `with` statement to its end.
struct Scope {
  std::shared_ptr<const void> guard;
};

}  // namespace

void bind_sharded_init(py::module_& module) {
  using zero::ShardedInit;
  using Tensors = std::vector<at::Tensor>;
  py::class_<Scope>(module, "Scope").def("close", [](Scope& scope) {
    without_gil([&] { scope.guard.reset(); });
  });
  module.def("no_dispatch", [] { return Scope{std::make_shared<torch_ext::NoDispatchGuard>()}; });

  py::class_<ShardedInit, std::shared_ptr<ShardedInit>>(module, "ShardedInit")
      .def(py::init(
          [](const Group& world, int64_t max_live_parameters, const std::string& nvme_path) {
            ZeroConfig config{};
            config.max_live_parameters = max_live_parameters;
            if (!nvme_path.empty()) config.offload_param = {OffloadDevice::nvme, nvme_path};
            return std::make_shared<ShardedInit>(config, world);
          }))
      .def("enter",
           [](ShardedInit& init) {
             return Scope{std::make_shared<torch_ext::DispatchModeGuard>(init)};
           })
      .def("gather", [](ShardedInit& init,
                        const Tensors& tensors) { without_gil([&] { init.gather(tensors); }); })
      .def("shard", [](ShardedInit& init) { without_gil([&] { init.shard(); }); })
      .def("restore", [](ShardedInit& init,
                         const at::Tensor& tensor) { without_gil([&] { init.restore(tensor); }); })
      .def("finish", [](ShardedInit& init, const Group& world, const Tensors& kept) {
        without_gil([&] { init.finish(world, kept); });
      });
}

}  // namespace deepshard::python

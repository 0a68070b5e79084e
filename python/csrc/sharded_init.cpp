#include <ATen/ops/from_blob.h>
#include <deepshard/python/csrc/bindings.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/params/sharded_init.h>

namespace deepshard::python {
namespace {

/// Holds one of the engine's guards from the start of a `with` statement to its end.
struct Scope {
  std::shared_ptr<const void> guard;
};

/// Returns a tensor that keeps the present memory of `tensor` alive, whatever its storage gets
/// next.
at::Tensor share_memory_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const auto owner = std::make_shared<c10::DataPtr>(std::move(storage.mutable_data_ptr()));
  const at::Tensor bytes = at::from_blob(
      owner->get(), {static_cast<int64_t>(storage.nbytes())}, [owner](void*) {}, at::kByte);
  torch_ext::rebind_storage(storage, bytes);
  if (storage.allocator() != nullptr) storage.unsafeGetStorageImpl()->set_resizable(true);
  return bytes;
}

}  // namespace

void bind_sharded_init(py::module_& module) {
  using zero::ShardedInit;
  py::class_<Scope>(module, "Scope").def("close", [](Scope& scope) {
    without_gil([&] { scope.guard.reset(); });
  });
  module.def("share_memory_of", share_memory_of);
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

#include <deepshard/checkpoints/folder.h>
#include <deepshard/common/host_language.h>
#include <deepshard/engine/binding.h>
#include <deepshard/parallel/expert/router.h>
#include <deepshard/python/csrc/bindings.h>
#include <deepshard/python/csrc/python_view.h>
#include <deepshard/zero/params/sharded_init.h>

namespace deepshard::python {
namespace {

using engine::BoundEngine;
using FullScope = zero::ParamGatherer::FullScope;

/// Python may still refer to an engine that it has closed. A call that is running shares it, so it
/// cannot end under that call.
class EngineHandle {
 public:
  explicit EngineHandle(std::shared_ptr<BoundEngine> engine) : engine_(std::move(engine)) {}

  /// Returns `function(engine)`, which it runs without the GIL.
  template <class Function>
  auto run(const Function& function) const {
    std::shared_ptr<BoundEngine> shared = engine_;
    if (!shared)
      throw Error(
          "the engine has been destroyed; call initialize to create another. A Trainer destroys "
          "its engine at the start of train(), so make a new Trainer to train after evaluate(), or "
          "to train again");
    return without_gil([&] { return function(*std::exchange(shared, nullptr)); });
  }

  std::shared_ptr<BoundEngine> share() const { return engine_; }

  void close() {
    std::shared_ptr<BoundEngine> last = std::move(engine_);
    without_gil([&] { last.reset(); });
  }

 private:
  std::shared_ptr<BoundEngine> engine_;
};

/// Returns a method of the handle that calls one of the engine's.
template <class Result, class Class, class... Args>
auto forwarded(Result (Class::*method)(Args...)) {
  return [method](const EngineHandle& handle, Args... args) {
    return handle.run([&](BoundEngine& engine) { return (engine.*method)(args...); });
  };
}

template <class Result, class Class>
auto forwarded(Result (Class::*method)() const) {
  return [method](const EngineHandle& handle) {
    return handle.run([&](BoundEngine& engine) { return (engine.*method)(); });
  };
}

Holder<EngineHandle> create(const py::object& model, bool is_pipeline, const ConfigSource& config,
                            const Group& world, py::object param_groups, py::object make_optimizer,
                            bool client_optimizer, bool client_schedule,
                            std::shared_ptr<zero::ShardedInit> sharded_init, py::object log) {
  Options options{.world = world, .verbose = false};
  options.log = [function = Object(std::move(log))](const std::string& line) {
    if (Py_IsInitialized() != 0) with_gil([&] { function.get()(py::bytes(with_api_names(line))); });
  };
  if (!make_optimizer.is_none())
    options.optimizer = as_optimizer_factory(Object(std::move(make_optimizer)));
  const auto groups = [function = Object(std::move(param_groups))] {
    return call_application([&] {
      std::vector<engine::ParamGroup> all;
      for (auto& [params, hyperparams] :
           function.get()().cast<std::vector<std::pair<Tensors, OptimizerConfig>>>())
        all.push_back({std::move(params), hyperparams});
      return all;
    });
  };
  const auto view = std::make_shared<PythonView>(Object(py::weakref(model)),
                                                 is_pipeline ? pipeline_of(model) : nullptr);
  // Python has cut the experts already, but their group does not exist before the mesh does.
  const auto connect = [&](const Mesh& mesh) {
    for (const ModelView::Module& module : view->modules()) {
      if (module.router) module.router->divide_among(mesh.expert());
    }
    return std::shared_ptr<const ModelView>(view);
  };
  return without_gil([&] {
    return Holder<EngineHandle>(new EngineHandle(std::make_shared<BoundEngine>(
        connect, config, options,
        engine::BindingOptions{groups, client_optimizer, client_schedule, /*nested_backward=*/true,
                               /*saves_while_accumulating=*/true, std::move(sharded_init)})));
  });
}

/// The scheduler must know whether a step was skipped, so this waits for a GPU.
std::optional<Update> finish_step(BoundEngine& engine, const StepResult& result) {
  if (!result) return std::nullopt;
  Update update = *result;
  engine.flush();
  return update;
}

std::vector<MicroBatch> as_micro_batches(const py::list& pairs) {
  const auto values = [](py::handle list) {
    Tensors tensors;
    for (const py::handle value : list)
      tensors.push_back(value.is_none() ? at::Tensor() : value.cast<at::Tensor>());
    return tensors;
  };
  std::vector<MicroBatch> batches;
  for (const py::handle pair : pairs)
    batches.push_back({values(pair[py::int_(0)]), values(pair[py::int_(1)])});
  return batches;
}

/// Python divides each loss by the accumulation steps itself, as DeepSpeed does.
void bind_passes(py::class_<EngineHandle, Holder<EngineHandle>>& engine_class) {
  engine_class
      .def("forward",
           [](const EngineHandle& handle, const py::function& function) {
             py::object result;
             handle.run([&](BoundEngine& engine) {
               engine.forward([&] { with_gil([&] { result = function(); }); });
             });
             return result;
           })
      .def("recompute",
           [](const EngineHandle& handle, const py::function& function) {
             py::object result;
             handle.run([&](BoundEngine& engine) {
               engine.recompute([&] { with_gil([&] { result = function(); }); });
             });
             return result;
           })
      .def("backward",
           [](const EngineHandle& handle, const at::Tensor& loss, bool retain_graph) {
             handle.run([&](BoundEngine& engine) {
               engine.backward(loss, {.retain_graph = retain_graph, .scale_wrt_gas = false});
             });
           })
      .def("verify",
           [](const EngineHandle& handle, const py::function& loss_of) {
             handle.run([&](BoundEngine& engine) {
               engine.verify({.scale_wrt_gas = false}, [&] {
                 return with_gil([&] { return loss_of().cast<at::Tensor>(); });
               });
             });
           })
      .def("measure_expert_load",
           [](const EngineHandle& handle, const py::function& function) {
             handle.run([&](BoundEngine& engine) {
               engine.measure_expert_load({.scale_wrt_gas = false},
                                          [&] { with_gil([&] { function(); }); });
             });
           })
      .def("verify_undivided",
           [](const EngineHandle& handle, const py::object& undivided, const py::list& pairs) {
             const auto layers = std::static_pointer_cast<Pipeline>(pipeline_of(undivided));
             const auto batches = as_micro_batches(pairs);
             handle.run(
                 [&](BoundEngine& engine) { engine.verify_undivided(layers, batches.at(0)); });
           })
      .def("end_micro_batch",
           [](const EngineHandle& handle) {
             handle.run([](BoundEngine& engine) { engine.step(false); });
           })
      .def("step",
           [](const EngineHandle& handle) {
             return handle.run(
                 [](BoundEngine& engine) { return finish_step(engine, engine.flush()); });
           })
      .def("cleared_gradients", forwarded(&BoundEngine::cleared_gradients))
      .def("discard_gradients", forwarded(&BoundEngine::discard_gradients))
      .def("train_batch",
           [](const EngineHandle& handle, const py::list& pairs, bool verified) {
             const auto batches = as_micro_batches(pairs);
             return handle.run([&](BoundEngine& engine) {
               return finish_step(
                   engine, verified ? engine.verify_batch(batches) : engine.train_batch(batches));
             });
           })
      .def("eval_batch",
           [](const EngineHandle& handle, const py::list& pairs) {
             const auto batches = as_micro_batches(pairs);
             return handle.run([&](BoundEngine& engine) { return engine.eval_batch(batches); });
           })
      .def("predict_batch", [](const EngineHandle& handle, const py::list& pairs) {
        const auto batches = as_micro_batches(pairs);
        return handle.run([&](BoundEngine& engine) { return engine.predict_batch(batches); });
      });
}

struct FoundCheckpoint {
  explicit FoundCheckpoint(const std::filesystem::path& path)
      : folder(path), manifest(checkpoints::Manifest::read(path)) {}

  std::string folder;
  checkpoints::Manifest manifest;
};

void bind_checkpoints(py::module_& module,
                      py::class_<EngineHandle, Holder<EngineHandle>>& engine_class) {
  engine_class
      .def("save",
           [](const EngineHandle& handle, const std::string& folder, std::string text,
              std::map<std::string, at::Tensor> tensors, std::string base) {
             const SaveOptions options{.state = {std::move(text), std::move(tensors)},
                                       .keep = 1,
                                       .overwrite = true,
                                       .base = std::move(base)};
             handle.run([&](BoundEngine& engine) {
               engine.save(folder, options);
               engine.wait_for_save();
             });
           })
      .def("load", [](const EngineHandle& handle, const std::string& path, bool weights_only,
                      bool optimizer_state, std::string base) {
        const LoadOptions options{.weights_only = weights_only,
                                  .base = std::move(base),
                                  .optimizer_state = optimizer_state};
        const Loaded loaded =
            handle.run([&](BoundEngine& engine) { return engine.load(path, options); });
        return std::pair(py::bytes(loaded.state.text), loaded.state.tensors);
      });
  module.def("has_checkpoint",
             [](const std::string& path) { return without_gil([&] { return has_save(path); }); });
  py::class_<FoundCheckpoint>(module, "Checkpoint")
      .def(py::init([](const std::string& path) {
        return without_gil([&] { return FoundCheckpoint(checkpoints::find(path)); });
      }))
      .def_property_readonly("folder",
                             [](const FoundCheckpoint& found) { return py::bytes(found.folder); })
      .def_property_readonly(
          "has_base", [](const FoundCheckpoint& found) { return !found.manifest.base.empty(); })
      .def_property_readonly("learning_rates",
                             [](const FoundCheckpoint& found) { return found.manifest.rates; })
      .def_property_readonly("has_pickle", [](const FoundCheckpoint& found) {
        return std::ranges::any_of(found.manifest.tensors, &checkpoints::TensorRecord::pickled);
      });
}

/// The scope must end before its engine.
struct Gathered {
  std::shared_ptr<BoundEngine> engine;
  std::unique_ptr<FullScope> scope;
};

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Update>(module, "Update")
      .def_readonly("loss", &Update::loss)
      .def_readonly("grad_norm", &Update::grad_norm)
      .def_readonly("aux_loss", &Update::aux_loss)
      .def_readonly("expert_load", &Update::expert_load)
      .def_readonly("skipped", &Update::skipped);
  py::class_<checkpoints::Counters>(module, "Counters")
      .def_readonly("step", &checkpoints::Counters::step)
      .def_readonly("applied", &checkpoints::Counters::applied)
      .def_readonly("samples", &checkpoints::Counters::samples)
      .def_property_readonly("position", &checkpoints::Counters::position);
  py::class_<Gathered, Holder<Gathered>>(module, "Gathered")
      .def("write_back",
           [](Gathered& gathered) { without_gil([&] { gathered.scope->write_back(); }); })
      .def("close", [](Gathered& gathered) {
        without_gil([&] {
          gathered.scope.reset();
          gathered.engine.reset();
        });
      });

  py::class_<EngineHandle, Holder<EngineHandle>> engine_class(module, "Engine");
  engine_class
      .def(py::init(&create), py::arg("model"), py::arg("is_pipeline"), py::arg("config"),
           py::arg("world"), py::arg("param_groups"), py::arg("make_optimizer"),
           py::arg("client_optimizer"), py::arg("client_schedule"), py::arg("sharded_init"),
           py::arg("log"))
      .def("close", &EngineHandle::close)
      .def_property_readonly("counters", forwarded(&BoundEngine::counters))
      .def_property_readonly("micro_batches", forwarded(&BoundEngine::micro_batches))
      .def_property_readonly("has_open_micro_batch", forwarded(&BoundEngine::has_open_micro_batch))
      .def_property_readonly("loss_scale", forwarded(&BoundEngine::loss_scale))
      .def_property_readonly("has_failed", forwarded(&BoundEngine::has_failed))
      .def_property_readonly("world",
                             [](const EngineHandle& handle) {
                               return handle.run([](BoundEngine& engine) {
                                 return Holder<Group>(new Group(engine.mesh().world()));
                               });
                             })
      .def_property_readonly("stage_group",
                             [](const EngineHandle& handle) {
                               return handle.run([](BoundEngine& engine) {
                                 return Holder<Group>(new Group(engine.mesh().stage()));
                               });
                             })
      .def_property_readonly("data_group",
                             [](const EngineHandle& handle) {
                               return handle.run([](BoundEngine& engine) {
                                 return Holder<Group>(new Group(engine.mesh().data()));
                               });
                             })
      .def_property_readonly("sequence_group",
                             [](const EngineHandle& handle) {
                               return handle.run([](BoundEngine& engine) {
                                 return Holder<Group>(new Group(engine.mesh().sequence()));
                               });
                             })
      .def_property_readonly("has_balancing_loss", forwarded(&BoundEngine::has_balancing_loss))
      .def("gradient", forwarded(&BoundEngine::gradient))
      .def("master_weight", forwarded(&BoundEngine::master_weight))
      .def("optimizer_state", forwarded(&BoundEngine::optimizer_state))
      .def("gather", [](const EngineHandle& handle, const Tensors& params) {
        auto scope = handle.run([&](BoundEngine& engine) { return engine.gather(params); });
        return Holder<Gathered>(new Gathered{handle.share(), std::move(scope)});
      });
  bind_passes(engine_class);
  bind_checkpoints(module, engine_class);
}

}  // namespace deepshard::python

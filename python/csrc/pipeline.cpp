#include <deepshard/parallel/pipeline/balance.h>
#include <deepshard/parallel/pipeline/pipeline.h>
#include <deepshard/python/csrc/bindings.h>

namespace deepshard::python {
namespace {

/// Returns a C++ module that has a Python module's tensors, so that a pipeline stage can list them.
std::shared_ptr<torch::nn::Module> mirror_of(py::handle module) {
  using Named = std::pair<std::string, at::Tensor>;
  auto mirror = std::make_shared<torch::nn::Module>();
  for (const py::handle item : module.attr("named_parameters")(py::arg("recurse") = false)) {
    const auto [name, tensor] = item.cast<Named>();
    mirror->register_parameter(name, tensor, tensor.requires_grad());
  }
  for (const py::handle item : module.attr("named_buffers")(py::arg("recurse") = false)) {
    const auto [name, tensor] = item.cast<Named>();
    mirror->register_buffer(name, tensor);
  }
  for (const py::handle item : module.attr("named_children")()) {
    const auto [name, child] = item.cast<std::pair<std::string, py::object>>();
    mirror->register_module(name, mirror_of(child));
  }
  return mirror;
}

/// Wraps a function from a list of tensors to another. An undefined tensor is None in Python.
pipeline::Call as_call(py::object function) {
  return [held = Object(std::move(function))](torch::nn::Module*, const pipeline::Values& values) {
    return call_application([&] {
      pipeline::Values results;
      for (const py::handle result : held.get()(values))
        results.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
      return results;
    });
  };
}

/// A PipelineModule has built its own stage's layers by the time that an engine is created.
class PythonPipeline final : public Pipeline {
 public:
  explicit PythonPipeline(py::handle model) {
    for (const py::handle layer : model.attr("_layers")) {
      const py::object module = layer.attr("module");
      auto mirror = module.is_none() ? std::make_shared<torch::nn::Module>() : mirror_of(module);
      append({.name = layer.attr("name").cast<std::string>(),
              .make = [held = std::move(mirror)]() mutable { return held; },
              .type = &typeid(torch::nn::Module),
              .call = as_call(layer.attr("run")),
              .options = {},
              .is_built = true});
    }
    set_loss([loss = as_call(model.attr("_loss"))](const pipeline::Values& values) {
      return loss(nullptr, values);
    });
    Pipeline::to(model.attr("_device").cast<at::Device>());
  }
};

}  // namespace

std::shared_ptr<torch::nn::Module> pipeline_of(py::handle model) {
  return std::make_shared<PythonPipeline>(model);
}

void bind_pipeline(py::module_& module) {
  module.def("balance_by", [](const std::vector<double>& costs, int stages) {
    pipeline::require_fit({}, std::ssize(costs), stages);
    return pipeline::balance_by(costs, stages);
  });
}

}  // namespace deepshard::python

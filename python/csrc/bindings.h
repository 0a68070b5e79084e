#pragma once

#include <deepshard/config_schemas/source.h>
#include <deepshard/python/csrc/interpreter.h>
#include <deepshard/zero/optim/optimizer_factory.h>

// Each function adds one part of `deepshard._C`, which python/deepshard/_C.pyi describes.
namespace deepshard::python {

using Tensors = std::vector<at::Tensor>;

void bind_groups(py::module_& module);
void bind_config(py::module_& module);
void bind_activation_checkpointing(py::module_& module);
void bind_sharded_init(py::module_& module);
void bind_losses(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_parallel(py::module_& module);
void bind_import(py::module_& module);
void bind_engine(py::module_& module);

/// Wraps a Python function that returns a `deepshard._client_optimizer.ClientOptimizer`.
OptimizerFactory as_optimizer_factory(Object make);

/// Returns the Pipeline of a `deepshard.pipe.PipelineModule`. It needs the GIL.
std::shared_ptr<torch::nn::Module> pipeline_of(py::handle model);

}  // namespace deepshard::python

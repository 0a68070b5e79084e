#pragma once

#include <deepshard/model_view/model_view.h>
#include <deepshard/python/csrc/interpreter.h>

namespace deepshard::python {

/// The ModelView of a Python `torch.nn.Module`.
class PythonView final : public ModelView {
 public:
  /// `root` is a weak reference, since the garbage collector cannot follow a cycle through C++.
  /// `pipeline` has the model's layers, if it is a PipelineModule, and is otherwise null.
  PythonView(Object root, std::shared_ptr<torch::nn::Module> pipeline)
      : root_(std::move(root)), pipeline_(std::move(pipeline)) {}

  std::vector<Module> modules() const override;
  std::shared_ptr<const TrainModes> modes() const override;
  std::shared_ptr<torch::nn::Module> torch_module() const override { return pipeline_; }

 private:
  Object root_;
  std::shared_ptr<torch::nn::Module> pipeline_;
};

/// Returns a snapshot of the modes of some modules and their descendants. It needs the GIL.
std::shared_ptr<const TrainModes> python_modes_of(const py::iterable& roots);

}  // namespace deepshard::python

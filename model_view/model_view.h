#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/shard_spec.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace deepshard {

/// The train or eval mode of some modules and their descendants, at one moment.
class TrainModes {
 public:
  virtual ~TrainModes() = default;

  /// The present modes of the same modules. It is this very object if none has changed.
  virtual std::shared_ptr<const TrainModes> present() const = 0;
  virtual void restore() const = 0;
};

/// All that the engine sees of a model: its parameters, buffers and modes. The engine never calls
/// the model's forward. ModuleView is the view of a `torch::nn::Module`.
class ModelView {
 public:
  struct Tensor {
    std::string name;  ///< with the module's path, such as "h.0.ln_1.weight"
    at::Tensor tensor;
    const ShardSpec* shard = nullptr;  ///< if it is this rank's shard of a larger tensor
  };
  /// One module's own tensors, without undefined ones.
  struct Module {
    std::string path;  ///< empty for the root
    std::string type;
    size_t parent = 0;  ///< its place in the list
    std::vector<Tensor> parameters{};
    std::vector<Tensor> buffers{};
    const Group* shard_group = nullptr;  ///< the ranks that hold the other shards, if it has any
  };

  virtual ~ModelView() = default;

  /// The modules as they are now, depth first and in the order of their registration.
  virtual std::vector<Module> modules() const = 0;
  virtual std::shared_ptr<const TrainModes> modes() const = 0;
  /// For `Engine::model` and for pipelines. It is null unless the model is a C++ module.
  virtual std::shared_ptr<torch::nn::Module> torch_module() const { return nullptr; }

  /// Those of all modules. A tied tensor comes once for each of its names.
  std::vector<Tensor> parameters() const { return collect(&Module::parameters); }
  std::vector<Tensor> buffers() const { return collect(&Module::buffers); }

 private:
  std::vector<Tensor> collect(std::vector<Tensor> Module::* kind) const {
    std::vector<Tensor> all;
    for (Module& module : modules()) std::ranges::move(module.*kind, std::back_inserter(all));
    return all;
  }
};

}  // namespace deepshard

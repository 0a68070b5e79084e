#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/shard_spec.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace deepshard {

namespace parallel {
struct Router;
}

/// A snapshot of the train or eval mode of some modules and their descendants.
class TrainModes {
 public:
  virtual ~TrainModes() = default;

  /// Returns the current modes of the same modules, or this very object if none has changed.
  virtual std::shared_ptr<const TrainModes> present() const = 0;
  virtual void restore() const = 0;
};

/// The interface through which the engine sees a model: its parameters, buffers and modes. The
/// engine never calls the model's forward. ModuleView implements it for a `torch::nn::Module`.
class ModelView {
 public:
  struct Tensor {
    std::string name;  ///< with the module's path, such as "h.0.ln_1.weight"
    at::Tensor tensor;
    const ShardSpec* shard = nullptr;  ///< if it is this rank's shard of a larger tensor
  };
  /// Describes one module and its direct tensors. Undefined tensors are left out.
  struct Module {
    std::string path;  ///< empty for the root
    std::string type;
    size_t parent = 0;  ///< the parent's index in `modules()`
    std::vector<Tensor> parameters{};
    std::vector<Tensor> buffers{};
    const Group* shard_group = nullptr;  ///< the ranks that hold the other shards, if it has any
    /// Names the buffers that are caches or constants, as with PyTorch's `persistent=False`. They
    /// start with rank 0's values, but are neither averaged nor saved.
    std::vector<std::string> non_persistent{};
    std::shared_ptr<parallel::Router> router{};  ///< if its parameters are experts
  };

  virtual ~ModelView() = default;

  /// Returns the modules as they are now, depth first and in the order of their registration.
  virtual std::vector<Module> modules() const = 0;
  virtual std::shared_ptr<const TrainModes> modes() const = 0;
  /// Returns the C++ module, for `Engine::model` and for pipelines. It is null for any other model.
  virtual std::shared_ptr<torch::nn::Module> torch_module() const { return nullptr; }

  /// These return the tensors of all modules. A tied tensor appears once for each of its names.
  std::vector<Tensor> parameters() const { return collect(&Module::parameters); }
  std::vector<Tensor> buffers() const { return collect(&Module::buffers); }

  /// Returns the names of all modules' non-persistent buffers.
  std::set<std::string> non_persistent_buffers() const {
    std::set<std::string> names;
    for (const Module& module : modules())
      names.insert(module.non_persistent.begin(), module.non_persistent.end());
    return names;
  }

 private:
  std::vector<Tensor> collect(std::vector<Tensor> Module::* kind) const {
    std::vector<Tensor> all;
    for (Module& module : modules()) std::ranges::move(module.*kind, std::back_inserter(all));
    return all;
  }
};

}  // namespace deepshard

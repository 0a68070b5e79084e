#pragma once

#include <deepshard/common/api.h>
#include <deepshard/parallel/pipeline/calls.h>

#include <optional>
#include <string>
#include <typeinfo>

namespace deepshard {

/// One micro-batch for a pipeline. The first stage reads `inputs`, and the last stage reads the
/// other fields. A stage may leave out what it does not read.
struct MicroBatch {
  std::vector<at::Tensor> inputs{};
  std::vector<at::Tensor> targets{};
  std::optional<int64_t> count{};  ///< as BackwardOptions::count
};

struct LayerOptions {
  /// Names the layer's last results. They skip the following layers, up to the one that pops them.
  std::vector<std::string> stash{};
  /// Names the stashed tensors that follow the layer's other arguments. The names can then be
  /// reused.
  std::vector<std::string> pop{};
  /// Gives the layer's time, in any unit, for balancing the stages. If any layer has a cost, those
  /// without one count as 0.
  std::optional<double> cost{};
};

namespace pipeline {

class LayerList;
class Stage;

/// One entry of a Pipeline. It is not for direct use.
struct Layer {
  std::string name;
  std::function<std::shared_ptr<torch::nn::Module>()> make;  ///< empty for a function
  const std::type_info* type;
  Call call;
  LayerOptions options;
  /// Whether `make` returns a module that exists already. Its owner must then check for shared
  /// tensors.
  bool is_built = false;
};

}  // namespace pipeline

/// A model as a list of layers, of which an engine builds only those of this rank's stage. Each
/// layer's results are the next layer's arguments. A layer takes that many tensors, or one vector
/// of them, and returns a tensor, a tuple or a vector. Adding a layer throws Error for a bad name
/// or skip connection.
class DEEPSHARD_API Pipeline : public torch::nn::Module {
 public:
  Pipeline() : Module("Pipeline") {}

  /// Adds a layer that runs a module's `forward`. `make()` returns a new module, as a holder or a
  /// shared pointer. Its parameters are named after `name`, which may have dots. Layers with the
  /// same name use the same module, which is tied across stages.
  template <class Make>
  void add(std::string name, Make make, LayerOptions options = {}) {
    add(std::move(name), std::move(make), pipeline::Forward(), std::move(options));
  }
  /// Adds a layer that runs `call(module, tensors...)` on the module that `make()` returns.
  template <class Make, class Function>
    requires(!std::is_same_v<Function, LayerOptions>)
  void add(std::string name, Make make, Function call, LayerOptions options = {}) {
    using Made = std::remove_reference_t<decltype(*make())>;
    append({std::move(name),
            [factory = std::move(make)] { return pipeline::shared_module(factory()); },
            &typeid(Made), pipeline::call_on<Made>(std::move(call)), std::move(options)});
  }
  /// Adds a layer without parameters.
  template <class Function>
  void add_function(std::string name, Function function, LayerOptions options = {}) {
    append({std::move(name),
            {},
            nullptr,
            pipeline::call_alone(std::move(function)),
            std::move(options)});
  }

  /// Sets the loss function, which takes the last layer's results and then the targets, and returns
  /// their mean loss. Without one, the last layer takes the targets after its other arguments, and
  /// returns the loss itself.
  template <class Function>
  void set_loss(Function loss) {
    loss_ = pipeline::call_alone(std::move(loss));
  }

  /// Sets a typical micro-batch, for balancing the stages by time or memory.
  void set_sample(MicroBatch sample) { sample_ = std::move(sample); }
  bool has_sample() const { return sample_.has_value(); }

  /// These also apply to the layers that are yet to be built.
  void to(at::Device device, bool non_blocking = false) override;
  void to(at::ScalarType type, bool non_blocking = false) override;
  void to(at::Device device, at::ScalarType type, bool non_blocking = false) override;

  /// These throw Error until an engine has built the layers, and then cover this stage's layers.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  void append(pipeline::Layer layer);

 private:
  friend class pipeline::LayerList;
  friend class pipeline::Stage;

  void require_built() const;

  std::vector<pipeline::Layer> layers_;
  pipeline::Call loss_;
  std::optional<MicroBatch> sample_;
  std::optional<at::Device> device_;
  std::optional<at::ScalarType> type_;
  std::vector<std::string> stashed_;
  bool built_ = false;
};

}  // namespace deepshard

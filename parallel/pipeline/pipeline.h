#pragma once

#include <deepshard/common/api.h>
#include <deepshard/parallel/pipeline/calls.h>

#include <optional>
#include <string>
#include <typeinfo>

namespace deepshard {

/// The first stage reads `inputs`, and the last the rest. A stage may leave out what it does not
/// read.
struct MicroBatch {
  std::vector<at::Tensor> inputs{};
  std::vector<at::Tensor> targets{};
  std::optional<int64_t> count{};  ///< as BackwardOptions::count
};

struct LayerOptions {
  /// Names for the layer's last results. They skip the layers up to the one that pops them.
  std::vector<std::string> stash{};
  /// Stashed tensors, which follow its other arguments. Their names are then free again.
  std::vector<std::string> pop{};
  /// Its time, in any unit, for the balance. Once one layer has a cost, the others count as 0.
  std::optional<double> cost{};
};

namespace pipeline {

class LayerList;
class Stage;

/// Not for direct use.
struct Layer {
  std::string name;
  std::function<std::shared_ptr<torch::nn::Module>()> make;  ///< empty for a function
  const std::type_info* type;
  Call call;
  LayerOptions options;
};

}  // namespace pipeline

/// A model as a list of layers, of which an engine builds only those of this rank's stage. Each
/// layer's results are the next one's arguments. It takes that many tensors, or one vector of them,
/// and returns a tensor, a tuple or a vector. Adding throws Error for a bad name or skip.
class DEEPSHARD_API Pipeline : public torch::nn::Module {
 public:
  Pipeline() : Module("Pipeline") {}

  /// Adds a module's `forward`. `make()` returns a new one, as a holder or a shared pointer. Its
  /// weights are named after `name`, which may have dots. A name that is used again is the same
  /// module, tied across stages.
  template <class Make>
  void add(std::string name, Make make, LayerOptions options = {}) {
    add(std::move(name), std::move(make), pipeline::Forward(), std::move(options));
  }
  /// Likewise, but runs `call(module, tensors...)`.
  template <class Make, class Function>
    requires(!std::is_same_v<Function, LayerOptions>)
  void add(std::string name, Make make, Function call, LayerOptions options = {}) {
    using Made = std::remove_reference_t<decltype(*make())>;
    append({std::move(name), [own = std::move(make)] { return pipeline::shared_module(own()); },
            &typeid(Made), pipeline::call_on<Made>(std::move(call)), std::move(options)});
  }
  /// Adds a layer without weights.
  template <class Function>
  void add_function(std::string name, Function function, LayerOptions options = {}) {
    append({std::move(name),
            {},
            nullptr,
            pipeline::call_alone(std::move(function)),
            std::move(options)});
  }

  /// `loss` takes the last layer's results and then the targets, and returns their mean loss.
  /// Without one, the last layer takes the targets after its other arguments, and returns that.
  template <class Function>
  void set_loss(Function loss) {
    loss_ = pipeline::call_alone(std::move(loss));
  }

  /// A typical micro-batch, for a balance by time or memory.
  void set_sample(MicroBatch sample) { sample_ = std::move(sample); }
  bool has_sample() const { return sample_.has_value(); }

  /// These also apply to the layers that are yet to be built.
  void to(at::Device device, bool non_blocking = false) override;
  void to(at::ScalarType type, bool non_blocking = false) override;
  void to(at::Device device, at::ScalarType type, bool non_blocking = false) override;

  /// These throw Error until an engine has built the layers, and then cover this stage's.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class pipeline::LayerList;
  friend class pipeline::Stage;

  void append(pipeline::Layer layer);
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

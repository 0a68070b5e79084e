#pragma once

#include <deepshard/deepshard.h>
#include <torch/version.h>

#include <map>
#include <span>

namespace deepshard {

/// The command-line arguments that a plug-in receives.
struct PluginArguments {
  std::string data;                            ///< --data, or empty
  std::map<std::string, std::string> options;  ///< each --model-option KEY=VALUE
};

/// A plug-in supplies a model and its data to `deepshard train --model libmine.so`. Every rank
/// constructs one from a `const PluginArguments&`. An exception ends the run with its message.
class DEEPSHARD_API Plugin {
 public:
  virtual ~Plugin() = default;

  /// Builds the model. It is called once, as the engine's factory, so all ranks must run the same
  /// code. Build on the CPU, and keep a pointer to the model for `loss`.
  virtual std::shared_ptr<torch::nn::Module> build(const Mesh& mesh, const Config& config) = 0;

  /// Returns the number of samples, and is called before `build`. The command shuffles the samples,
  /// distributes them among the ranks, and holds out the last ones for evaluation.
  virtual int64_t samples() const = 0;
  /// Returns the tensors of the given samples, on the CPU. They must depend only on those indices.
  virtual std::vector<at::Tensor> batch(std::span<const int64_t> samples) = 0;

  /// Returns the mean loss of a batch. The batch is already on the model's device, with its floats
  /// in the model's type. A Pipeline uses its own loss instead: it takes the batch's last tensor as
  /// the target, and the others as the inputs.
  virtual at::Tensor loss(const std::vector<at::Tensor>& /*batch*/) {
    throw Error("the plug-in's model is not a deepshard::Pipeline, so it must define loss");
  }
};

}  // namespace deepshard

/// A plug-in must have been built against exactly these versions.
#define DEEPSHARD_PLUGIN_ABI "deepshard " DEEPSHARD_VERSION " on LibTorch " TORCH_VERSION

/// Makes a shared library a plug-in. Write it once, outside any namespace.
#define DEEPSHARD_PLUGIN(Class)                                                                \
  extern "C" DEEPSHARD_API const char* deepshard_plugin_abi() { return DEEPSHARD_PLUGIN_ABI; } \
  extern "C" DEEPSHARD_API deepshard::Plugin* deepshard_make_plugin(                           \
      const deepshard::PluginArguments& arguments) {                                           \
    return new Class(arguments);                                                               \
  }

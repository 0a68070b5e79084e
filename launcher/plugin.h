#pragma once

#include <deepshard/deepshard.h>
#include <torch/version.h>

#include <map>
#include <span>

namespace deepshard {

/// What the command line gives a plug-in.
struct PluginArguments {
  std::string data;                            ///< --data, or empty
  std::map<std::string, std::string> options;  ///< each --model-option KEY=VALUE
};

/// A model and its data, for `deepshard train --model libmine.so`. Every rank makes one, from a
/// `const PluginArguments&`. An exception ends the run with its message.
class DEEPSHARD_API Plugin {
 public:
  virtual ~Plugin() = default;

  /// Called once, as an engine's factory: all ranks must run the same code. Build on the CPU, and
  /// keep a pointer to the model for `loss`.
  virtual std::shared_ptr<torch::nn::Module> build(const Mesh& mesh, const Config& config) = 0;

  /// How many samples there are, asked before `build`. The command shuffles them, deals them out
  /// and holds the last ones out.
  virtual int64_t samples() const = 0;
  /// The tensors of those samples, on the CPU. They must depend on nothing else.
  virtual std::vector<at::Tensor> batch(std::span<const int64_t> samples) = 0;

  /// The mean loss of a batch, which is now on the model's device, with floats in its type. A
  /// Pipeline has its own: it takes the batch's last tensor as its target, and the others as its
  /// inputs.
  virtual at::Tensor loss(const std::vector<at::Tensor>& /*batch*/) {
    throw Error("the plug-in's model is not a deepshard::Pipeline, so it must define loss");
  }
};

}  // namespace deepshard

/// A plug-in must have been built against these very versions.
#define DEEPSHARD_PLUGIN_ABI "deepshard " DEEPSHARD_VERSION " on LibTorch " TORCH_VERSION

/// Makes a shared library a plug-in. Write it once, outside any namespace.
#define DEEPSHARD_PLUGIN(Class)                                                                \
  extern "C" DEEPSHARD_API const char* deepshard_plugin_abi() { return DEEPSHARD_PLUGIN_ABI; } \
  extern "C" DEEPSHARD_API deepshard::Plugin* deepshard_make_plugin(                           \
      const deepshard::PluginArguments& arguments) {                                           \
    return new Class(arguments);                                                               \
  }

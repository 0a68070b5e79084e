#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/config_schemas/source.h>
#include <deepshard/device/memory_report.h>
#include <deepshard/engine/arguments.h>
#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace deepshard {

struct Options {
  /// The ranks that train together. By default, all that were launched together.
  std::optional<Group> world{};
  /// What "auto" stands for: dotted key to JSON text.
  std::map<std::string, std::string> auto_values{};
  /// The optimizer block to use if the config has none, as JSON text.
  std::string default_optimizer{};
  /// Receives rank 0's notes, warnings and progress, a line at a time. By default, stderr does.
  std::function<void(const std::string&)> log{};
};

struct BackwardOptions {
  /// How many items (tokens, say) the loss is the mean of. Give it in every call of an update or in
  /// none; the update then follows the mean over all items of all ranks. With 0 the loss is
  /// ignored.
  std::optional<int64_t> count{};
  bool retain_graph = false;
};

/// What one update did. It is the same on all ranks.
struct Update {
  int64_t step;      ///< from 1, skipped updates included
  double loss;       ///< the mean over the global batch, before the update
  double lr;         ///< before any group's `lr_scale`
  double grad_norm;  ///< before clipping
  bool skipped;      ///< the gradient was not finite, or all counts were 0
};

/// Trains an unchanged model as a ds_config.json says. All ranks must create it together, and make
/// the same calls to `backward`, `step` and `flush`. Failures throw Error.
class Engine {
 public:
  using Factory = std::function<std::shared_ptr<torch::nn::Module>(const Mesh&)>;

  /// Moves the model's weights into flat buffers, and gives every rank rank 0's values. A holder is
  /// ruled out first, because asking whether it can be called with a mesh is a compile error.
  template <class Make>
    requires(!std::is_base_of_v<torch::detail::ModuleHolderIndicator, Make> &&
             std::is_invocable_v<Make&, const Mesh&>)
  Engine(Make factory, const ConfigSource& config, const Options& options = {})
      : Engine(options, Factory(std::move(factory)), config) {}
  Engine(std::shared_ptr<torch::nn::Module> model, const ConfigSource& config,
         const Options& options = {});
  template <class Module>
  Engine(const torch::nn::ModuleHolder<Module>& model, const ConfigSource& config,
         const Options& options = {})
      : Engine(std::shared_ptr<torch::nn::Module>(model.ptr()), config, options) {}
  ~Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;

  /// Returns `function(args...)`, run with the tuned kernels and the config's recompute options.
  /// Tensors among the arguments, also in vectors and optionals, move to the model's device;
  /// floating ones take the model's type.
  template <class Function, class... Args>
  auto forward(Function&& function, Args&&... args) {
    const ForwardScope scope(*this);
    return std::invoke(std::forward<Function>(function),
                       engine::place(scope.placement, std::forward<Args>(args))...);
  }

  /// Adds the gradient of a scalar loss, the mean over this rank's micro-batch. Several calls
  /// before one `step` add up. Gradients go to the engine's buffers, and `.grad` stays undefined.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  /// Ends a micro-batch. After every `gradient_accumulation_steps` of them, updates the weights.
  std::optional<Update> step();

  /// Updates from the micro-batches since the last update, if there are any.
  std::optional<Update> flush();

  const Config& config() const;
  const Mesh& mesh() const;
  const std::shared_ptr<torch::nn::Module>& model() const;
  MemoryReport memory_report() const;

 private:
  class State;

  Engine(const Options& options, const Factory& factory, const ConfigSource& config);

  struct ForwardScope {
    explicit ForwardScope(const Engine& engine);
    ~ForwardScope();
    ForwardScope(const ForwardScope&) = delete;
    ForwardScope& operator=(const ForwardScope&) = delete;

    struct Parts;
    State& state;
    const engine::Placement& placement;
    std::unique_ptr<Parts> parts;
  };

  std::unique_ptr<State> state_;
};

}  // namespace deepshard

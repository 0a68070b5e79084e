#pragma once

#include <deepshard/checkpoints/options.h>
#include <deepshard/comm/mesh.h>
#include <deepshard/common/api.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/config_schemas/source.h>
#include <deepshard/device/memory/report.h>
#include <deepshard/engine/forward_scope.h>
#include <deepshard/engine/step_result.h>
#include <deepshard/parallel/pipeline/pipeline.h>
#include <deepshard/parallel/pipeline/report.h>
#include <deepshard/precision/fp8/report.h>
#include <deepshard/zero/optim/optimizer_factory.h>
#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace deepshard {

class ModelView;

/// What the config's file cannot say.
struct Options {
  /// The ranks that train together. By default, all that were launched together.
  std::optional<Group> world{};
  /// What "auto" stands for: dotted key to JSON text.
  std::map<std::string, std::string> auto_values{};
  /// The optimizer block to use if the config has none, as JSON text.
  std::string default_optimizer{};
  /// A torch::optim optimizer of your own, in the place of the config's.
  OptimizerFactory optimizer{};
  /// The rate of each update, in the place of the config's scheduler. Updates count from 1, without
  /// the skipped ones.
  std::function<double(int64_t update)> schedule{};
  /// Receives rank 0's notes, warnings and progress, a line at a time; `log_to_stderr` will do.
  /// Without it only a failed save is printed, unless the config asks for a report, as
  /// `steps_per_print` does.
  std::function<void(const std::string&)> log{};
  /// Whether `log` also gets the notes that call for no action.
  bool verbose = true;
};

/// Prints a line, after "deepshard: ".
DEEPSHARD_API void log_to_stderr(const std::string& line);

struct BackwardOptions {
  /// How many items (tokens, say) the loss is the mean of. Give it in every call of an update or in
  /// none; the update then follows the mean over all items of all ranks. With 0 the loss is
  /// ignored.
  std::optional<int64_t> count{};
  bool retain_graph = false;
};

/// Trains an unchanged model as a ds_config.json says. All ranks must create it together, and make
/// the same calls to `backward`, `step` and `flush`. Failures throw Error.
class DEEPSHARD_API Engine {
 public:
  using Factory = std::function<std::shared_ptr<torch::nn::Module>(const Mesh&)>;
  using ViewFactory = std::function<std::shared_ptr<const ModelView>(const Mesh&)>;

  /// Moves the model's weights into flat buffers, and gives every rank rank 0's values. A holder is
  /// ruled out first, because asking whether it can be called with a mesh is a compile error.
  template <class Make>
    requires(!std::is_base_of_v<torch::detail::ModuleHolderIndicator, Make> &&
             std::is_invocable_v<Make&, const Mesh&>)
  Engine(Make factory, const ConfigSource& config, const Options& options = {})
      : Engine(options, Factory(std::move(factory)), config) {}
  /// Likewise, for a model that is already built.
  Engine(std::shared_ptr<torch::nn::Module> model, const ConfigSource& config,
         const Options& options = {});
  template <class Module>
  Engine(const torch::nn::ModuleHolder<Module>& model, const ConfigSource& config,
         const Options& options = {})
      : Engine(std::shared_ptr<torch::nn::Module>(model.ptr()), config, options) {}
  /// For bindings to other languages, whose models are not C++ modules. `model()` is then null.
  static Engine from_view(const ViewFactory& factory, const ConfigSource& config,
                          const Options& options = {});
  /// Waits for a save that is being written. It never finalizes MPI.
  ~Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;

  /// Returns `function(args...)`, run with the tuned kernels and the config's recompute options.
  /// Tensors among the arguments, also in vectors and optionals, move to the model's device. They
  /// keep their type until they meet a weight of another one.
  template <class Function, class... Args>
  auto forward(Function&& function, Args&&... args) {
    const engine::ForwardScope scope(passes());
    try {
      return std::invoke(std::forward<Function>(function),
                         engine::place(device(), std::forward<Args>(args))...);
    } catch (const std::exception& fault) {
      scope.note(fault);
      throw;
    }
  }

  /// Adds the gradient of a scalar loss, the mean over this rank's micro-batch. Several calls
  /// before one `step` add up. Gradients go to the engine's buffers, not to `.grad`.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  /// Does `backward(forward(function, args...))`, and first runs `function` as plain LibTorch
  /// would: unsharded, and without recompute or tuning. The update then compares the two, and
  /// throws Error, naming the first gradient, weight or buffer that differs. Use it for all
  /// micro-batches of the first few updates. It changes no result.
  template <class Function, class... Args>
  void verify(const BackwardOptions& options, Function&& function, Args&&... args) {
    verify_call([&] { return std::invoke(function, engine::place(device(), args)...); }, options);
  }
  template <class Function, class... Args>
    requires(!std::is_same_v<std::remove_cvref_t<Function>, BackwardOptions>)
  void verify(Function&& function, Args&&... args) {
    verify(BackwardOptions{}, std::forward<Function>(function), std::forward<Args>(args)...);
  }

  /// Ends a micro-batch. After every `gradient_accumulation_steps` of them, updates the weights.
  StepResult step();
  /// Likewise, but updates exactly if `boundary` is true.
  StepResult step(bool boundary);

  /// Updates from the micro-batches since the last update, if there are any. If not, it brings a
  /// GPU's logs up to date.
  StepResult flush();

  /// For a Pipeline, in the place of `forward`, `backward` and `step`: one update from these
  /// micro-batches. All ranks pass equally many; usually, `gradient_accumulation_steps`.
  StepResult train_batch(const std::vector<MicroBatch>& micro_batches);
  /// Likewise, and compares as `verify` does.
  StepResult verify_batch(const std::vector<MicroBatch>& micro_batches);
  /// Collective. A Pipeline's mean loss over all ranks' micro-batches, in eval mode and without
  /// gradients.
  double eval_batch(const std::vector<MicroBatch>& micro_batches);
  /// Likewise, without targets. Returns the last layer's results by micro-batch, on the last stage
  /// only.
  std::vector<std::vector<at::Tensor>> predict_batch(const std::vector<MicroBatch>& micro_batches);
  /// Collective. Of the training batches since the last call.
  PipelineReport pipeline_report();

  /// Collective. A weight's whole gradient since the last update: the mean, before clipping.
  at::Tensor gradient(const at::Tensor& param);

  /// Collective. Runs `work` while these weights, or else all, are whole and may be read, saved or
  /// edited. Only stage 3 needs it. All ranks must make the same edits.
  void with_whole_weights(const std::function<void()>& work,
                          const std::vector<at::Tensor>& params = {});

  /// Collective, between updates. Adds a save to a run's folder, and writes it in the background.
  /// It first waits for the save before. If it throws, no save is lost and training can go on.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {});
  /// Whether the last save is still being written.
  bool is_saving() const;
  /// Returns the last save's path once it is whole, or throws Error if it failed. Either happens
  /// once; after that the path is empty.
  std::filesystem::path wait_for_save();

  /// Collective, between updates. Goes on from a save, or from the newest in a run's folder, on any
  /// layout. Throws Error, having changed nothing, if that is absent, damaged or another model's.
  Loaded load(const std::filesystem::path& path, const LoadOptions& options = {});

  /// What `Options::optimizer` made, or null.
  torch::optim::Optimizer* optimizer() const;
  /// With every default and "auto" filled in.
  const Config& config() const;
  /// The engine's own groups, which the program may use between its calls.
  const Mesh& mesh() const;
  /// What the constructor or the factory gave.
  const std::shared_ptr<torch::nn::Module>& model() const;
  /// This rank's bytes, by kind and tier.
  MemoryReport memory_report() const;
  /// With FP8 and delayed scaling, by the names of this stage's weights that have a history.
  std::map<std::string, Fp8Scales> fp8_scales() const;

 private:
  struct DEEPSHARD_INTERNAL Impl;

  Engine(const Options& options, const Factory& factory, const ConfigSource& config);
  Engine(const ConfigSource& config, const ViewFactory& factory, const Options& options);

  at::Device device() const;
  engine::Passes& passes() const;
  void verify_call(const std::function<at::Tensor()>& loss_of, const BackwardOptions& options);
  StepResult pipeline_step(const std::vector<MicroBatch>& micro_batches, bool verified);

  std::unique_ptr<Impl> impl_;
};

}  // namespace deepshard

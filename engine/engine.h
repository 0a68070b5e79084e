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

namespace engine {
class BoundEngine;
struct BindingOptions;
}  // namespace engine

/// The engine's settings that a config file cannot express.
struct Options {
  /// The ranks that train together. By default, these are all ranks that were launched together.
  std::optional<Group> world{};
  /// The values of the config's "auto" entries, as a map from dotted key to JSON text.
  std::map<std::string, std::string> auto_values{};
  /// The optimizer block to use if the config has none, as JSON text.
  std::string default_optimizer{};
  /// Creates a client optimizer, which is a torch::optim optimizer that replaces the config's.
  OptimizerFactory optimizer{};
  /// Returns the learning rate of each optimizer step, and replaces the config's scheduler. Steps
  /// count from 1, and skipped steps do not count.
  std::function<double(int64_t step)> schedule{};
  /// Receives rank 0's notes, warnings and progress, one line at a time. `log_to_stderr` is a
  /// ready-made choice. Without a log, the engine prints only that a checkpoint has failed, unless
  /// the config asks for a report, as `steps_per_print` does.
  std::function<void(const std::string&)> log{};
  /// Whether `log` also receives the notes that need no action.
  bool verbose = true;
};

/// Prints a line to stderr, with the prefix "deepshard: ".
DEEPSHARD_API void log_to_stderr(const std::string& line);

struct BackwardOptions {
  /// The number of items, such as tokens, that the loss is the mean of. Give it in every `backward`
  /// of an accumulation window, or in none. The step then uses the mean over all items of all
  /// ranks. A count of 0 makes the engine ignore the loss.
  std::optional<int64_t> count{};
  bool retain_graph = false;
  /// If this is false, the step uses the sum over the micro-batches instead of their mean, and
  /// still the mean over the ranks. It must be the same in every `backward` of an accumulation
  /// window, and cannot be combined with a count.
  bool scale_wrt_gas = true;
};

/// Trains an unmodified model as a ds_config.json specifies, like the engine that
/// `deepspeed.initialize` returns. All ranks must create it together, and make the same calls to
/// `backward`, `step` and `flush`. All ranks must also call each method that is marked
/// "Collective". Failures throw Error.
class DEEPSHARD_API Engine {
 public:
  using Factory = std::function<std::shared_ptr<torch::nn::Module>(const Mesh&)>;
  using ViewFactory = std::function<std::shared_ptr<const ModelView>(const Mesh&)>;

  /// Builds the model by calling `factory` with the mesh. It then moves the parameters into flat
  /// buffers, and gives every rank rank 0's values. The constraint rules out a ModuleHolder first,
  /// because asking whether one can be called with a mesh is a compile error.
  template <class Make>
    requires(!std::is_base_of_v<torch::detail::ModuleHolderIndicator, Make> &&
             std::is_invocable_v<Make&, const Mesh&>)
  Engine(Make factory, const ConfigSource& config, const Options& options = {})
      : Engine(options, Factory(std::move(factory)), config) {}
  /// Takes a model that is already built, moves its parameters into flat buffers, and gives every
  /// rank rank 0's values.
  Engine(std::shared_ptr<torch::nn::Module> model, const ConfigSource& config,
         const Options& options = {});
  template <class Module>
  Engine(const torch::nn::ModuleHolder<Module>& model, const ConfigSource& config,
         const Options& options = {})
      : Engine(std::shared_ptr<torch::nn::Module>(model.ptr()), config, options) {}
  /// Creates an engine for a model that is not a C++ module, as bindings to other languages need.
  /// `model()` then returns null.
  static Engine from_view(const ViewFactory& factory, const ConfigSource& config,
                          const Options& options = {});
  /// Waits for a checkpoint that is being written. It never finalizes MPI.
  ~Engine();
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;

  /// Runs a forward pass, and returns `function(args...)`. The function runs with the optimized CPU
  /// kernels and the config's activation checkpointing options. Tensor arguments, including those
  /// in vectors and optionals, move to the model's device. They keep their dtype until an operator
  /// uses them with a parameter of another dtype.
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

  /// Accumulates the gradient of a scalar loss, which is the mean over this rank's micro-batch. The
  /// gradients of several calls before one `step` add up. They go to the engine's buffers, not to
  /// `.grad`.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  /// Does `backward(forward(function, args...))`, but first runs `function` as plain LibTorch
  /// would: unsharded, and without activation checkpointing or the optimized CPU kernels. The
  /// optimizer step then compares the two runs, and throws an Error that names the first gradient,
  /// parameter or buffer that differs. Use it for all micro-batches of the first few steps. It
  /// changes no result.
  template <class Function, class... Args>
  void verify(const BackwardOptions& options, Function&& function, Args&&... args) {
    verify_call([&] { return std::invoke(function, engine::place(device(), args)...); }, options);
  }
  template <class Function, class... Args>
    requires(!std::is_same_v<std::remove_cvref_t<Function>, BackwardOptions>)
  void verify(Function&& function, Args&&... args) {
    verify(BackwardOptions{}, std::forward<Function>(function), std::forward<Args>(args)...);
  }

  /// Collective. Checks how the model is split: by tensor, sequence or expert parallelism.
  /// `undivided` is the same model, built from `mesh().undivided()`, and its values are
  /// overwritten. `loss_of` is called with each of the two, in eval mode and in fp32. Throws an
  /// Error that names the loss or the first gradient that differs. It changes no result.
  void verify_undivided(const std::shared_ptr<torch::nn::Module>& undivided,
                        const std::function<at::Tensor(torch::nn::Module& model)>& loss_of);
  /// Does that for a Pipeline, against one whose layers all run on this rank.
  void verify_undivided(const std::shared_ptr<Pipeline>& undivided, const MicroBatch& micro_batch);

  /// Collective. Runs `function(args...)` without gradients, to count the tokens of each expert.
  /// The balancing loss covers a whole optimizer step, so if that has several micro-batches, call
  /// this for each of them, in order, before the first `backward`, and with the same options. It
  /// does nothing for a model without a balancing loss.
  template <class Function, class... Args>
  void measure_expert_load(const BackwardOptions& options, Function&& function, Args&&... args) {
    measure_call([&] { forward(function, args...); }, options);
  }
  /// Returns whether the model has experts with a balancing loss.
  bool has_balancing_loss() const;

  /// Ends a micro-batch, and takes an optimizer step after every `gradient_accumulation_steps`
  /// micro-batches. The result is empty if it took no step.
  StepResult step();
  /// Ends a micro-batch, and takes an optimizer step if and only if `boundary` is true.
  StepResult step(bool boundary);

  /// Takes an optimizer step with the micro-batches since the last step. If there are none, it only
  /// logs the last step, whose logging may still be pending on a GPU.
  StepResult flush();

  /// Takes one optimizer step with these micro-batches. For a Pipeline, this replaces `forward`,
  /// `backward` and `step`. All ranks must pass the same number of micro-batches, which is usually
  /// `gradient_accumulation_steps`.
  StepResult train_batch(const std::vector<MicroBatch>& micro_batches);
  /// Does `train_batch`, and compares it with plain training as `verify` does.
  StepResult verify_batch(const std::vector<MicroBatch>& micro_batches);
  /// Collective. Returns a Pipeline's mean loss over all ranks' micro-batches. The model runs in
  /// eval mode and without gradients.
  double eval_batch(const std::vector<MicroBatch>& micro_batches);
  /// Collective. Runs a Pipeline in eval mode, without gradients or targets. On the last stage
  /// only, it returns the last layer's outputs for each micro-batch.
  std::vector<std::vector<at::Tensor>> predict_batch(const std::vector<MicroBatch>& micro_batches);
  /// Collective. Returns a Pipeline's statistics for the training batches since the last call.
  PipelineReport pipeline_report();

  /// Collective. Returns a parameter's full gradient since the last optimizer step. It is the mean
  /// over the micro-batches and ranks, before clipping.
  at::Tensor gradient(const at::Tensor& param);

  /// Collective. Gathers `params`, or all parameters if that is empty, and runs `work`, which may
  /// read, save or edit them. This is DeepSpeed's `GatheredParameters`, and only ZeRO stage 3 needs
  /// it. All ranks must make the same edits.
  void with_whole_weights(const std::function<void()>& work,
                          const std::vector<at::Tensor>& params = {});

  /// Collective. Adds a checkpoint to a run's folder, and writes it in the background. Call it
  /// between optimizer steps. It first waits for the previous checkpoint. If it throws, no
  /// checkpoint is lost and training can continue.
  void save(const std::filesystem::path& folder, const SaveOptions& options = {});
  /// Returns whether the last checkpoint is still being written.
  bool is_saving() const;
  /// Waits for the last checkpoint and returns its path, or throws Error if writing it failed. Each
  /// checkpoint is reported once, and later calls return an empty path.
  std::filesystem::path wait_for_save();

  /// Collective. Resumes from a checkpoint, or from the newest one in a run's folder, whatever
  /// layout wrote it. Call it between optimizer steps. If the checkpoint is missing, is damaged or
  /// belongs to another model, this throws Error and changes nothing.
  Loaded load(const std::filesystem::path& path, const LoadOptions& options = {});

  /// Returns the client optimizer that `Options::optimizer` created, or null if there is none.
  torch::optim::Optimizer* optimizer() const;
  /// Returns the config, with every default and "auto" value filled in.
  const Config& config() const;
  /// Returns the engine's process groups, which the application may use between calls of the
  /// engine.
  const Mesh& mesh() const;
  /// Returns the model that the constructor was given, or that the factory built.
  const std::shared_ptr<torch::nn::Module>& model() const;
  /// Returns this rank's memory use in bytes, by kind and tier.
  MemoryReport memory_report() const;
  /// Returns the scales of FP8's delayed scaling by parameter name, for the parameters of this
  /// pipeline stage that have a history. The map is empty without delayed scaling.
  std::map<std::string, Fp8Scales> fp8_scales() const;

 private:
  friend class engine::BoundEngine;
  struct DEEPSHARD_INTERNAL Impl;

  Engine(const Options& options, const Factory& factory, const ConfigSource& config);
  DEEPSHARD_INTERNAL Engine(const ConfigSource& config, const ViewFactory& factory,
                            const Options& options, engine::BindingOptions binding);

  at::Device device() const;
  engine::Passes& passes() const;
  void verify_call(const std::function<at::Tensor()>& loss_of, const BackwardOptions& options);
  void measure_call(const std::function<void()>& pass, const BackwardOptions& options);
  StepResult pipeline_step(const std::vector<MicroBatch>& micro_batches, bool verified);

  std::unique_ptr<Impl> impl_;
};

}  // namespace deepshard

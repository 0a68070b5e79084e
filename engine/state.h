#pragma once

#include <deepshard/activation/store.h>
#include <deepshard/engine/monitors/monitors.h>
#include <deepshard/engine/reporter.h>
#include <deepshard/engine/saves/saver.h>
#include <deepshard/engine/schedule.h>
#include <deepshard/engine/verifier.h>
#include <deepshard/precision/loss_scaler.h>

namespace deepshard {

/// The order of work in a training step.
class Engine::State {
 public:
  State(const Factory& factory, const ConfigSource& source, const Options& options,
        const Group& world, const engine::Log& log);
  ~State();
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void backward(const at::Tensor& loss, const BackwardOptions& options);
  /// `forward` runs `loss_of` in the engine's scope.
  void verify(const std::function<at::Tensor()>& loss_of,
              const std::function<at::Tensor()>& forward, const BackwardOptions& options);
  std::optional<Update> step(std::optional<bool> boundary);
  std::optional<Update> flush();
  at::Tensor gradient(const at::Tensor& weight);

  void save(const std::filesystem::path& folder, const SaveOptions& options);
  Loaded load(const std::filesystem::path& path, const LoadOptions& options);

  const engine::Agreement agreement;
  const Config& config = agreement.config;
  const Mesh mesh;
  engine::Reporter reporter;
  std::unique_ptr<engine::Shards> shards;
  std::shared_ptr<activation::Store> store;
  std::unique_ptr<saves::Saver> saver;
  std::string forward_fault;  ///< what the last forward threw

 private:
  void add_gradient(const at::Tensor& given, const BackwardOptions& options);
  Update update();
  double loss_factor() const;
  void attempt(engine::Phase phase, const std::function<void()>& work);
  /// As `attempt`, for work that has changed nothing when it throws SharedError.
  void attempt_safely(engine::Phase phase, const std::function<void()>& work);
  void abandon(const std::string& reason) const;
  void come_to_rest(engine::Phase phase);
  void resume(const saves::Manifest& manifest);
  void require_sound() const;
  void trim_cache(int64_t idle_updates) const;

  engine::ThreadCount threads_;
  OptimizerFactory own_optimizer_;
  std::unique_ptr<engine::Schedule> schedule_;
  std::optional<precision::LossScaler> scaler_;
  std::unique_ptr<engine::Verifier> verifier_;
  engine::Window window_;
  std::unique_ptr<monitors::Monitors> monitors_;
  saves::Counters counters_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::optional<std::string> failure_;
};

}  // namespace deepshard

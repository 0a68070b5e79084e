#pragma once

#include <ATen/ATen.h>
#include <deepshard/precision/casts.h>
#include <deepshard/tests/parallel/chains.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {

/// By default, every rank is a stage.
inline Settings in_stages(int count = world().size()) {
  return {"pipeline.stages=" + std::to_string(count), "pipeline.partition=uniform"};
}

/// On four ranks, two stages of two replicas.
inline Settings in_replicated_stages() {
  return in_stages(world().size() == 4 ? 2 : world().size());
}

inline Engine pipeline_engine(const std::function<void(Pipeline&)>& add_layers,
                              const Settings& settings, const Options& options = quiet()) {
  const auto layers = std::make_shared<Pipeline>();
  add_layers(*layers);
  layers->to(test_device());
  return {layers, config_with(settings), options};
}

inline void for_each_schedule_and_mode(const std::function<void(const Settings&)>& test) {
  for (const std::string schedule : {"gpipe", "1f1b"}) {
    for (const std::string mode : {"always", "except_last", "never"}) {
      SCOPED_TRACE(fmt::format("{}, {}", schedule, mode));
      test({"deepshard.pipeline.schedule=" + schedule, "deepshard.pipeline.checkpoint=" + mode});
    }
  }
}

/// A pipeline under an engine, and its twin under plain training on every replica's micro-batches.
struct PipelineTwins {
  /// The samples in each micro-batch. They are counted unless all are equal.
  using Sizes = std::vector<int64_t>;

  PipelineTwins(const Chained& model, const Settings& settings, const Options& options = quiet())
      : twin(model.make_twin()),
        engine(pipeline_engine(model.add_layers, settings, options)),
        plain(twin, engine.config()) {
    for (const auto& weight : twin->named_parameters())
      start[weight.key()] = weight->detach().to(at::kDouble);
  }

  /// Also returns the twin's mean loss, after calling `each` with its terms.
  std::pair<std::vector<MicroBatch>, double> draw(
      const Sizes& sizes, const std::function<void(const at::Tensor&)>& each) {
    const bool counted = std::ranges::min(sizes) != std::ranges::max(sizes);
    const Group& data = engine.mesh().data();
    std::vector<MicroBatch> own;
    double sum = 0;
    divisor = 0;
    for (int rank = 0; rank < data.size(); ++rank) {
      for (const int64_t size : sizes) {
        const at::Tensor x = samples(size, ++drawn);
        if (rank == data.rank())
          own.push_back({{x}, {x}, counted ? std::optional(size) : std::nullopt});
        if (size == 0) continue;
        const at::Tensor loss =
            twin->loss(
                x.to(precision::model_type(engine.config().precision).value_or(at::kFloat))) *
            (counted ? size : 1);
        each(loss);
        sum += loss.item<double>();
        divisor += static_cast<double>(counted ? size : 1);
      }
    }
    return {own, sum / divisor};
  }

  double tolerance() const {
    return precision::model_type(engine.config().precision) ? 3e-2 : 1e-4;
  }

  void train(const Sizes& sizes, bool verified = false) {
    const auto [batch, loss] = draw(sizes, [&](const at::Tensor& term) { plain.backward(term); });
    const double norm = plain.update(divisor);
    const Update update = *(verified ? engine.verify_batch(batch) : engine.train_batch(batch));
    EXPECT_FALSE(update.skipped);
    EXPECT_NEAR(update.loss, loss, tolerance() * loss);
    EXPECT_NEAR(update.grad_norm, norm, tolerance() * norm);
    for (const auto& [name, ours] : weights()) {
      const at::Tensor& first = start.at(name);
      EXPECT_TRUE(close(ours - first, twin->named_parameters()[name] - first, 3 * tolerance()))
          << name;
    }
  }

  void evaluate(const Sizes& sizes) {
    const at::NoGradGuard no_grad;
    twin->eval();
    const auto [batch, loss] = draw(sizes, [](const at::Tensor&) {});
    twin->train();
    EXPECT_NEAR(engine.eval_batch(batch), loss, tolerance() * loss);
    EXPECT_TRUE(engine.model()->is_training());
  }

  /// This stage's.
  std::map<std::string, at::Tensor> weights() {
    std::map<std::string, at::Tensor> copies;
    engine.with_whole_weights([&] {
      for (const auto& weight : engine.model()->named_parameters())
        copies[weight.key()] = weight->detach().cpu().clone();
    });
    return copies;
  }

  std::shared_ptr<Net> twin;
  Engine engine;
  PlainTrainer plain;
  std::map<std::string, at::Tensor> start;
  uint64_t drawn = 0;
  double divisor = 0;
};

}  // namespace deepshard::testing

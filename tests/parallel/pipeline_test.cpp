// Pipelines against plain training.
#include <deepshard/comm/object_collectives.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/parallel/pipeline_twins.h>
#include <deepshard/tests/support/usage.h>
#include <deepshard/torch_ext/geometry.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

namespace deepshard::testing {
namespace {

Settings decayed() {
  return adamw() + Settings{"optimizer.params.weight_decay=0.1", "gradient_clipping=0.1"};
}

TEST(RanksPipeline, BoundariesCarryAnyTensorsOfChangingShapes) {
  for_each_schedule_and_mode([](const Settings& variant) {
    PipelineTwins twins(mixed_chain(), in_stages() + variant + decayed());
    twins.train({4, 2, 7, 5, 1});
    twins.train({3, 1});
    twins.evaluate({6, 2, 1});
  });
}

TEST(RanksPipeline, AnyNumberOfMicroBatchesTrainsTiedLayersAlike) {
  for_each_schedule_and_mode([](const Settings& variant) {
    PipelineTwins twins(tied_chain(),
                        in_stages() + variant + Settings{"pipeline.partition=parameters"});
    for (const int count : {1, 3, 8}) {
      twins.train(PipelineTwins::Sizes(count, 4));
      twins.evaluate(PipelineTwins::Sizes(count, 4));
      twins.evaluate({2, 0, 3});
    }
    const auto weights = twins.weights();
    const int64_t print = weights.contains("ends.weight")
                              ? static_cast<int64_t>(torch_ext::fingerprint(
                                    torch_ext::element_bytes(weights.at("ends.weight"))))
                              : 0;
    const auto prints = comm::gather_numbers(world(), std::array{print}, "the tied copies");
    EXPECT_NE(prints.front(), 0);
    EXPECT_EQ(prints.front(), prints.back());
    for (const auto& stage : twins.engine.pipeline_report().stages)
      EXPECT_FALSE(stage.layers.empty());
  });
}

TEST(RanksPipeline, RecomputationAddsOnlyItsForwardsAndSavesMemory) {
  constexpr int kMicro = 8;
  constexpr int64_t kRows = 2048;
  const int stage = world().rank();
  std::map<std::pair<PipelineSchedule, PipelineCheckpoint>, int64_t> peaks;
  std::map<PipelineSchedule, std::vector<at::Tensor>> results;
  for_each_schedule_and_mode([&](const Settings& variant) {
    int calls = 0;
    int built = 0;
    std::vector<torch_ext::WeakStorage> activations;
    int64_t most_live = 0;
    at::manual_seed(1);
    Engine engine = pipeline_engine(
        [&](Pipeline& layers) {
          for (int i = 0; i < world().size(); ++i) {
            layers.add(
                std::to_string(i), [&] { return ++built, torch::nn::Linear(kFeatures, kFeatures); },
                [&](torch::nn::LinearImpl& linear, at::Tensor x) {
                  ++calls;
                  x = linear.forward(x).tanh();
                  activations.push_back(torch_ext::weak_storage(x));
                  most_live = std::max(
                      most_live,
                      std::ranges::count(activations, false, &torch_ext::WeakStorage::expired));
                  for (int k = 0; k < 6; ++k) x = at::dropout(x, 0.1, true).sin();
                  return x;
                });
          }
          layers.set_loss([](const at::Tensor& x) { return x.square().mean(); });
        },
        in_stages() + variant);
    const std::vector<MicroBatch> batch(kMicro, {{samples(kRows, 1)}});
    const int64_t before = take_device_usage().live;
    *engine.train_batch(batch);
    const PipelineConfig& config = engine.config().pipeline;
    peaks[{config.schedule, config.checkpoint}] = take_device_usage().peak - before;

    const bool never = config.checkpoint == PipelineCheckpoint::never;
    const int allowed =
        config.schedule == PipelineSchedule::gpipe ? kMicro : world().size() - stage;
    EXPECT_EQ(built, 1);
    EXPECT_EQ(calls, never                                             ? kMicro
                     : config.checkpoint == PipelineCheckpoint::always ? 2 * kMicro
                                                                       : 2 * kMicro - 1);
    EXPECT_LE(most_live, never ? allowed : 2);
    EXPECT_GE(most_live, never ? allowed : 1);
    const std::vector<at::Tensor> weights = engine.model()->parameters();
    EXPECT_TRUE(identical(weights, results.try_emplace(config.schedule, weights).first->second));

    const PipelineReport report = engine.pipeline_report();
    const PipelineReport::Stage& own = report.stages.at(stage);
    EXPECT_EQ(own.live_micro_batches, allowed);
    EXPECT_EQ(own.recompute > 0, !never);
    EXPECT_GT(std::min(own.forward, own.backward), 0);
    EXPECT_GE(own.peak_bytes, (peaks[{config.schedule, config.checkpoint}]));
    EXPECT_DOUBLE_EQ(report.ideal_bubble, (world().size() - 1.0) / (kMicro + world().size() - 1));
    EXPECT_TRUE(contains(report.to_string(), "retries"));
  });
  if (!test_device().is_cpu() && !is_simulated()) return;
  const auto peak = [&](PipelineSchedule schedule, PipelineCheckpoint mode) {
    return peaks.at({schedule, mode});
  };
  EXPECT_LT(peak(PipelineSchedule::gpipe, PipelineCheckpoint::always),
            peak(PipelineSchedule::gpipe, PipelineCheckpoint::never) / 2);
  EXPECT_LT(peak(PipelineSchedule::one_f_one_b, PipelineCheckpoint::never),
            0.7 * peak(PipelineSchedule::gpipe, PipelineCheckpoint::never));
}

TEST(RanksPipeline, SkipsAndBatchNormEqualPlainTraining) {
  for_each_schedule_and_mode([](const Settings& variant) {
    for (const char* interval : {"pipeline.activation_checkpoint_interval=1",
                                 "pipeline.activation_checkpoint_interval=3"}) {
      PipelineTwins twins(normed_chain(), in_stages() + variant + Settings{interval});
      twins.train({4, 4, 4}, true);
      twins.train({4, 6, 3, 2, 5});
      twins.evaluate({3, 3});
      for (const auto& buffer : twins.engine.model()->named_buffers())
        EXPECT_TRUE(close(buffer.value(), twins.twin->named_buffers()[buffer.key()], 1e-4))
            << buffer.key();
    }
  });
}

TEST(RanksPipeline, DeferredBatchNormHasTheWholeBatchsStatistics) {
  for_each_schedule_and_mode([](const Settings& variant) {
    const auto make = [](bool cumulative) {
      return torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(kFeatures).momentum(
          cumulative ? std::nullopt : std::optional(0.3)));
    };
    // Each sees the samples themselves, so that a whole batch is its reference.
    Engine engine = pipeline_engine(
        [&](Pipeline& layers) {
          for (int i = 0; i < 4; ++i) {
            layers.add(
                std::to_string(i), [=] { return make(i % 2 == 1); },
                [](torch::nn::BatchNorm1dImpl& norm, const at::Tensor& x, const at::Tensor& sum) {
                  return std::pair(x, sum + norm.forward(x).sin().mean());
                });
          }
          layers.set_loss([](const at::Tensor&, const at::Tensor& sum) { return sum; });
        },
        in_stages() + variant + Settings{"deepshard.pipeline.deferred_batch_norm=true"});
    std::array whole{make(false), make(true)};
    for (int step = 1; step <= 3; ++step) {
      const at::Tensor x = samples(12, step) * step + 100;
      std::vector<MicroBatch> batch;
      for (const at::Tensor& part : x.split_with_sizes({3, 7, 2}))
        batch.push_back({{part, at::zeros({})}});
      step == 1 ? engine.verify_batch(batch) : engine.train_batch(batch);
      for (auto& norm : whole) norm(x);
    }
    for (const auto& buffer : engine.model()->named_buffers()) {
      EXPECT_TRUE(close(buffer.value(),
                        whole[std::stoi(buffer.key()) % 2]->named_buffers()[buffer.key().substr(2)],
                        1e-5))
          << buffer.key();
    }
  });
}

TEST(RanksPipeline, ComposesWithZeroPrecisionAndVerify) {
  const Scratch scratch;
  for (const Settings& variant : std::vector<Settings>{
           {"zero_optimization.overlap_comm=true", "zero_optimization.reduce_bucket_size=100",
            "activation_checkpointing.cpu_checkpointing=true",
            "deepshard.activation_offload_path=" + Json(scratch / "").dump()},
           {"bf16.enabled=true", "deepshard.pipeline.schedule=gpipe",
            R"(optimizer={"type": "SGD", "params": {"lr": 3}})", "gradient_clipping=0"},
           {"fp16.enabled=true", "fp16.initial_scale_power=8",
            R"(optimizer={"type": "SGD", "params": {"lr": 3}})", "gradient_clipping=0"},
           {"optimizer.type=Lamb", offload_to_disk("optimizer", scratch)}}) {
    for_each_stage([&](const Settings& stage) {
      SCOPED_TRACE(variant.front());
      PipelineTwins twins(tied_chain(), in_replicated_stages() + decayed() + stage + variant +
                                            Settings{"deepshard.replica_check_interval=1"});
      twins.train({4, 0, 3}, true);
      twins.train({4, 4}, true);
      twins.evaluate({2, 3});
      twins.train({2, 5, 0, 4});
    });
  }
}

TEST(RanksPipeline, TakesTheApplicationsOptimizerEvenOnAStageWithoutParameters) {
  Options options = quiet();
  options.optimizer = [](const NamedTensors& weights) {
    return std::make_shared<torch::optim::AdamW>(
        weights.values(), torch::optim::AdamWOptions(0.01).eps(1e-4).weight_decay(0.1));
  };
  Settings settings = in_stages() + decayed();
  if (world().size() == 3) settings.emplace_back("deepshard.pipeline.balance=[2, 1, 2]");
  PipelineTwins reference(tied_chain(), settings);
  Engine engine = pipeline_engine(tied_chain().add_layers, settings, options);
  for (int step = 0; step < 3; ++step) {
    const auto batch = reference.draw({4, 4}, [](const at::Tensor&) {}).first;
    EXPECT_NEAR(engine.verify_batch(batch)->loss, reference.engine.train_batch(batch)->loss, 1e-5);
  }
}

TEST(RanksPipeline, FrozenFirstLayersNeedNoBackward) {
  PipelineTwins twins(normed_chain(), in_stages() + decayed());
  for (const auto& model : {twins.engine.model(), std::shared_ptr<torch::nn::Module>(twins.twin)}) {
    for (const auto& weight : model->named_parameters())
      weight->requires_grad_(weight.key() >= "2");
  }
  twins.train({4, 4, 4}, true);
  twins.train({4, 4, 4});
}

TEST(RanksPipeline, AnOverflowOnOneStageSkipsTheStepOnAll) {
  PipelineTwins twins(tied_chain(),
                      in_stages() + Settings{"fp16.enabled=true", "fp16.initial_scale_power=4",
                                             "fp16.hysteresis=1"});
  const auto before = twins.weights();
  const auto weights = twins.engine.model()->named_parameters();
  if (weights.contains("b.bias"))
    weights["b.bias"].register_hook([](const at::Tensor& gradient) { return gradient * INFINITY; });
  const std::vector<MicroBatch> batch(2, {{samples(4, 1)}, {samples(4, 1)}});
  EXPECT_TRUE(twins.engine.train_batch(batch)->skipped);
  EXPECT_EQ(twins.engine.train_batch(batch)->loss_scale, 8);
  for (const auto& [name, weight] : twins.weights())
    EXPECT_TRUE(identical(weight, before.at(name)));
}

TEST(RanksPipeline, ACheckpointResumesAtAnyDepthWithItsDropout) {
  const SharedScratch scratch;
  const auto layers = [](Pipeline& pipeline) {
    pipeline.add_function("dropout", [](const at::Tensor& x) { return at::dropout(x, 0.3, true); });
    tied_chain().add_layers(pipeline);
  };
  const auto losses = [](Engine& engine, int first) {
    std::vector<double> all;
    for (int step = first; step < first + 2; ++step)
      all.push_back(
          engine.train_batch(std::vector<MicroBatch>(3, {{samples(4, step)}, {samples(4, step)}}))
              ->loss);
    return at::tensor(all);
  };
  Engine deep = pipeline_engine(layers, in_stages() + decayed());
  losses(deep, 1);
  deep.save(scratch / "deep");
  deep.wait_for_save();
  const at::Tensor expected = losses(deep, 3);
  deep.load(scratch / "deep");
  EXPECT_TRUE(identical(losses(deep, 3), expected));

  Engine alone = pipeline_engine(layers, decayed(), {.world = Group()});
  alone.load(scratch / "deep");
  EXPECT_TRUE(close(losses(alone, 3), expected, 1e-6));
  on_first_rank([&] {
    alone.save(scratch / "alone");
    alone.wait_for_save();
  });
  const at::Tensor later = losses(alone, 5);
  deep.load(scratch / "alone");
  EXPECT_TRUE(close(losses(deep, 5), later, 1e-6));

  Engine other = pipeline_engine(normed_chain().add_layers, in_stages() + decayed());
  EXPECT_TRUE(fails_with("another model", [&] { other.load(scratch / "deep"); }));
}

TEST(RanksPipeline, PredictsOnTheLastStage) {
  PipelineTwins twins(tied_chain(), in_stages());
  const at::Tensor x = samples(5, 1);
  const auto results =
      twins.engine.predict_batch({{.inputs = {x.slice(0, 0, 2)}}, {.inputs = {x.slice(0, 2)}}});
  ASSERT_EQ(results.size(), world().rank() + 1 == world().size() ? 2 : 0);
  if (results.empty()) return;
  const at::Tensor all = at::cat({results.at(0).at(0), results.at(1).at(0)}).cpu();
  EXPECT_TRUE(close((all - x.flip(1)).square().mean(), twins.twin->loss(x), 1e-5));
}

}  // namespace
}  // namespace deepshard::testing

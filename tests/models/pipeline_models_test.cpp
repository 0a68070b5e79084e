#include <ATen/ATen.h>
#include <deepshard/models/model_source.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/parallel/pipeline_twins.h>
#include <deepshard/tests/sim/sim.h>

namespace deepshard::testing {
namespace {

/// On four ranks, two stages of two tensor-parallel ranks.
Engine language_pipeline(const std::string& name, const Settings& settings) {
  const auto make = [&](const Mesh& mesh) {
    at::manual_seed(1);
    auto layers = models::load_pipeline(name, mesh.tensor());
    layers->to(test_device());
    return layers;
  };
  const Settings split{world().size() == 4 ? "tensor_parallel.autotp_size=2"
                                           : "tensor_parallel.autotp_size=1"};
  return {make, config_with(in_replicated_stages() + split + settings), quiet()};
}

TEST(RanksPipelineModels, HaveTheParametersLossesAndLogitsOfTheUnsplitOnes) {
  const at::Tensor tokens = (at::arange(60).view({2, 3, 10}) * 7) % 200;
  for (const std::string& name :
       {std::string("gpt2-nano"), std::string("llama-nano"), small_llama()}) {
    SCOPED_TRACE(name);
    at::manual_seed(1);
    const auto whole = models::load(name);
    Engine engine = language_pipeline(
        name, {"optimizer.params.lr=0.1", "activation_checkpointing.partition_activations=true"});
    for (int step = 0; step < 2; ++step) {
      const at::Tensor loss = whole->loss(tokens.flatten(0, 1), tokens.flatten(0, 1).flip(1));
      loss.backward();
      for (const at::Tensor& weight : whole->parameters())
        weight.detach().sub_(std::exchange(weight.mutable_grad(), {}), 0.1);
      EXPECT_NEAR(engine
                      .verify_batch(
                          {{{tokens[0]}, {tokens[0].flip(1)}}, {{tokens[1]}, {tokens[1].flip(1)}}})
                      ->loss,
                  loss.item<double>(), 1e-4);
    }
    for (const auto& results : engine.predict_batch({MicroBatch{{tokens[0]}}}))
      EXPECT_TRUE(close(results.at(0), whole->logits(tokens[0]), 1e-4));
  }
}

TEST(RanksPipelineModels, AFolderThatDoesNotFitIsRefused) {
  for (const auto& [layers, fault] : {std::pair{3, "lacks h.2"}, {1, "has no place"}}) {
    const Scratch scratch;
    Json config = Json::parse(read_file(source_file("tests/reference/model/config.json")));
    config["n_layer"] = layers;
    scratch.write("m/config.json", config.dump());
    scratch.write("m/model.safetensors",
                  read_file(source_file("tests/reference/model/model.safetensors")));
    EXPECT_TRUE(fails_with(fault, [&] { language_pipeline(scratch / "m", {}); }));
  }
}

TEST(RanksPipelineModels, TheEstimateHasEachStagesState) {
  for (const char* partition :
       {"pipeline.partition=best", "pipeline.partition=uniform", "pipeline.partition=parameters"}) {
    const Engine engine = language_pipeline("gpt2-nano", {partition});
    const auto shape = models::ModelSource("gpt2-nano").architecture().shape(64);
    const auto plans = engine::plan_stages(engine.config(), shape, {world().size(), 1, 64});
    const auto& row = plans.at(engine.mesh().pipeline().rank()).rows.front();
    EXPECT_EQ(row.kind, "weights");
    EXPECT_NEAR(row.bytes, engine.memory_report()(MemoryKind::weights).now, 0.01 * row.bytes)
        << partition;
  }
}

TEST(RanksPipelineModels, ASteadyBatchNeverWaitsForTheDevice) {
  if (!is_simulated() || (world().size() > 1 && expected_transport(true) != "nccl")) GTEST_SKIP();
  Engine engine = language_pipeline(source_file("tests/reference/model"),
                                    {"deepshard.replica_check_interval=2"});
  const at::Tensor tokens = at::arange(20).view({2, 10});
  for (int step = 1; step <= 5; ++step) {
    sim::take_stalls();
    engine.train_batch(std::vector<MicroBatch>(4, {{tokens}, {tokens}}));
    if (step > 2) {
      EXPECT_EQ(sim::take_stalls(), 0) << step;
    }
  }
}

}  // namespace
}  // namespace deepshard::testing

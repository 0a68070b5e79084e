// What a steady step launches on a GPU, and what overlaps.
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/sim/timeline.h>
#include <deepshard/tests/support/decoder_run.h>

namespace deepshard::testing {
namespace {

class RanksOverlap : public ::testing::Test {
 protected:
  static constexpr int64_t kLayers = 32;
  static constexpr int64_t kLayer = 2 * 32 * (32 + 16) + 3 * 32 * 64;  // its matrices' elements

  void SetUp() override {
    if (!is_simulated() || expected_transport(true) != "nccl") GTEST_SKIP();
  }

  static models::Architecture deep() {
    return llama_with({{"num_hidden_layers", kLayers},
                       {"hidden_size", 32},
                       {"intermediate_size", 64},
                       {"tie_word_embeddings", false}});
  }

  /// The limits relate to a layer as the defaults do to one of Llama-3-8B.
  static Settings scaled_stage_three() {
    return {"zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=32",
            fmt::format("zero_optimization.stage3_prefetch_bucket_size={}", kLayer / 4),
            fmt::format("zero_optimization.stage3_max_live_parameters={}", 5 * kLayer),
            fmt::format("zero_optimization.stage3_max_reuse_distance={}", 5 * kLayer)};
  }

  void record_a_steady_step(DecoderRun& run) {
    for (int i = 0; i < 2; ++i) run.step();
    sim::Timeline::instance().start_recording();
    run.step();
    launches_ = sim::Timeline::instance().stop_recording();
  }

  std::vector<sim::Launch> those(std::string_view start) const {
    std::vector<sim::Launch> found;
    std::ranges::copy_if(launches_, std::back_inserter(found),
                         [&](const sim::Launch& each) { return each.what.starts_with(start); });
    return found;
  }

  /// Returns for each of these launches how many matmuls and lookups it overlaps with.
  std::vector<int64_t> overlapped_compute(std::string_view start) const {
    std::vector<sim::Launch> compute = those("aten::mm");
    std::ranges::copy(those("aten::index_select"), std::back_inserter(compute));
    std::vector<int64_t> counts;
    for (const sim::Launch& launch : those(start))
      counts.push_back(
          std::ranges::count_if(compute, [&](const auto& c) { return launch.overlaps(c); }));
    return counts;
  }

  std::vector<sim::Launch> launches_;
};

TEST_F(RanksOverlap, StageThreeCoalescesEachLayerAndHidesAllGathersButTheFirst) {
  // After the passes come the small parameters, and in the deterministic mode the statistics.
  const size_t in_the_step = sums_in_rank_order() ? 2 : 1;
  for (const bool recomputes : {false, true}) {
    DecoderRun run(deep(), scaled_stage_three());
    run.model->set_recompute(recomputes);
    record_a_steady_step(run);
    EXPECT_LE(std::ssize(those("NCCL")), 3 * kLayers + 8);
    std::vector<int64_t> hidden = overlapped_compute("NCCL all-gather");
    ASSERT_GE(std::ssize(hidden), 2 * kLayers - 4);
    hidden.resize(hidden.size() - in_the_step);
    EXPECT_EQ(hidden[0], 0);
    EXPECT_EQ(hidden[1], 1);  // the embedding's lookup
    // Each of the others has most of a layer's seven matmuls to hide behind.
    EXPECT_GE(*std::min_element(hidden.begin() + 2, hidden.end()), 4);
    EXPECT_LE(run.engine.memory_report()(MemoryKind::weights).peak,
              4 * ((kLayers + 2) * kLayer / world().size() + 6 * kLayer));
  }
}

TEST_F(RanksOverlap, ReductionsOverlapWithBackwardUnlessTheConfigSaysNo) {
  for (const bool refused : {false, true}) {
    Settings settings{"zero_optimization.stage=1", "zero_optimization.reduce_bucket_size=50000"};
    if (refused) settings.emplace_back("zero_optimization.overlap_comm=false");
    DecoderRun run(deep(), settings);
    record_a_steady_step(run);
    EXPECT_EQ(overlapped_compute("NCCL").front() > 0, !refused);
  }
}

TEST_F(RanksOverlap, UpdatedParametersAreGatheredBehindTheNextForward) {
  DecoderRun run(deep(), {"zero_optimization.stage=2", "zero_optimization.reduce_bucket_size=50000",
                          "deepshard.overlap_param_gather=true"});
  sim::Timeline::instance().start_recording();
  for (int i = 0; i < 2; ++i) run.step();
  run.engine.with_whole_weights([] {});
  launches_ = sim::Timeline::instance().stop_recording();
  // In the deterministic mode, the step's statistics are all-gathered too.
  std::vector<int64_t> hidden = overlapped_compute("NCCL all-gather");
  std::erase(hidden, 0);
  EXPECT_GE(hidden.size(), 5);
  EXPECT_GE(std::ranges::max(hidden), 7 * (kLayers - 6));
}

TEST(RanksOverlappedUpdate, GivesTheSameBitsAndNoHalfGatheredValue) {
  if (test_device().is_cpu() || world().size() == 1) GTEST_SKIP();
  const SharedScratch scratch;
  int runs = 0;
  for (const auto make : {make_mlp, make_tied, make_stateful}) {
    for (const char* stage : {"zero_optimization.stage=1", "zero_optimization.stage=2"}) {
      const Settings settings = adamw() + Settings{stage, "zero_optimization.reduce_bucket_size=64",
                                                   "deepshard.replica_check_interval=2"};
      Trainee plain(make, settings);
      const auto expected = plain.train(1, 4);
      std::optional<Trainee> overlapped(std::in_place, make,
                                        settings + Settings{"deepshard.overlap_param_gather=true"});
      EXPECT_EQ(overlapped->train(1, 4), expected);
      const std::shared_ptr<Net> net = overlapped->net;
      EXPECT_TRUE(fails_with("overlap_param_gather", [&] { net->parameters()[0].sum(); }));
      overlapped->save(scratch / std::to_string(++runs));
      EXPECT_TRUE(identical(overlapped->weights(), plain.weights()));
      EXPECT_EQ(overlapped->train(5, 5), plain.train(5, 5));
      overlapped.reset();
      EXPECT_TRUE(identical(net->parameters(), plain.weights()));
    }
  }
}

}  // namespace
}  // namespace deepshard::testing

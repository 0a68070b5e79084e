#include <deepshard/storage/checksum.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/torch_ext/flop_counter.h>

namespace deepshard::testing {
namespace {

std::string setting(const std::string& key, const Json& value) { return key + "=" + value.dump(); }

TEST(RanksMonitors, WriteEachStepsStatisticsBySamples) {
  const SharedScratch scratch;
  const Json block{{"enabled", true}, {"output_path", scratch / "logs"}, {"job_name", "a job"}};
  Trainee trainee(make_mlp,
                  adamw() + Settings{setting("tensorboard", block), setting("csv_monitor", block)});
  const std::vector<double> figures = trainee.train(1, 2);
  trainee.engine.flush();
  world().barrier();
  const int batch = 4 * world().size();
  EXPECT_EQ(
      read_file(scratch / "logs/a job/Train_Samples_train_loss.csv"),
      fmt::format("step,train_loss\n{},{}\n{},{}\n", batch, figures[1], 2 * batch, figures[6]));

  std::vector<std::string> events;
  for (const auto& entry : std::filesystem::directory_iterator(scratch / "logs/a job")) {
    if (!entry.path().filename().string().starts_with("events.out.tfevents.")) continue;
    const std::string bytes = read_file(entry.path());
    size_t at = 0;
    const auto take = [&](size_t length) {
      std::string part = bytes.substr(at, length);
      uint32_t masked = 0;
      bytes.copy(reinterpret_cast<char*>(&masked), 4, at + length);
      EXPECT_EQ(std::rotl(masked - 0xA282EAD8, 15), storage::checksum(part));
      at += length + 4;
      return part;
    };
    while (at < bytes.size()) {
      uint64_t length = 0;
      take(8).copy(reinterpret_cast<char*>(&length), 8);
      events.push_back(take(length));
    }
  }
  ASSERT_EQ(events.size(), 3);
  const auto loss = static_cast<float>(figures[6]);
  EXPECT_TRUE(contains(events[2], "Train/Samples/train_loss\x15" +
                                      std::string(reinterpret_cast<const char*>(&loss), 4)));
}

TEST(RanksMonitors, AFileThatCannotBeOpenedIsAnError) {
  const Scratch scratch;
  const std::string below_a_file = scratch.write("file", "") + "/logs";
  EXPECT_TRUE(fails_with("file/logs", [&] {
    Trainee(make_mlp, {setting("csv_monitor", {{"enabled", true}, {"output_path", below_a_file}})});
  }));
}

TEST(RanksMonitors, TheTimelineHasAllRanksAndKinds) {
  const SharedScratch scratch;
  const Scratch disk;
  Trainee trainee(
      make_mlp, adamw() + Settings{"zero_optimization.stage=2", offload_to_disk("optimizer", disk),
                                   setting("deepshard.timeline",
                                           {{"path", scratch / "t.json"}, {"steps", 2}})});
  trainee.train(1, 3);
  world().barrier();
  std::map<std::string, int> counts;
  const Json timeline = Json::parse(read_file(scratch / "t.json"));
  for (const Json& event : timeline.at("traceEvents")) {
    if (event["ph"] != "X" || event["pid"] != world().rank() + 1) continue;
    EXPECT_GE(event["ts"], 0);
    ++counts[event["cat"]];
    ++counts[event["name"]];
  }
  for (const char* phase : {"forward", "backward", "update"}) EXPECT_EQ(counts[phase], 2);
  EXPECT_GT(counts["copy"], 0);
  EXPECT_EQ(counts["reduce_scatter"] > 0, world().size() > 1);
}

TEST(RanksMonitors, TheCommsLoggerCountsTheChosenCalls) {
  std::string log;
  {
    const Trainee trainee(
        make_mlp,
        {R"(comms_logger={"enabled": true, "prof_all": false, "prof_ops": ["broadcast"], "debug": true})"},
        0, quiet(&log));
    for (int i = 0; i < 3; ++i)
      trainee.engine.mesh().world().broadcast(at::zeros({250}), 0, {"a test"});
    trainee.engine.mesh().world().barrier();
  }
  if (world().size() == 1) GTEST_SKIP() << "one rank makes no collective calls";
  if (world().rank() != 0) return;
  EXPECT_TRUE(contains(log, " 1000         3 "));
  EXPECT_TRUE(contains(log, "broadcast for a test"));
  EXPECT_FALSE(contains(log, "barrier"));
}

TEST(RanksMonitors, TheProfilerCountsByModule) {
  if (!test_device().is_cpu()) GTEST_SKIP();
  for_each_stage([](const Settings& stage) {
    std::string log;
    Trainee profiled(make_mlp, stage + Settings{"flops_profiler.enabled=true"}, 0, quiet(&log));
    const auto figures = profiled.train(1, 3);
    EXPECT_EQ(Trainee(make_mlp, stage).train(1, 3), figures);
    if (world().rank() != 0) return;
    const int in = 2 * 4 * 40 * 67;
    const int out = 2 * 4 * 67 * 35;
    EXPECT_TRUE(contains(log, fmt::format("forward: {} FLOPs", in + out)));
    EXPECT_TRUE(contains(log, fmt::format("recomputation: {} FLOPs", in + 2 * out)));
    EXPECT_TRUE(contains(log, "step 2 on rank 0"));
    EXPECT_TRUE(contains(log, "costliest at depth 1: in (21.44k)"));
  });
}

TEST(Monitors, ConvolutionsAndAttentionAreCountedOnce) {
  double flops = 0;
  const torch_ext::FlopCounter counter(
      {[](const at::Tensor&) {}, [&](double more) { flops += more; }});
  const at::Tensor y =
      at::conv2d(at::ones({2, 4, 9, 9}), at::ones({6, 2, 3, 3}).requires_grad_(), {}, 2, 1, 1, 2);
  EXPECT_EQ(std::exchange(flops, 0), 2 * y.numel() * 2 * 3 * 3);
  y.sum().backward();
  EXPECT_EQ(std::exchange(flops, 0), 2 * y.numel() * 2 * 3 * 3);
  const at::Tensor x = at::ones({2, 3, 5, 8});
  at::scaled_dot_product_attention(x, x, x);
  EXPECT_EQ(flops, 2 * 2 * (2 * 3 * 5 * 5 * 8));
}

}  // namespace
}  // namespace deepshard::testing

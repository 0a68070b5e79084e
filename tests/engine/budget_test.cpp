// deepshard.memory_budget: the peak stays inside, the results stay the same, and the ranks agree.
#include <deepshard/comm/object_collectives.h>
#include <deepshard/device/memory/probe.h>
#include <deepshard/tests/activation/block.h>
#include <deepshard/tests/activation/outcomes.h>
#include <deepshard/tests/support/files.h>

#include <regex>

namespace deepshard::testing {
namespace {

using at::Tensor;

struct CountedBlock : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    ++passes;
    return x + body->forward(x);
  }
  BlockHandle body = register_module("body", std::make_shared<NoisyBlock>());
  int passes = 0;
};

struct BlockStack : torch::nn::Module {
  static constexpr int kBlocks = 6;

  BlockStack() {
    for (int i = 0; i < kBlocks; ++i)
      blocks.push_back(register_module(std::to_string(i), std::make_shared<CountedBlock>()));
  }
  Tensor forward(Tensor x, bool recompute) {
    for (const auto& block : blocks) x = Caller{recompute}(block, x);
    return x.square().mean();
  }

  std::vector<std::shared_ptr<CountedBlock>> blocks;
};

struct BudgetedRun {
  std::vector<Tensor> results;
  std::vector<int64_t> peaks;    ///< by step, of any rank, beyond what the process held before
  std::vector<int64_t> replays;  ///< by step
  std::string log;
};

// So many that a block's activations, about 17 MB, are large beside the process's own changes.
constexpr int64_t kStackRows = 8192;

int64_t most_of_ranks(int64_t mine) { return comm::max_numbers<1>(world(), {mine}, "a peak")[0]; }

/// `rows` is by micro-batch. With `extra`, the budget is that much more than the process holds at
/// the start.
BudgetedRun train_stack(std::optional<int64_t> extra, bool recompute, Settings settings,
                        const std::vector<int64_t>& rows = std::vector<int64_t>(4, kStackRows)) {
  const auto level = [](device::MemoryProbe& probe) {
    const device::MemoryProbe::Reading reading = probe.read(0);
    return most_of_ranks(reading.tensors + reading.other);
  };
  device::MemoryProbe probe(test_device(), INT64_MAX);
  level(probe);
  const int64_t start = level(probe);
  if (extra) settings.push_back(fmt::format("deepshard.memory_budget={}", start + *extra));

  BudgetedRun run;
  at::manual_seed(1);
  const auto model = std::make_shared<BlockStack>();
  model->to(test_device());
  Engine engine(model, config_with(settings + Settings{"optimizer.params.lr=0.01"}),
                quiet(&run.log));
  at::manual_seed(engine.mesh().data().rank());
  for (const int64_t count : rows) {
    engine.backward(engine.forward(&BlockStack::forward, model, noise({count, 16}), recompute));
    if (!engine.step()) continue;
    run.peaks.push_back(level(probe) - start);
    int64_t& replays = run.replays.emplace_back();
    for (const auto& block : model->blocks)
      replays += std::exchange(block->passes, 0) / engine.config().batch.accumulation - 1;
  }
  engine.with_whole_weights([&] {
    for (const auto& list : {model->parameters(), model->buffers(), {noise({4})}}) {
      for (const Tensor& tensor : list) run.results.push_back(tensor.detach().clone().cpu());
    }
  });
  return run;
}

class RanksBudget : public ::testing::Test {
 protected:
  void SetUp() override {
    if (world().size() > 2) GTEST_SKIP();
  }
  static const BudgetedRun& all_kept() {
    static const BudgetedRun run = train_stack({}, false, {});
    return run;
  }
  /// This share of the way from recomputing all to keeping all.
  static int64_t between(double share) {
    all_kept();
    static const int64_t lean = train_stack({}, true, {}).peaks.back();
    return lean + std::llround(share * static_cast<double>(all_kept().peaks.back() - lean));
  }
  static void expect_inside(const BudgetedRun& run, int64_t extra) {
    EXPECT_LE(std::ranges::max(run.peaks), extra) << run.log;
    EXPECT_FALSE(contains(run.log, "warning"));
    for (const int64_t replays : run.replays) EXPECT_EQ(most_of_ranks(replays), replays);
  }
};

TEST_F(RanksBudget, ALargerOneRecomputesLessAndNoneChangesABit) {
  int64_t replays = BlockStack::kBlocks;
  for (const double share : {0.4, 0.75, 2.0}) {
    const BudgetedRun run = train_stack(between(share), true, {});
    expect_inside(run, between(share));
    EXPECT_TRUE(identical(run.results, all_kept().results));
    EXPECT_EQ(run.replays.front(), BlockStack::kBlocks);
    EXPECT_LT(run.replays.back(), std::exchange(replays, run.replays.back())) << run.log;
    if (world().rank() > 0) continue;
    EXPECT_TRUE(
        contains(run.log, fmt::format("keep {} of 6 regions", BlockStack::kBlocks - replays)));
  }
  EXPECT_EQ(replays, 0);
}

TEST_F(RanksBudget, ComposesWithShardingOffloadAndPartitioning) {
  const Scratch scratch;
  const Settings offload{test_device().is_cpu()
                             ? "deepshard.activation_offload_path=" + scratch / "spill"
                             : "activation_checkpointing.cpu_checkpointing=true"};
  const Settings partition{fmt::format("tensor_parallel.autotp_size={}", world().size()),
                           "activation_checkpointing.partition_activations=true"};
  for (const Settings& settings :
       {stage_three() + Settings{"gradient_accumulation_steps=2"}, offload + partition}) {
    SCOPED_TRACE(settings.front());
    const std::vector<int64_t> rows(settings.back().ends_with("steps=2") ? 6 : 3, kStackRows);
    const BudgetedRun expected = train_stack({}, false, settings, rows);
    const BudgetedRun run = train_stack(between(0.6), true, settings, rows);
    EXPECT_LE(std::ranges::max(run.peaks), between(0.6)) << run.log;
    EXPECT_TRUE(identical(run.results, expected.results));
    EXPECT_GT(run.replays.back(), 0);
    EXPECT_LT(run.replays.back(), BlockStack::kBlocks);
  }
}

TEST_F(RanksBudget, LargerInputsOnOneRankAreMeasuredBeforeAnythingIsKept) {
  const int64_t small = kStackRows / 8;
  const int64_t large = world().rank() == world().size() - 1 ? kStackRows : small;
  const BudgetedRun run =
      train_stack(between(0.6), true, stage_three(), {small, small, small, large, large, small});
  EXPECT_LE(std::ranges::max(run.peaks), between(0.6)) << run.log;
  EXPECT_EQ(run.replays[2], 0);
  EXPECT_EQ(run.replays[3], large > small || gathers_in_lockstep() ? BlockStack::kBlocks : 0);
  EXPECT_GT(run.replays[4], 0);
  EXPECT_LT(run.replays[4], BlockStack::kBlocks);
  EXPECT_EQ(most_of_ranks(run.replays[4]), run.replays[4]);
}

TEST_F(RanksBudget, AStepThatFallsBackToMinimumMemoryIsNotUsedAsAProfile) {
  const int64_t extra = between(0.6);
  const int64_t small = kStackRows / 8;
  std::vector<int64_t> rows(7, small);
  rows.resize(12, kStackRows);
  const BudgetedRun run = train_stack(extra, true, {"gradient_accumulation_steps=2"}, rows);
  expect_inside(run, extra);
  EXPECT_EQ(run.replays[2], 0);
  EXPECT_EQ(run.replays[4], BlockStack::kBlocks);
  EXPECT_LT(run.replays[5], BlockStack::kBlocks);
}

TEST_F(RanksBudget, OneThatCannotBeMetNamesOneThatCan) {
  all_kept();
  std::string message;
  try {
    train_stack({}, true, {"deepshard.memory_budget=1MB", "train_micro_batch_size_per_gpu=2"});
  } catch (const Error& fault) {
    message = fault.what();
  }
  EXPECT_TRUE(contains(message, "lower train_micro_batch_size_per_gpu"));
  std::smatch named;
  ASSERT_TRUE(std::regex_search(message, named, std::regex(R"re(can be met is "(\d+)MiB")re")))
      << message;
  const auto with = [](double mebibytes) {
    return train_stack({}, true,
                       {fmt::format("deepshard.memory_budget={}MiB", std::round(mebibytes))});
  };
  EXPECT_FALSE(contains(with(std::stod(named[1])).log, "warning"));
  EXPECT_TRUE(fails_with("can be met", [&] { with(0.9 * std::stod(named[1])); }));
}

TEST_F(RanksBudget, MemoryThatTheApplicationTakesLaterIsReportedAndMadeUpFor) {
  device::MemoryProbe probe(test_device(), INT64_MAX);
  const int64_t extra = between(1.3);
  probe.read(0);
  const device::MemoryProbe::Reading start = probe.read(0);
  const int64_t budget = most_of_ranks(start.tensors + start.other) + extra;
  std::string log;
  const auto model = std::make_shared<BlockStack>();
  model->to(test_device());
  Engine engine(
      model,
      config_with({fmt::format("deepshard.memory_budget={}", budget), "optimizer.params.lr=0.01"}),
      quiet(&log));
  Tensor taken;
  for (int step = 0; step < 5; ++step) {
    if (step == 3)
      taken = at::ones({extra - between(0.5)}, at::device(test_device()).dtype(at::kByte));
    probe.read(0);
    engine.backward(engine.forward(&BlockStack::forward, model, noise({kStackRows, 16}), true));
    engine.step();
    const device::MemoryProbe::Reading reading = probe.read(0);
    EXPECT_EQ(most_of_ranks(reading.tensors + reading.other) > budget, step == 3) << step << log;
  }
  EXPECT_TRUE(world().rank() > 0 || contains(log, "warning: step 4 took")) << log;
}

}  // namespace
}  // namespace deepshard::testing

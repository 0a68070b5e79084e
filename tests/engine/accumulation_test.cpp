#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <deepshard/tests/support/twins.h>
#include <fmt/format.h>

namespace deepshard::testing {
namespace {

/// Every path that a gradient can take to the update.
void for_each_path(const std::function<void(const Settings&)>& test, bool ranks_diverge = false) {
  const Scratch scratch;
  for (const std::string& path : Settings{
           offload_to_disk("optimizer", scratch), "zero_optimization.offload_optimizer.device=none",
           "zero_optimization.offload_optimizer.device=cpu", "zero_optimization.overlap_comm=true",
           "deepshard.cpu.gradients_in_place=false"}) {
    SCOPED_TRACE(path);
    for_each_stage(
        [&](const Settings& stage) {
          test(stage + Settings{path, "zero_optimization.reduce_bucket_size=100",
                                "optimizer.params.lr=0.2"});
        },
        ranks_diverge);
  }
}

std::vector<int64_t> each(int64_t size) { return std::vector(world().size(), size); }

TEST(RanksAccumulation, OneGlobalBatchGivesOneStepHoweverItIsCut) {
  for (const int64_t cuts : {1, 2, 4}) {
    for_each_path([&](const Settings& path) {
      Twins twins(make_mlp, path + Settings{fmt::format("gradient_accumulation_steps={}", cuts)});
      const at::Tensor batch = samples(int64_t{8} * world().size(), 7);
      StepResult update;
      for (const at::Tensor& micro : batch.chunk(world().size())[world().rank()].chunk(cuts)) {
        twins.engine.backward(twins.engine.forward(&Net::loss, twins.net, micro));
        update = twins.engine.step();
      }
      const at::Tensor loss = twins.twin->loss(batch);
      twins.plain.backward(loss);
      twins.expect_update(update, loss.item<double>(), 1);
    });
  }
}

TEST(RanksAccumulation, WithoutScaleWrtGasTheMicroBatchesAddUp) {
  for_each_stage([&](const Settings& stage) {
    Twins twins(make_mlp, stage + Settings{"gradient_accumulation_steps=4"});
    const at::Tensor batch = samples(int64_t{6} * world().size(), 7);
    for (const at::Tensor& micro : batch.chunk(world().size())[world().rank()].chunk(3)) {
      const at::Tensor loss = twins.engine.forward(&Net::loss, twins.net, micro) / 3;
      twins.engine.backward(loss, {.scale_wrt_gas = false});
      EXPECT_TRUE(fails_with("must be the same", [&] { twins.engine.backward(loss); }));
      twins.engine.step();
    }
    const at::Tensor loss = twins.twin->loss(batch);
    twins.plain.backward(loss);
    twins.expect_update(twins.engine.flush(), loss.item<double>(), 1);
  });
}

TEST(RanksAccumulation, TwoBackwardCallsBeforeAStepAddUp) {
  for (const int micro_batches : {1, 2}) {
    for_each_path(
        [&](const Settings& path) {
          Twins twins(make_branching, path + Settings{fmt::format("gradient_accumulation_steps={}",
                                                                  micro_batches)});
          for (int round = 0; round < 2; ++round) {
            double sum = 0;
            StepResult update;
            for (int micro = 0; micro < micro_batches; ++micro) {
              sum += twins.backward(each(4));
              sum += twins.backward(each(3));
              update = twins.engine.step();
            }
            twins.expect_update(update, sum, micro_batches * world().size());
          }
        },
        true);
  }
}

TEST(RanksAccumulation, AShortWindowIsFlushedWithItsOwnDivisor) {
  for_each_path([](const Settings& path) {
    Twins twins(make_mlp, path + Settings{"gradient_accumulation_steps=4"});
    EXPECT_FALSE(twins.engine.flush());
    double sum = 0;
    for (int micro = 0; micro < 3; ++micro) {
      sum += twins.backward(each(4));
      EXPECT_FALSE(twins.engine.step());
    }
    twins.expect_update(twins.engine.flush(), sum, 3 * world().size());
    twins.train(1);
  });
}

TEST(RanksAccumulation, TheApplicationMayChooseTheBoundaries) {
  for_each_path([](const Settings& path) {
    Twins twins(make_mlp, path + Settings{"gradient_accumulation_steps=2"});
    for (const int length : {1, 3}) {
      double sum = 0;
      StepResult update;
      for (int micro = 1; micro <= length; ++micro) {
        EXPECT_FALSE(update);
        sum += twins.backward(each(4));
        update = twins.engine.step(micro == length);
      }
      twins.expect_update(update, sum, length * world().size());
    }
  });
}

TEST(RanksAccumulation, CountsGiveTheMeanOverAllItems) {
  for_each_path([](const Settings& path) {
    Twins twins(make_mlp, path + Settings{"gradient_accumulation_steps=3"});
    double sum = 0;
    double items = 0;
    StepResult update;
    for (int64_t micro = 0; micro < 3; ++micro) {
      std::vector<int64_t> sizes;
      for (int64_t rank = 0; rank < world().size(); ++rank) {
        sizes.push_back((5 * micro + 3 * rank + 1) % 11);  // 0 for rank 0's last
        items += static_cast<double>(sizes.back());
      }
      sum += twins.backward(sizes, true);
      update = twins.engine.step();
    }
    twins.expect_update(update, sum, items);
  });
}

TEST(RanksAccumulation, ARetainedGraphServesASecondBackward) {
  for_each_path([](const Settings& path) {
    Twins twins(make_tied, path);
    const at::Tensor x = samples(6, 3);
    const at::Tensor loss = twins.engine.forward(&Net::loss, twins.net, x);
    twins.engine.backward(loss, {.retain_graph = true});
    twins.engine.backward(loss * 2);
    const at::Tensor thrice = twins.twin->loss(x) * 3;
    twins.plain.backward(thrice);
    twins.expect_update(twins.engine.step(), thrice.item<double>(), 1);
  });
}

TEST(RanksAccumulation, ABadGradientOnOneRankSkipsTheStepOnAll) {
  for_each_stage([](const Settings& stage) {
    Twins twins(
        make_mlp,
        stage + Settings{R"(optimizer={"type": "Adam", "params": {"lr": 0.01, "eps": 1e-6}})"});
    const double factor = world().rank() == world().size() - 1 ? NAN : 1;
    twins.engine.backward(twins.engine.forward(&Net::loss, twins.net, samples(4, 1)) * factor);
    EXPECT_TRUE(twins.engine.step()->skipped);
    twins.train(2);
  });
}

}  // namespace
}  // namespace deepshard::testing

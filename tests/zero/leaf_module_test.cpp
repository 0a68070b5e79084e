// Stage 3 where the ranks use the parameters differently.
#include <ATen/ATen.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/tests/support/twins.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/nn/utils/rnn.h>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;

/// A number below `limit` that differs from batch to batch.
int64_t drawn_from(const Tensor& x, int64_t column, int64_t limit) {
  return static_cast<int64_t>(std::abs(x[0][column].item<double>()) * 1000) % limit;
}

struct PackedLstm : Net {
  Tensor loss(const Tensor& x) override {
    const int64_t longest = 1 + drawn_from(x, 0, 5);
    const Tensor lengths = at::arange(longest, longest - x.size(0), -1).clamp_min(1);
    const auto packed = nn::utils::rnn::pack_padded_sequence(in(x.view({-1, 5, 8})), lengths, true);
    return out(std::get<0>(lstm->forward_with_packed_input(packed)).data()).square().mean();
  }

  nn::Linear in = register_module("in", nn::Linear(8, 6));
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM(nn::LSTMOptions(6, 5).num_layers(2).bidirectional(true)));
  nn::Linear out = register_module("out", nn::Linear(10, 3));
};

struct ExpertsImpl : nn::Module {
  ExpertsImpl() {
    for (int i = 0; i < 4; ++i)
      all.emplace_back(register_module(std::to_string(i), nn::Linear(9, 9)));
  }

  /// Any of them, or none.
  Tensor forward(Tensor h, int64_t chosen) {
    for (size_t i = 0; i < all.size(); ++i) {
      if (chosen % 3 != 0 && (chosen >> i & 1) != 0) h = h + all[i](h).tanh();
    }
    return h;
  }

  std::vector<nn::Linear> all;
};

struct Routed : Net {
  Tensor loss(const Tensor& x) override {
    const Tensor h = between(early->forward(in(x), drawn_from(x, 0, 16))).tanh();
    const int64_t chosen = drawn_from(x, 1, 16);
    return (recomputes ? checkpoint(late, h, chosen) : late->forward(h, chosen)).square().mean();
  }

  nn::Linear in = register_module("in", nn::Linear(kFeatures, 9));
  std::shared_ptr<ExpertsImpl> early =
      register_module("early_experts", std::make_shared<ExpertsImpl>());
  nn::Linear between = register_module("between", nn::Linear(9, 9));
  std::shared_ptr<ExpertsImpl> late =
      register_module("late_experts", std::make_shared<ExpertsImpl>());
  bool recomputes = false;
};

std::shared_ptr<Net> make_routed() { return std::make_shared<Routed>(); }

Settings by_messages() {
  return stage_three() + Settings{test_device().is_cpu()
                                      ? "deepshard.transport=mpi"
                                      : "deepshard.transport=" + transport_name(),
                                  "optimizer.params.lr=0.1", "gradient_accumulation_steps=2"};
}

Settings without_reuse() {
  return {"zero_optimization.stage3_max_live_parameters=100",
          "zero_optimization.stage3_max_reuse_distance=0",
          "zero_optimization.stage3_prefetch_bucket_size=90",
          "zero_optimization.overlap_comm=false"};
}

TEST(RanksLeafModule, AnLstmTakesPackedSequencesOfAnyLengths) {
  if (is_simulated()) GTEST_SKIP();  // it has no packed sequences
  for (const Settings& limits : {Settings(), without_reuse()})
    Twins([] { return std::make_shared<PackedLstm>(); }, by_messages() + limits).train(3);
}

TEST(RanksLeafModule, RanksMayUseAnyExpertsOfALeafModule) {
  const std::string leaf = "zero_optimization.leaf_module.";
  Twins(make_routed, by_messages() + Settings{leaf + R"(classes=["models.Experts"])"}).train(4);
  Twins(make_routed, by_messages() + without_reuse() +
                         Settings{leaf + R"(names=["early_experts", "late_experts"])"})
      .train(4);
  Twins recomputed(make_routed,
                   by_messages() + without_reuse() + Settings{leaf + "name_suffixes=_experts"});
  dynamic_cast<Routed&>(*recomputed.net).recomputes = true;
  recomputed.train(4);
}

TEST(RanksLeafModule, ARankMayGatherNothingAtAll) {
  struct Small : Net {
    Tensor loss(const Tensor& x) override {
      return experts->forward(x.slice(1, 0, 9) * scale, drawn_from(x, 0, 16)).square().mean();
    }

    Tensor scale = register_parameter("scale", at::ones({9}));
    std::shared_ptr<ExpertsImpl> experts =
        register_module("experts", std::make_shared<ExpertsImpl>());
  };
  Twins([] { return std::make_shared<Small>(); },
        by_messages() + Settings{"zero_optimization.stage3_param_persistence_threshold=20",
                                 "zero_optimization.leaf_module.names=experts"})
      .train(5);
}

/// Each rank's rows go through other experts, before and after statistics over all rows.
struct RoutedContrast : Routed {
  using Rows =
      std::function<Tensor(const Tensor&, const std::function<Tensor(const Tensor&, int)>&)>;

  Tensor features(const Tensor& x, int step, const Rows& by_rank) {
    const Tensor h = by_rank(
        in(x), [&](const Tensor& rows, int rank) { return early->forward(rows, step + 2 * rank); });
    return by_rank(between(norm(h)), [&](const Tensor& rows, int rank) {
      return late->forward(rows, step + 5 * rank);
    });
  }

  nn::BatchNorm1d norm = register_module(
      "norm", nn::BatchNorm1d(nn::BatchNorm1dOptions(9).track_running_stats(false)));
};

TEST(RanksLeafModule, RanksMayUseOtherExpertsAroundACollectiveOfTheModel) {
  const auto contrast = [](const Tensor& all) {
    return all.mm(all.t()).div(9).logsumexp(1).mean();
  };
  for_each_stage([&](const Settings& stage) {
    Twins twins([] { return std::make_shared<RoutedContrast>(); },
                stage + Settings{"zero_optimization.reduce_bucket_size=16",
                                 "zero_optimization.leaf_module.name_suffixes=_experts",
                                 "deepshard.sync_batch_norm=true"});
    const Group& data = twins.engine.mesh().data();
    for (int step = 0; step < 4; ++step) {
      const Tensor x = samples(int64_t{3} * data.size(), step);
      twins.engine.backward(twins.engine.forward(
          [&](const Tensor& own) {
            const Tensor rows = dynamic_cast<RoutedContrast&>(*twins.net)
                                    .features(own, step, [&](const Tensor& h, const auto& route) {
                                      return route(h, data.rank());
                                    });
            return contrast(parallel::gather(rows, data, 0));
          },
          x.chunk(data.size())[data.rank()]));
      const Tensor loss = contrast(dynamic_cast<RoutedContrast&>(*twins.twin)
                                       .features(x, step, [&](const Tensor& h, const auto& route) {
                                         std::vector<Tensor> parts = h.chunk(data.size());
                                         for (int rank = 0; rank < data.size(); ++rank)
                                           parts[rank] = route(parts[rank], rank);
                                         return at::cat(parts);
                                       }));
      twins.plain.backward(loss);
      twins.expect_update(twins.engine.step(), loss.item<double>(), 1);
    }
  });
}

TEST(RanksLeafModule, WithoutOneTheErrorNamesTheKey) {
  if (world().size() == 1) GTEST_SKIP();
  std::string log;
  Twins twins(make_routed, by_messages() + Settings{"zero_optimization.leaf_module.names=expert"},
              quiet(&log));
  EXPECT_TRUE(world().rank() > 0 || contains(log, R"("expert" matches no module)"));
  auto& net = dynamic_cast<Routed&>(*twins.net);
  EXPECT_TRUE(fails_with("name that module in zero_optimization.leaf_module", [&] {
    twins.engine.forward(
        [&](const Tensor& x) { return net.early->forward(x, world().rank() == 1 ? 1 : 2); },
        at::ones({1, 9}));
  }));
  world().barrier();
}

TEST(RanksPrefetch, AParameterLargerThanThePrefetchBucketIsGatheredAhead) {
  if (world().size() == 1) GTEST_SKIP();
  Twins twins(make_routed, by_messages() + without_reuse() +
                               Settings{"zero_optimization.stage3_prefetch_bucket_size=20",
                                        "zero_optimization.stage3_param_persistence_threshold=9",
                                        "zero_optimization.stage3_max_live_parameters=1e6"});
  auto& net = dynamic_cast<Routed&>(*twins.net);
  const auto held = [&] { return twins.engine.memory_report()(MemoryKind::weights).now; };
  const int64_t at_rest = held();
  for (const bool knows_the_order : {false, true}) {
    twins.engine.backward(twins.engine.forward(
        [&](const Tensor& x) {
          const Tensor h = net.in(x);
          EXPECT_EQ(held() - at_rest >= static_cast<int64_t>(net.between->weight.nbytes()),
                    knows_the_order);
          return net.between(h).sum();
        },
        samples(4, 1)));
  }
}

}  // namespace
}  // namespace deepshard::testing

// Losses that depend on the samples of all data-parallel ranks.
#include <ATen/ATen.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/support/twins.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

struct Encoder : Net {
  Tensor features(const Tensor& x) { return second(first(x).tanh()); }
  /// Each row should be closest to itself.
  Tensor contrast(const Tensor& rows, const Tensor& all, int64_t first_row) const {
    return at::cross_entropy_loss(rows.mm(all.roll(1, 1).t()) * temperature,
                                  at::arange(rows.size(0), rows.device()) + first_row);
  }
  Tensor loss(const Tensor& x) override { return contrast(features(x), features(x), 0); }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(kFeatures, 9));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(9, 5));
  Tensor temperature = register_parameter("temperature", at::full({}, 2.0));
};

std::shared_ptr<Net> make_encoder() { return std::make_shared<Encoder>(); }

TEST(RanksDataParallel, AContrastiveLossHasTheGradientOfTheGlobalBatch) {
  const Tensor x = samples(int64_t{4} * world().size(), 1);
  for_each_stage([&](const Settings& stage) {
    for (const bool all_rows : {true, false}) {
      Twins twins(make_encoder, stage);
      auto& net = dynamic_cast<Encoder&>(*twins.net);
      // A group that the application creates follows the engine's mesh.
      const Group ranks = all_rows ? twins.engine.mesh().data() : new_group();
      twins.engine.verify(
          [&](const Tensor& own) {
            const Tensor rows = net.features(own);
            const Tensor all = parallel::gather(rows.t(), ranks).t();
            return all_rows ? net.contrast(all, all, 0)
                            : net.contrast(rows, all, int64_t{4} * ranks.rank());
          },
          x.chunk(world().size())[world().rank()]);
      const Tensor loss = twins.twin->loss(x);
      twins.plain.backward(loss);
      twins.expect_update(twins.engine.step(), loss.item<double>(), 1);
    }
  });
}

TEST(RanksDataParallel, EveryCollectiveWeighsTheRanksLossesByTheirCounts) {
  const int ranks = world().size();
  const auto mixed = [](const Tensor& own, const Tensor& total, const Tensor& joined,
                        const Tensor& part) {
    return (own * total).sin().mean() + joined.cos().mm(own.t()).mean() + (part * own).mean();
  };
  Twins twins(make_encoder, {"zero_optimization.stage=2"});
  const Group& data = twins.engine.mesh().data();
  twins.engine.verify(
      {.count = 1 + 3 * data.rank()},
      [&](const Tensor& x) {
        const Tensor own = dynamic_cast<Encoder&>(*twins.net).features(x);
        return mixed(own, parallel::share(parallel::sum(own, data), data),
                     parallel::gather(own, data, 0),
                     parallel::scatter(parallel::gather(own, data), data));
      },
      samples(4, data.rank()));

  std::vector<Tensor> all(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    all[rank] = dynamic_cast<Encoder&>(*twins.twin).features(samples(4, rank));
  Tensor sum = at::zeros({});
  double count = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    sum = sum + (1 + 3 * rank) * mixed(all[rank], at::stack(all).sum(0), at::cat(all), all[rank]);
    count += 1 + 3 * rank;
  }
  twins.plain.backward(sum);
  twins.expect_update(twins.engine.step(), sum.item<double>(), count);
}

TEST(RanksDataParallel, ACollectiveThatWouldCutAGraphRefuses) {
  const Group group = new_group();
  const Tensor weight = at::ones({group.size()}, test_device()).requires_grad_();
  const Tensor values = weight * 2;
  const Tensor one = at::zeros({1}, test_device());
  const std::vector<std::function<void()>> calls{
      [&] { group.all_gather(values); }, [&] { group.all_reduce(values); },
      [&] { group.broadcast(values, 0); }, [&] { group.reduce_scatter(one, values); },
      [&] { group.send_receive(values, group.rank(), at::zeros_like(values), group.rank()); }};
  for (const auto& call : calls) EXPECT_TRUE(fails_with("parallel::gather", call));
  group.broadcast(weight, 0);
  group.all_reduce(values.detach());
  EXPECT_TRUE(identical(values.detach(), weight.detach() * 2 * group.size()));
}

TEST(RanksDataParallel, AGroupAcrossBothKindsOfRanksIsRefused) {
  if (world().size() != 4) GTEST_SKIP();
  const Mesh mesh(world(), {.tensor = 2}, {});
  EXPECT_TRUE(fails_with("mesh().data()",
                         [&] { parallel::sum(at::ones({2}).requires_grad_(), mesh.world()); }));
}

TEST(RanksDataParallel, SyncBatchNormEqualsOneProcessOnAllSamples) {
  std::vector<int64_t> sizes(world().size());
  std::iota(sizes.begin(), sizes.end(), 2);
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  for_each_stage([&](const Settings& stage) {
    Twins twins(make_stateful,
                stage + Settings{"deepshard.sync_batch_norm=true", "optimizer.params.lr=0.1"});
    for (const int update : {1, 2}) {
      const Tensor x = samples(total, update) + 3;
      twins.engine.verify(
          {.count = sizes[world().rank()]},
          [&](const Tensor& own) {
            return update == 1 ? twins.net->loss(own) : checkpoint(&Net::loss, twins.net, own);
          },
          x.split_with_sizes(sizes)[world().rank()]);
      const Tensor loss = twins.twin->loss(x);
      twins.plain.backward(loss);
      twins.expect_update(twins.engine.step(), loss.item<double>(), 1);
    }
  });
}

}  // namespace
}  // namespace deepshard::testing

#include <ATen/ATen.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

struct Buffered {
  explicit Buffered(const Settings& settings) : trainee(make, settings) {}

  static std::shared_ptr<Net> make() {
    auto net = make_mlp();
    net->register_buffer("codebook", at::zeros({3, 2}).t());
    net->register_buffer("narrow", at::zeros({2}, at::kBFloat16));
    net->register_buffer("hits", at::zeros({2}, at::kLong));
    net->register_buffer("cache", at::zeros({2}));
    net->register_buffer("mask", at::tensor({0.1F, -INFINITY, 1e-42F}).expand({2, 3}));
    return net;
  }

  Tensor operator[](const std::string& name) const { return trainee.net->named_buffers()[name]; }

  Trainee trainee;
};

TEST(RanksBuffers, AfterEachStepAllRanksHoldTheMeanOrRankZeros) {
  const double mean_rank = (world().size() - 1) / 2.0;
  for_each_stage([&](const Settings& stage) {
    Buffered run(stage + Settings{"deepshard.local_buffers=cach*"});
    const Tensor mask = run["mask"].cpu().clone();
    for (int update = 1; update <= 3; ++update) {
      for (const char* name : {"codebook", "narrow", "hits", "cache"})
        run[name].data().add_(world().rank() + 1);
      run.trainee.train(update, update);
      EXPECT_TRUE(identical(run["codebook"], at::full({2, 3}, update * (mean_rank + 1))));
      EXPECT_TRUE(identical(run["narrow"], at::full({2}, update * (mean_rank + 1), at::kBFloat16)));
      EXPECT_TRUE(identical(run["hits"], at::full({2}, update, at::kLong)));
      EXPECT_TRUE(identical(run["cache"], at::full({2}, update * (world().rank() + 1.0))));
      EXPECT_TRUE(run["mask"].cpu().equal(mask));
    }
  });
}

TEST(RanksBuffers, ThoseThatCannotBeAveragedMustBeNamed) {
  EXPECT_TRUE(fails_with("matches no buffer", [] { Buffered({"deepshard.local_buffers=cahce"}); }));
  if (world().size() == 1) GTEST_SKIP();
  Buffered run({});
  run["cache"].set_data(at::zeros({1 + world().rank()}, test_device()));
  EXPECT_TRUE(fails_with("name it in deepshard.local_buffers", [&] { run.trainee.train(1, 1); }));
  world().barrier();
}

}  // namespace
}  // namespace deepshard::testing

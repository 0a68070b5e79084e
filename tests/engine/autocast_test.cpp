#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

TEST(RanksAutocast, LeftOnForEverItNeverUsesAStaleOrDetachedCast) {
  const at::DeviceType type = test_device().type();
  at::autocast::set_autocast_dtype(type, at::kBFloat16);
  const auto train = [&](bool careless, bool recompute) {
    at::manual_seed(1);
    const auto net = make_mlp();
    net->to(test_device());
    Engine engine(net, config_with({"optimizer.params.lr=0.1"}), quiet());
    const auto loss_of = [&](const at::Tensor& x) {
      if (careless) {
        const at::NoGradGuard no_grad;
        net->loss(x);
      }
      return recompute ? checkpoint(&Net::loss, net, x) : net->loss(x);
    };
    at::autocast::set_autocast_enabled(type, true);
    std::vector<int64_t> users;
    for (int step = 0; step < 3; ++step) {
      engine.backward(engine.forward(loss_of, samples(4, step)));
      engine.step();
      if (!careless) at::autocast::clear_cache();
      users.push_back(static_cast<int64_t>(net->parameters().front().weak_use_count()));
    }
    at::autocast::set_autocast_enabled(type, false);
    EXPECT_EQ(std::ranges::count(users, 1), 3) << "the cache holds a cast";
    return net->parameters();
  };
  const auto expected = train(false, false);
  at::manual_seed(1);
  const auto start = make_mlp()->parameters();
  for (size_t i = 0; i < start.size(); ++i) EXPECT_FALSE(identical(expected[i], start[i]));
  EXPECT_TRUE(identical(train(true, false), expected));
  EXPECT_TRUE(identical(train(true, true), expected));
}

}  // namespace
}  // namespace deepshard::testing

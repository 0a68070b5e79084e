#include <deepshard/precision/fp8/scales.h>
#include <deepshard/tests/precision/fp8_reference.h>
#include <deepshard/tests/support/expect.h>

#include <cfloat>
#include <deque>
#include <random>

namespace deepshard::testing {
namespace {

TEST(Fp8Arithmetic, TheQuantiserRoundsToEvenAndSaturates) {
  at::manual_seed(3);
  // Every bf16 number covers all ties, subnormals and infinities.
  const at::Tensor every = at::arange(-32'768, 32'768).to(at::kShort).view(at::kBFloat16);
  const at::Tensor random = at::randn({20'000}) * at::randn({20'000}).mul(4).exp();
  for (const auto& [format, type] :
       {std::pair{kE4m3, at::kFloat8_e4m3fn}, {kE5m2, at::kFloat8_e5m2}}) {
    for (const at::Tensor& values : {every.masked_select(~every.isnan()), random}) {
      for (const float scale : {1.0F, 0.37F, 1e4F}) {
        const at::Tensor ours = fp8::quantise(values, at::full({}, scale), type);
        EXPECT_EQ(ours.element_size(), 1);
        EXPECT_TRUE(identical(ours.to(at::kDouble) / scale, format.seen(values, scale)));
      }
    }
  }
}

TEST(Fp8Arithmetic, ScalesFollowTheirHistory) {
  std::mt19937 random(5);
  const std::array<float, 4> odd{0, INFINITY, NAN, 1e-40F};
  for (int trial = 0; trial < 24; ++trial) {
    const Fp8Config config{.format = static_cast<Fp8Format>(trial % 3),
                           .history = 1 + trial % 5,
                           .amax = static_cast<AmaxRule>(trial / 3 % 2),
                           .margin = trial / 6,
                           .exclude = {}};
    fp8::Scales scales(config, at::zeros({1, 3, config.history}), 1);
    std::array<std::deque<float>, 3> histories;
    std::array<float, 3> expected{};
    for (int update = 0; update < 30; ++update) {
      for (int role = 0; role < 3; ++role) {
        const float amax = random() % 4 == 0
                               ? odd[random() % 4]
                               : std::exp(std::normal_distribution<float>(0, 5)(random));
        for (const float share : {-1.0F, 0.5F})
          scales.convert(at::tensor({0.0F, share * amax}), 0, static_cast<fp8::Role>(role), true);
        if (amax == 0 || !std::isfinite(amax)) continue;
        std::deque<float>& history = histories[role];
        history.push_front(amax);
        history.resize(config.history);
        const bool e5m2 =
            config.format == Fp8Format::e5m2 || (config.format == Fp8Format::hybrid && role == 2);
        const float limit = (e5m2 ? kE5m2 : kE4m3).largest / static_cast<float>(1 << config.margin);
        expected[role] = std::min(
            FLT_MAX, limit / (config.amax == AmaxRule::max ? std::ranges::max(history) : amax));
      }
      scales = fp8::Scales(config, scales.history_after(scales.seen()), 1);
      for (int role = 0; role < 3; ++role)
        ASSERT_EQ(scales.scales()[0][role].item<float>(), expected[role])
            << trial << ", step " << update;
    }
  }
}

}  // namespace
}  // namespace deepshard::testing

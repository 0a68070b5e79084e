#include <ATen/ops/randn.h>
#include <deepshard/device/cpu/allocator.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

constexpr int64_t kWidth = 256;
constexpr int64_t kLayers = 48;
constexpr double kLayerBytes = 4.0 * kWidth * kWidth;
constexpr double kModelBytes = kLayers * kLayerBytes;

struct Tower : torch::nn::Module {
  Tower() {
    for (int64_t i = 0; i < kLayers; ++i) {
      register_parameter(std::to_string(i), at::randn({kWidth, kWidth}) / 16);
    }
  }

  at::Tensor loss() const {
    at::Tensor x = at::randn({2, kWidth});
    for (const at::Tensor& weight : parameters()) x = x.mm(weight).tanh();
    return x.square().mean();
  }
};

// The allocator is asked, not only the engine's own books.
TEST(RanksMemory, EachStageHoldsOnlyItsShare) {
  for (const char* overlap : {"true", "false"}) {
    for_each_stage([&](const Settings& stage) {
      device::cpu::Arena& arena = device::cpu::tensor_arena();
      const auto others = static_cast<double>(arena.take_usage().live);
      const auto tower = std::make_shared<Tower>();
      Engine engine(
          tower,
          config_with(stage + Settings{R"(optimizer={"type": "AdamW"})",
                                       "gradient_accumulation_steps=2",
                                       "zero_optimization.reduce_bucket_size=65536",
                                       std::string("zero_optimization.overlap_comm=") + overlap}),
          quiet());
      arena.take_usage();
      for (int micro = 0; micro < 4; ++micro) {
        engine.backward(engine.forward(&Tower::loss, tower));
        engine.step();
      }
      const int64_t number = engine.config().zero.stage;
      const double moments = 2 * kModelBytes / (number >= 1 ? world().size() : 1);
      const double gradients = kModelBytes / (number >= 2 ? world().size() : 1);
      const double padding = kModelBytes / 100;
      const double buckets = 3 * kLayerBytes;
      const MemoryReport use = engine.memory_report();
      EXPECT_NEAR(use(MemoryKind::weights).now, kModelBytes, padding);
      EXPECT_NEAR(use(MemoryKind::optimizer).now, moments, padding);
      EXPECT_NEAR(use(MemoryKind::gradients).now, gradients, padding);
      EXPECT_LE(use(MemoryKind::gradients).peak, gradients + buckets + padding);
      const double peak = static_cast<double>(arena.take_usage().peak_live) - others;
      EXPECT_GE(peak, kModelBytes + moments + gradients);
      EXPECT_LE(peak, kModelBytes + moments + gradients + buckets + 2 * padding);
    });
  }
}

}  // namespace
}  // namespace deepshard::testing

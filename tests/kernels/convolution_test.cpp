#include <deepshard/tests/kernels/expect_our_kernel.h>

namespace deepshard::kernels::cpu {
namespace {

TEST(BuiltinConvolution, MatchesLibTorchWithAnyWindowStrideAndPadding) {
  Dice dice{std::mt19937(5)};
  for (int trial = 0; trial < 90; ++trial) {
    const auto pair = [&](int64_t low, int64_t high) {
      return std::array{dice(low, high), dice(low, high)};
    };
    const bool is_winograd = trial >= 60;
    const auto window = is_winograd ? pair(3, 3) : pair(1, 4);
    const auto stride = pair(1, is_winograd ? 1 : 1 + trial % 3);
    const auto padding = pair(0, is_winograd ? 2 : 3);
    const auto dilation = pair(1, is_winograd ? 1 : 1 + trial % 2);
    const int64_t fewest = is_winograd ? 16 : 0;
    const int64_t samples = dice(2, 3);
    const int64_t inputs = fewest + dice(1, trial % 10 == 0 ? 90 : 12);
    const int64_t outputs = fewest / 2 + dice(8, trial % 10 == 5 ? 90 : 20);
    const auto size = pair(19, trial % 10 == 3 ? 70 : 24);
    // With bf16 instructions, LibTorch keeps the call.
    const bool is_bf16 =
        trial % 7 == 6 && !supported_gemms().empty() && gemm_kernels(true).elements_per_lane == 1;
    const at::ScalarType type = is_bf16 ? at::kBFloat16 : at::kFloat;
    SCOPED_TRACE(trial);
    const ExpectOurKernel<at::_ops::convolution> forward;
    const ExpectOurKernel<at::_ops::convolution_backward> backward;
    Tensors tensors{at::randn({samples, inputs, size[0], size[1]}, type),
                    at::randn({outputs, inputs, window[0], window[1]}, type)};
    if (trial % 4 > 0) tensors.push_back(at::randn({outputs}, type));
    const Layer layer = [&](const Tensors& in) {
      return at::conv2d(in[0], in[1], in.size() > 2 ? in[2] : Tensor(), stride, padding, dilation);
    };
    // LibTorch sums the bias's gradient, whose terms nearly cancel here.
    const Tensors found = both_passes(layer, tensors, our_layers(), our_layers());
    const Tensors expected = both_passes(layer, in_fp64(tensors), {}, {});
    expect_close({found.begin(), found.begin() + 3}, expected, is_bf16 ? 1e-2 : 1e-5);
    if (found.size() > 3) {
      EXPECT_TRUE(found[3].to(at::kDouble).allclose(expected[3], is_bf16 ? 1e-2 : 1e-5, 1e-3));
    }
    if (is_bf16 || supported_gemms().empty()) continue;
    const Tensors threaded = both_passes(layer, tensors, our_layers(3), our_layers(3));
    for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(identical(threaded[i], found[i]));
  }
}

TEST(BuiltinConvolution, HasSecondGradientsAndKeepsTheMemoryFormat) {
  const Layer layer = [](const Tensors& in) { return at::conv2d(in[0], in[1], {}, 2, 1); };
  const Tensors inputs{at::randn({2, 9, 13, 12}), at::randn({10, 9, 3, 3})};
  expect_plain_second_gradients(layer, inputs);
  const CpuOptionsGuard scope(our_layers());
  EXPECT_TRUE(layer({inputs[0].contiguous(at::MemoryFormat::ChannelsLast), inputs[1]})
                  .is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(testing::fails_with("channels", [&] { layer({inputs[1], inputs[0].slice(1, 1)}); }));
}

TEST(FusedBatchNorm, MatchesLibTorchAndUpdatesItsStatistics) {
  Dice dice{std::mt19937(6)};
  for (int trial = 0; trial < 18; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t channels = dice(2, 9);
    const at::ScalarType type = trial % 3 == 0 ? at::kFloat : at::kBFloat16;
    const at::ScalarType own = trial % 3 == 2 ? at::kBFloat16 : at::kFloat;
    const Tensor x = at::randn({dice(1, 4), channels, dice(4, 50), dice(8, 50)}) + 3 * (trial % 2);
    const ExpectOurKernel<at::_ops::native_batch_norm> forward;
    const ExpectOurKernel<at::_ops::native_batch_norm_backward> backward;
    std::map<bool, Tensor> statistics;  // by whether they are ours
    const Layer layer = [&](const Tensors& in) {
      const Tensor running = at::full({2, channels}, 0.5, in[1].options().requires_grad(false));
      if (in[0].scalar_type() == at::kDouble || torch_ext::current_cpu_options().fused_kernels)
        statistics[in[0].scalar_type() != at::kDouble] = running;
      return at::batch_norm(in[0], in[1], in[2], running[0], running[1], true, 0.3, 1e-5, false)
          .square();
    };
    const double tolerance = type == at::kFloat ? 1e-4 : 5e-2;
    const Tensors inputs{x.to(type), at::randn({channels}, own), at::randn({channels}, own)};
    const Tensors ours = both_passes(layer, inputs, our_layers(), our_layers());
    expect_close(ours, both_passes(layer, in_fp64(inputs), {}, {}), tolerance);
    EXPECT_TRUE(close(statistics[true], statistics[false], own == at::kFloat ? 1e-6 : 4e-3));
    expect_close(both_passes(layer, inputs, our_layers(), {}), ours, tolerance);
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu

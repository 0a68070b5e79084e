// A decoder's kernels on an accelerator, held to the CPU's.
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/decoder_layers.h>
#include <deepshard/models/attention.h>
#include <deepshard/precision/fp8/scales.h>
#include <deepshard/tests/kernels/both_passes.h>
#include <deepshard/tests/sim/sim.h>
#include <deepshard/tests/support/ranks.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::kernels::cpu {
namespace {

struct OperatorNames : torch_ext::DispatchMode {
  void dispatch(torch_ext::OperatorCall& call) override {
    all += torch_ext::name_of(call.op()) + " ";
    call.run();
  }
  std::string all;
};

Layer on_accelerator(const Layer& layer) {
  return [layer](Tensors inputs) {
    for (Tensor& input : inputs) input = input.to(testing::test_device());
    return layer(inputs).cpu();
  };
}

/// A tolerance of 0 asks for the same bits, which only the CPU's fused kernels have.
void expect_as_on_cpu(const Layer& layer, const Tensors& inputs, std::string_view op,
                      double tolerance) {
  if (inputs[0].scalar_type() == at::kHalf || supported_row_kernels().empty())
    tolerance = std::max(tolerance, inputs[0].element_size() == 2 ? 1e-2 : 1e-5);
  const Tensors expected = both_passes(layer, inputs, our_layers(), our_layers());
  OperatorNames names;
  const torch_ext::DispatchModeGuard watching(names);
  expect_close(both_passes(on_accelerator(layer), inputs, our_layers(), our_layers()), expected,
               tolerance);
  EXPECT_TRUE(testing::contains(names.all, op));
}

constexpr std::array kLayerTypes{at::kFloat, at::kBFloat16, at::kHalf};

TEST(AcceleratorLayers, RmsNormWithAndWithoutTheResidual) {
  Dice dice;
  for (int trial = 0; trial < 24; ++trial) {
    const at::ScalarType type = kLayerTypes[trial % 3];
    const int64_t width = trial < 6 ? dice(2049, 5000) : dice(2, 600);
    const auto drawn = [&, rows = dice(1, 140)] { return at::randn({rows, width}).to(type); };
    const bool has_residual = trial % 2 == 0;
    const Layer layer = [has_residual, adds_one = trial % 4 < 2](const Tensors& in) {
      const Normed normed =
          kernels::rms_norm(in[0], has_residual ? in[1] : Tensor(), {in[2], 1e-5, adds_one});
      return at::stack({normed.output, normed.input, in[1]});
    };
    // The devices sum a row's squares in different orders.
    expect_as_on_cpu(layer, {drawn(), drawn(), at::randn({width}).to(type)}, "deepshard::rms_norm",
                     type == at::kFloat ? 1e-6 : 1e-3);
  }
}

TEST(AcceleratorLayers, RotaryPositionsHaveTheCpusBits) {
  Dice dice;
  for (int trial = 0; trial < 18; ++trial) {
    const std::array shape{dice(1, 3), dice(1, 9), dice(1, 12), 2 * dice(1, 40)};
    const Tensor table = at::randn({2, trial % 2 == 0 ? 1 : shape[0], 1, shape[1], shape[3]});
    const Layer layer = [&](const Tensors& in) {
      return rotate(in[0].narrow(2, 1, shape[2]).transpose(1, 2), table.to(in[0].device()));
    };
    expect_as_on_cpu(
        layer, {at::randn({shape[0], shape[1], shape[2] + 1, shape[3]}).to(kLayerTypes[trial % 3])},
        "deepshard::rotate", 0);
  }
}

TEST(AcceleratorLayers, GatedActivationsHaveTheCpusBits) {
  Dice dice;
  for (int trial = 0; trial < 18; ++trial) {
    const Layer layer = [gate = trial % 2 == 0 ? Gate::silu : Gate::gelu_tanh](const Tensors& in) {
      const Tensors halves = in[0].chunk(2, 1);
      return gated(gate, halves[0], halves[1]);
    };
    expect_as_on_cpu(layer,
                     {(at::randn({dice(1, 5), 2 * dice(1, 5000)}) * 5).to(kLayerTypes[trial % 3])},
                     "deepshard::gated", 0);
  }
}

TEST(AcceleratorLayers, TheTermsOfASplitVocabularysLoss) {
  for (const at::ScalarType type : kLayerTypes) {
    for (const auto& [classes, width] : {std::pair{0, 3}, {7, 7}, {4100, 4111}}) {
      const Tensor targets = at::tensor({0, std::max(0, classes - 1), classes / 2}, at::kLong);
      const Layer layer = [&, real = classes](const Tensors& in) {
        const Tensor terms = split_loss_terms({in[0], real, targets.to(in[0].device())});
        EXPECT_EQ(terms.grad_fn()->name().find("SplitTerms") != std::string::npos, !in[0].is_cpu());
        return at::stack({terms[0].clamp_min(-100), terms[1]});
      };
      const Tensors logits{(at::randn({3, width}) * 5).to(type)};
      expect_as_on_cpu(layer, logits, "", type == at::kFloat ? 1e-5 : 4e-3);
      if (type == at::kFloat && classes > 0)
        expect_close(both_passes(on_accelerator(layer), logits, our_layers(), our_layers(), true),
                     both_passes(layer, logits, {}, {}, true), 1e-4);
    }
  }
}

TEST(AcceleratorLayers, Fp8ScalesAndCastsHaveTheCpusBits) {
  Dice dice;
  for (int trial = 0; trial < 60; ++trial) {
    const Fp8Config config{.format = Fp8Format::hybrid,
                           .scaling = trial % 4 == 0 ? Fp8Scaling::current : Fp8Scaling::delayed,
                           .margin = dice(0, 1),
                           .exclude = {}};
    const Tensor history =
        at::full({1, fp8::kRoles, 2}, std::array{0.0, 0.1, 6.0, 1e4}[dice(0, 3)]);
    Tensor values = at::randn({dice(1, 90), dice(1, 90)}).to(kLayerTypes[trial % 3]);
    if (trial % 10 == 9) values[0][0] = std::array{NAN, INFINITY}[dice(0, 1)];
    if (trial % 10 == 8) values.zero_();
    const auto role = static_cast<fp8::Role>(dice(0, 2));
    const auto convert = [&](at::Device where) {
      const fp8::Scales scales(config, history.to(where), 4);
      const Tensor input = trial % 2 == 0 ? values.to(where) : values.to(where).t();
      OperatorNames names;
      const auto [cast, scale] = [&] {
        const torch_ext::DispatchModeGuard watching(names);
        return scales.convert(input, 0, role, true);
      }();
      EXPECT_EQ(names.all.find("aminmax") == std::string::npos, !where.is_cpu());
      Tensors all{cast.values.cpu().to(at::kFloat), cast.factor, scale, scales.seen()};
      for (Tensor& each : all) each = each.cpu().nan_to_num(-1, -2, -3);
      return all;
    };
    EXPECT_TRUE(identical(convert(testing::test_device()), convert(at::kCPU))) << trial;
  }
}

TEST(AcceleratorLayers, PackedExamplesAndWindowsTakeOneFusedKernelInEveryPrecision) {
  Dice dice;
  const Group alone;
  for (int trial = 0; trial < 18; ++trial) {
    const bool is_packed = trial % 2 == 0;
    models::ExampleLayout layout{is_packed ? 1 : 2, is_packed ? 0 : 150};
    for (int i = 0; is_packed && i < 4; ++i)
      layout.length += layout.lengths.emplace_back(dice(1, 70));
    const models::AttentionOptions options{0, 0.3, trial % 4 == 0 ? 0 : dice(2, 20), 0, alone};
    const at::ScalarType type = kLayerTypes[trial % 3];
    const auto heads = [&, size = 8 * dice(1, 4)](int64_t count) {
      return at::randn({layout.rows, layout.length, count, size}).to(type).transpose(1, 2);
    };
    const Layer layer = [&](const Tensors& in) {
      return models::attend(in[0], in[1], in[2], layout, options, nullptr);
    };
    expect_as_on_cpu(
        layer, {heads(4), heads(2), heads(2)},
        type == at::kFloat ? "_efficient_attention_forward" : "_flash_attention_forward",
        type == at::kFloat ? 1e-5 : 1e-2);
    if (type != at::kHalf || !testing::is_simulated()) continue;
    testing::sim::set_compute_capability(75);  // too old for FlashAttention
    expect_as_on_cpu(layer, {heads(4), heads(2), heads(2)}, "_efficient_attention_forward", 1e-2);
    testing::sim::set_compute_capability(90);
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu

// Each of our kernels under LibTorch's layers, against LibTorch's own in fp64.
#include <deepshard/kernels/decoder_layers.h>
#include <deepshard/tests/kernels/expect_our_kernel.h>

namespace deepshard::kernels::cpu {
namespace {

Tensor plain_silu(const Tensors& in) { return at::silu(in[0]); }
Tensor tanh_gelu(const Tensors& in) { return at::gelu(in[0], "tanh"); }
Tensor last_log_softmax(const Tensors& in) { return in[0].log_softmax(-1); }
Tensor last_norm(const Tensors& in) { return at::layer_norm(in[0], in[1].sizes(), in[1], in[2]); }

TEST(FusedLayers, MatchLibTorchAtAnyWidth) {
  const std::tuple<ExpectOurKernel<at::_ops::gelu>, ExpectOurKernel<at::_ops::gelu_backward>,
                   ExpectOurKernel<at::_ops::silu>, ExpectOurKernel<at::_ops::silu_backward>,
                   ExpectOurKernel<at::_ops::_log_softmax>,
                   ExpectOurKernel<at::_ops::_log_softmax_backward_data>,
                   ExpectOurKernel<at::_ops::native_layer_norm>,
                   ExpectOurKernel<at::_ops::native_layer_norm_backward>>
      kernels;
  at::manual_seed(1);
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const auto rows = static_cast<int64_t>(1 + random() % 150);
    const auto width = static_cast<int64_t>(20 + random() % (16U << random() % 8));
    SCOPED_TRACE(fmt::format("{} x {}", rows, width));
    const Tensor x = 3 * at::randn({2, rows, width}) + trial % 3;
    const Tensor narrow = x.to(at::kBFloat16);
    const Tensors gains{at::randn({width}), at::randn({width})};
    const bool is_long = width >= 32;
    for (const auto activation : {tanh_gelu, plain_silu}) {
      expect_plain_results(activation, {x});
      expect_plain_results(activation, {narrow}, 6e-3);
    }
    expect_plain_results(last_log_softmax, {x * 10}, 1e-5, is_long);
    expect_plain_results(last_log_softmax, {narrow}, 2e-2, is_long);
    expect_plain_results(last_norm, {x, gains[0], gains[1]}, 1e-5, is_long);
    expect_plain_results(last_norm, {x.transpose(0, 1), gains[0], gains[1]}, 1e-5, false);
    // LibTorch's own backward sums the weight's gradient in bf16, so it is no match here.
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
      const Tensors inputs{narrow, gains[0].to(type), gains[1].to(type)};
      if (!is_long) continue;
      expect_close(both_passes(last_norm, inputs, our_layers(), our_layers()),
                   both_passes(last_norm, in_fp64(inputs), {}, {}), 1e-2);
    }
  }
}

TEST(FusedLayers, TheDecodersMatchTheirOperators) {
  Dice dice{std::mt19937(2)};
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t rows = dice(1, 150);
    const int64_t width = 2 * dice(2, 4 << trial % 6);
    const at::ScalarType type = trial % 3 == 2 ? at::kBFloat16 : at::kFloat;
    SCOPED_TRACE(fmt::format("{} x {}", rows, width));
    const auto expect = [&](const Layer& layer, const Tensors& inputs) {
      expect_plain_results(layer, inputs, type == at::kFloat ? 1e-5 : 2e-2, rows <= 64);
      if (type == at::kFloat) expect_plain_second_gradients(layer, inputs);
    };
    const Tensor x = 3 * at::randn({rows, width}, type);
    const Tensor weight = at::randn({width}, type);
    const bool adds_one = trial % 2 == 0;
    expect([&](const Tensors& in) { return rms_norm(in[0], {}, {in[1], 1e-5, adds_one}).output; },
           {x, weight});
    expect(
        [&](const Tensors& in) {
          const Normed normed = rms_norm(in[0], in[2], {in[1], 1e-5, adds_one});
          return trial % 4 == 0 ? normed.output : normed.input * normed.output;
        },
        {x, weight, at::randn({width, rows}, type).t()});
    expect(
        [&](const Tensors& in) {
          const Tensors halves = in[0].chunk(2, 1);
          return gated(adds_one ? Gate::silu : Gate::gelu_tanh, halves[0], halves[1]);
        },
        {x});
    const Tensor table = at::randn({2, 1 + trial % 2, 1, rows, width}, type);
    expect([&](const Tensors& in) { return rotate(in[0].transpose(1, 2), table); },
           {at::randn({2, rows, 3, width + 3}, type).narrow(3, 0, width)});
  }
}

TEST(FusedLayers, TheGruCellMatchesLibTorch) {
  Dice dice{std::mt19937(3)};
  const Layer two_steps = [](const Tensors& in) {
    const auto cell = [&](const Tensor& state) {
      return at::gru_cell(in[0], state, in[2], in[3], in[4], in[5]);
    };
    return cell(cell(in[1]));
  };
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t rows = dice(1, 20);
    const int64_t features = dice(1, 40);
    const int64_t width = dice(2, 70);
    const Tensors inputs{at::randn({rows, features}),
                         at::randn({rows, width}),
                         at::randn({3 * width, features}) / 3,
                         at::randn({3 * width, width}) / 3,
                         at::randn({3 * width}),
                         at::randn({3 * width})};
    const ExpectOurKernel<at::_ops::_thnn_fused_gru_cell> forward;
    const ExpectOurKernel<at::_ops::_thnn_fused_gru_cell_backward> backward;
    expect_plain_results(two_steps, inputs, 1e-5, false);
    expect_plain_second_gradients(two_steps, inputs);
  }
}

TEST(FusedLayers, KeepWhatIsNotFinite) {
  const Layer attention = [](const Tensors& in) {
    return at::scaled_dot_product_attention(in[0], in[0], in[0]);
  };
  for (const float odd : {NAN, INFINITY, -INFINITY, 1e30F, -200.0F}) {
    SCOPED_TRACE(odd);
    const Tensor x = at::randn({1, 1, 20, 45});
    x[0][0][3][40] = odd;
    const Tensors inputs{x, at::randn({45}), at::randn({45})};
    for (const Layer& layer :
         {Layer(tanh_gelu), Layer(last_log_softmax), Layer(last_norm), attention}) {
      const Tensor expected = layer(inputs);
      const CpuOptionsGuard scope(our_layers());
      const Tensor found = layer(inputs);
      if (expected.isfinite().all().item<bool>()) {
        EXPECT_TRUE(close(found, expected, 1e-5));
      } else {
        EXPECT_FALSE(found.isfinite().all().item<bool>());
      }
    }
  }
  // A masked class has no probability, and leaves the others finite.
  const Tensor masked = at::randn({3, 45}).index_fill_(1, at::tensor({0L, 44L}), -INFINITY);
  const Tensor expected = masked.log_softmax(1).exp();
  const CpuOptionsGuard scope(our_layers());
  EXPECT_TRUE(close(masked.log_softmax(1).exp(), expected, 1e-6));
}

TEST(FusedLayers, ALargeVocabularysUnlikelyTokensAllCount) {
  constexpr int64_t kWidth = 65001;
  // Each of these probabilities is too small to change an fp32 sum of 1.
  const Tensor logits = at::full({kWidth}, -17.0F);
  logits[3] = 0;
  const auto expected = logits.to(at::kDouble).logsumexp(0).item<double>();
  for (const RowKernels* rows : supported_row_kernels()) {
    EXPECT_NEAR(rows->fp32.log_sum_exp(logits.data_ptr<float>(), kWidth), expected, 5e-6);
    const Tensor out = at::empty({kWidth});
    rows->fp32.log_softmax(logits.data_ptr<float>(), out.data_ptr<float>(), kWidth);
    EXPECT_NEAR(out[3].item<double>(), -expected, 5e-6);
  }
}

TEST(FusedLayers, EveryInstructionSetGivesTheSameBits) {
  for (const int64_t width : {1, 15, 16, 33, 100, 1027, 5001}) {
    const Tensor in = at::randn({3, width}) * 4;
    const auto row = [](const Tensor& t, int64_t i) { return t[i].data_ptr<float>(); };
    Tensor first;
    for (const RowKernels* rows : supported_row_kernels()) {
      const Tensor out = at::zeros({18, width});
      const TypedRowKernels<float>& fp32 = rows->fp32;
      fp32.gelu.apply(row(in, 0), row(out, 0), width);
      fp32.gelu.gradient(row(in, 1), row(in, 0), row(out, 1), width);
      fp32.loss_gradient(row(in, 0), fp32.log_sum_exp(row(in, 0), width), 0, 0.5, row(out, 2),
                         width);
      fp32.log_softmax(row(in, 0), row(out, 3), width);
      fp32.log_softmax_gradient(row(in, 1), row(out, 3), row(out, 4), width);
      const Moments moments =
          fp32.layer_norm(row(in, 0), row(in, 1), row(in, 2), 1e-5, row(out, 5), width);
      fp32.layer_norm_gradient({row(in, 2), row(in, 0), row(in, 1), moments, row(in, 1),
                                row(out, 6), row(out, 7), row(out, 8)},
                               width);
      out.slice(0, 9, 11).copy_(in.slice(0, 1));
      rows->soft_cap(row(out, 9), 0.3, 2, row(out, 11), width);
      const Normalizer normalizer = rows->exponentiate(row(out, 9), 0.3, width);
      rows->softmax_gradient({row(out, 9), row(out, 10), 0.3, normalizer,
                              fp32.dot(row(in, 0), row(in, 1), width), 0.5},
                             width);
      fp32.rms_norm(row(in, 0), row(in, 1), 1e-5, row(out, 12), width);
      fp32.silu.gate_gradient(row(in, 0), row(in, 1), row(in, 2), row(out, 13), row(out, 14),
                              width);
      fp32.rotate(row(in, 0), row(in, 1), row(in, 2), false, row(out, 15), width);
      const ChannelSums sums = fp32.channel_sums(row(in, 0), 1, row(in, 1), 2, width);
      fp32.channel_affine(
          row(in, 0), {1, static_cast<float>(sums.factors), static_cast<float>(sums.products), 2},
          row(in, 1), row(out, 16), width);
      Twister twister{{1, 2, 3}, Twister::kWords};
      rows->skip_draws(twister, 100'000);
      fp32.bernoulli(twister, 0.5, 1, row(out, 17), width);
      if (!first.defined()) first = out;
      EXPECT_TRUE(identical(out, first)) << width;
    }
  }
}

TEST(FusedLayers, LeaveLibTorchsErrorsAlone) {
  const CpuOptionsGuard scope(our_layers());
  const Tensor x = at::randn({4, 64});
  EXPECT_TRUE(testing::fails_with("approximate", [&] { at::gelu(x, "tan"); }));
  EXPECT_TRUE(testing::fails_with(
      "normalized_shape", [&] { at::layer_norm(x, {64}, at::ones({65}), at::ones({64})); }));
}

}  // namespace
}  // namespace deepshard::kernels::cpu

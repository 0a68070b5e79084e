// Each of our kernels under LibTorch's layers, against LibTorch's own in fp64.
#include <ATen/ATen.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/tests/support/expect.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>

namespace deepshard::kernels::cpu {
namespace {

using at::Tensor;
using testing::close;
using testing::identical;
using Tensors = std::vector<Tensor>;
using Layer = std::function<Tensor(const Tensors&)>;

torch_ext::CpuOptions our_layers(int threads = 1) {
  return {.matrix_library = MatrixLibrary::automatic, .fused_kernels = true, .threads = threads};
}

/// The result, and then the inputs' gradients.
Tensors both_passes(const Layer& layer, Tensors inputs, const torch_ext::CpuOptions& forward,
                    const torch_ext::CpuOptions& backward) {
  for (Tensor& input : inputs) input = input.detach().requires_grad_();
  const Tensor result = [&] {
    const CpuOptionsGuard scope(forward);
    return layer(inputs);
  }();
  const Tensor given = at::arange(result.numel(), at::kDouble).sin().view(result.sizes());
  const CpuOptionsGuard scope(backward);
  Tensors all = torch::autograd::grad({result}, inputs, {given.to(result.dtype())});
  all.insert(all.begin(), result.detach());
  return all;
}

void expect_plain_results(const Layer& layer, const Tensors& inputs, double tolerance = 1e-5) {
  Tensors wide;
  for (const Tensor& input : inputs) wide.push_back(input.to(at::kDouble));
  const Tensors expected = both_passes(layer, wide, {}, {});
  const Tensors ours = both_passes(layer, inputs, our_layers(), our_layers());
  // The others are passed on to LibTorch, whose sums depend on the threads.
  if (inputs[0].is_contiguous() && inputs[0].size(-1) >= 32 && !supported_row_kernels().empty()) {
    EXPECT_TRUE(identical(both_passes(layer, inputs, our_layers(3), our_layers(3)), ours));
  }
  // An application may call backward outside the engine.
  for (const Tensors& found : {ours, both_passes(layer, inputs, our_layers(), {}),
                               both_passes(layer, inputs, {}, our_layers())}) {
    for (size_t i = 0; i < found.size(); ++i)
      EXPECT_TRUE(close(found[i], expected[i], tolerance)) << "tensor " << i;
  }
}

Tensor tanh_gelu(const Tensors& in) { return at::gelu(in[0], "tanh"); }
Tensor last_log_softmax(const Tensors& in) { return in[0].log_softmax(-1); }
Tensor last_norm(const Tensors& in) { return at::layer_norm(in[0], in[1].sizes(), in[1], in[2]); }

TEST(FusedLayers, MatchLibTorchAtAnyWidth) {
  at::manual_seed(1);
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const auto rows = static_cast<int64_t>(1 + random() % 150);
    const auto width = static_cast<int64_t>(20 + random() % (16U << random() % 8));
    SCOPED_TRACE(fmt::format("{} x {}", rows, width));
    const Tensor x = 3 * at::randn({2, rows, width}) + trial % 3;
    expect_plain_results(tanh_gelu, {x});
    expect_plain_results(tanh_gelu, {x.to(at::kBFloat16)}, 6e-3);
    expect_plain_results(last_log_softmax, {x * 10});
    expect_plain_results(last_norm, {x, at::randn({width}), at::randn({width})});
    expect_plain_results(last_norm, {x.transpose(0, 1), at::randn({width}), at::randn({width})});
  }
}

TEST(FusedLayers, AttentionMatchesLibTorch) {
  at::manual_seed(2);
  std::mt19937 random(2);
  const auto from = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random()) % (high - low + 1);
  };
  for (int trial = 0; trial < 32; ++trial) {
    const int64_t queries = from(16, 200);
    const int64_t keys = trial % 4 < 2 ? queries : from(2, 200);
    const int64_t size = from(16, 70);
    const int64_t shared = from(1, 3);
    const bool causal = trial % 2 == 0;
    const at::ScalarType type = trial % 5 == 4 ? at::kBFloat16 : at::kFloat;
    SCOPED_TRACE(fmt::format("{} x {} x {}, causal {}", queries, keys, size, causal));
    const auto heads = [&](int64_t count, int64_t length) {
      return trial % 8 < 4 ? at::randn({2, count, length, size}, type)
                           : at::randn({2, length, count, size}, type).transpose(1, 2);
    };
    expect_plain_results(
        [&](const Tensors& in) {
          return at::scaled_dot_product_attention(
              in[0], in[1], in[2], {}, 0, causal,
              trial % 3 == 0 ? std::optional(0.3) : std::nullopt, shared > 1);
        },
        {heads(2 * shared, queries), heads(2, keys), heads(2, keys)},
        type == at::kFloat ? 1e-5 : 2e-2);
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
    rows->log_softmax(logits.data_ptr<float>(), out.data_ptr<float>(), kWidth);
    EXPECT_NEAR(out[3].item<double>(), -expected, 5e-6);
  }
}

TEST(FusedLayers, EveryInstructionSetGivesTheSameBits) {
  for (const int64_t width : {1, 15, 16, 33, 100, 1027, 5001}) {
    const Tensor in = at::randn({3, width}) * 4;
    const auto row = [](const Tensor& t, int64_t i) { return t[i].data_ptr<float>(); };
    Tensor first;
    for (const RowKernels* rows : supported_row_kernels()) {
      const Tensor out = at::zeros({11, width});
      rows->fp32.gelu(row(in, 0), row(out, 0), width);
      rows->fp32.gelu_gradient(row(in, 1), row(in, 0), row(out, 1), width);
      rows->fp32.loss_gradient(row(in, 0), rows->fp32.log_sum_exp(row(in, 0), width), 0, 0.5,
                               row(out, 2), width);
      rows->log_softmax(row(in, 0), row(out, 3), width);
      rows->log_softmax_gradient(row(in, 1), row(out, 3), row(out, 4), width);
      const Moments moments =
          rows->norm(row(in, 0), row(in, 1), row(in, 2), 1e-5, row(out, 5), width);
      rows->norm_gradient(
          {row(in, 2), row(in, 0), row(in, 1), moments, row(out, 6), row(out, 7), row(out, 8)},
          width);
      out.slice(0, 9).copy_(in.slice(0, 1));
      const float sum = rows->softmax(row(out, 9), 0.3, width);
      rows->softmax_gradient(row(out, 9), row(out, 10), 0.3, sum,
                             rows->dot(row(in, 0), row(in, 1), width), width);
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

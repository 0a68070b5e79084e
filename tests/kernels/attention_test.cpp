#include <deepshard/kernels/cpu/dropout.h>
#include <deepshard/kernels/fused_attention.h>
#include <deepshard/tests/kernels/expect_our_kernel.h>
#include <deepshard/tests/support/usage.h>

namespace deepshard::kernels::cpu {
namespace {

/// Returns one of the masks that models use, for [2, heads, queries, keys], or none.
Tensor some_mask(int64_t kind, int64_t heads, int64_t queries, int64_t keys) {
  const Tensor row = at::arange(queries).unsqueeze(1);
  const Tensor column = at::arange(keys);
  switch (kind) {
    case 1:  // padding
      return column < at::randint(1, keys + 1, {2, 1, 1, 1});
    case 2:  // packed examples, in which the last queries may see nothing
      return (row.floor_divide(37) == column.floor_divide(37)).logical_and(column <= row);
    case 3:
      return at::rand({2, 1, queries, keys}) < 0.7;
    case 4:  // a bias, with a window
      return at::randn({1, heads, queries, keys}, at::kBFloat16)
          .masked_fill((row - column).abs() > 50, -INFINITY);
    default:
      return {};
  }
}

TEST(FusedAttention, MatchesLibTorchWithAnyMaskAndDropout) {
  const ExpectOurKernel<at::_ops::_scaled_dot_product_flash_attention_for_cpu> forward;
  const ExpectOurKernel<at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward> backward;
  Dice dice{std::mt19937(2)};
  for (int trial = 0; trial < 70; ++trial) {
    const int64_t queries = dice(16, trial % 9 == 0 ? 550 : 130);
    const int64_t keys = dice(0, 1) == 0 ? queries : dice(2, 300);
    const int64_t size = dice(16, 70);
    const int64_t shared = dice(1, 3);
    const Tensor mask = some_mask(trial % 7, 2 * shared, queries, keys);
    const bool causal = trial % 7 > 4;
    const double dropout = trial % 3 == 0 ? 0.1 * static_cast<double>(dice(1, 6)) : 0;
    const auto scale = dice(0, 2) == 0 ? std::optional(0.3) : std::nullopt;
    const at::ScalarType type = trial % 5 == 4 ? at::kBFloat16 : at::kFloat;
    SCOPED_TRACE(fmt::format("trial {}: {} x {} x {}", trial, queries, keys, size));
    const auto heads = [&](int64_t count, int64_t length) {
      return trial % 8 < 4 ? at::randn({2, count, length, size}, type)
                           : at::randn({2, length, count, size}, type).transpose(1, 2);
    };
    std::vector<int64_t> strides;
    const Layer layer = [&](const Tensors& in) {
      const at::ScalarType type_of_mask = trial % 7 == 4 ? in[0].scalar_type() : at::kBool;
      const Tensor first = at::rand({trial % 2}, at::kFloat);  // leaves half a draw in the twister
      const Tensor result = at::scaled_dot_product_attention(
          in[0], in[1], in[2], mask.defined() ? std::optional(mask.to(type_of_mask)) : std::nullopt,
          dropout, causal, scale, shared > 1);
      // Programs rely on the layout when they take views.
      if (strides.empty()) strides = result.strides().vec();
      EXPECT_EQ(result.strides(), strides);
      return result * (1 + at::rand({}, at::kFloat).item<double>());  // so must be what follows
    };
    expect_plain_results(layer, {heads(2 * shared, queries), heads(2, keys), heads(2, keys)},
                         type == at::kFloat ? 1e-5 : 2e-2);
  }
}

/// Attends within each example, with all the scores.
Tensor attend_plainly(const Attention& call) {
  const auto all_heads = [&](const Tensor& t) {
    return t.repeat_interleave(call.queries.size(1) / t.size(1), 1);
  };
  Tensors results;
  for (int64_t first = 0; const int64_t length : call.lengths) {
    const auto own = [&](const Tensor& t) { return all_heads(t).narrow(2, first, length); };
    Tensor scores = own(call.queries).matmul(own(call.keys).transpose(2, 3)) * call.scale;
    if (call.cap > 0) scores = (scores / call.cap).tanh() * call.cap;
    Tensor seen = at::ones({length, length}, at::kBool).tril();
    if (call.window > 0) seen = seen.triu(1 - call.window);
    const Tensor weights = scores.masked_fill(~seen, -INFINITY).softmax(-1);
    results.push_back(at::dropout(weights, call.dropout, true).matmul(own(call.values)));
    first += length;
  }
  return at::cat(results, 2);
}

TEST(FusedAttention, KeepsPackedExamplesApartWithWindowsAndCaps) {
  if (supported_gemms().empty()) GTEST_SKIP();
  Dice dice{std::mt19937(3)};
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int64_t> lengths{dice(16, trial % 6 == 0 ? 500 : 100)};
    for (int64_t more = dice(0, 3); more > 0; --more) lengths.push_back(dice(1, 4 << 2 * more));
    const int64_t size = dice(16, 40);
    const int64_t window = trial % 2 * dice(1, 120);
    const double cap = trial % 3 == 0 ? static_cast<double>(dice(1, 30)) : 0;
    const double dropout = trial % 4 < 2 && draws_as_libtorch() ? 0.25 : 0;
    const at::ScalarType type = trial % 5 == 4 ? at::kBFloat16 : at::kFloat;
    const Layer layer = [&](const Tensors& in) {
      const Attention call{in[0], in[1], in[2], {}, lengths, true, window, 0.2, cap, dropout};
      EXPECT_EQ(fits_fused_attention(call), torch_ext::current_cpu_options().fused_kernels);
      return fits_fused_attention(call) ? fused_attention(call) : attend_plainly(call);
    };
    const auto heads = [&](int64_t count) {
      return at::randn({1, c10::sum_integers(lengths), count, size}, type).transpose(1, 2);
    };
    const Tensors inputs{heads(4), heads(1 << trial % 3), heads(1 << trial % 3)};
    expect_plain_results(layer, inputs, type == at::kFloat ? 1e-5 : 2e-2);
    if (type == at::kFloat && trial % 6 != 0) expect_plain_second_gradients(layer, inputs);
  }
}

TEST(FusedAttention, LongExamplesEqualPlainAttention) {
  if (supported_gemms().empty()) GTEST_SKIP();
  for (const auto& [length, window, type] :
       {std::tuple{1921, 0, at::kFloat}, {3850, 70, at::kFloat}, {2500, 0, at::kBFloat16}}) {
    SCOPED_TRACE(length);
    const std::vector<int64_t> lengths{5, length};
    const Layer layer = [&](const Tensors& in) {
      const Attention call{in[0], in[1], in[2], {}, lengths, true, window, 0.2, 0, 0};
      return fits_fused_attention(call) ? fused_attention(call) : attend_plainly(call);
    };
    const auto heads = [&](int64_t count) { return at::randn({1, count, 5 + length, 17}, type); };
    expect_plain_results(layer, {heads(2), heads(1), heads(1)}, type == at::kFloat ? 1e-5 : 2e-2);
  }
}

TEST(FusedAttention, WithDropoutItsMemoryIsLinearInTheLength) {
  if (supported_gemms().empty()) GTEST_SKIP();
  ASSERT_TRUE(draws_as_libtorch());
  torch_ext::CpuOptions options = our_layers();
  options.caching_allocator = true;
  const CpuOptionsGuard scope(options);
  const auto peak_at = [](int64_t length) {
    const Tensor x = at::randn({1, 2, length, 16}).requires_grad_();
    const int64_t before = testing::take_device_usage().live;
    at::scaled_dot_product_attention(x, x, x, {}, 0.1, true).sum().backward();
    return testing::take_device_usage().peak - before;
  };
  EXPECT_LT(peak_at(3000), 12 * peak_at(300));
}

TEST(FusedDropout, DrawsWhatLibTorchDraws) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const ExpectOurKernel<at::_ops::bernoulli__float> kernel;
    const auto draw = [&](const torch_ext::CpuOptions& options) {
      const CpuOptionsGuard scope(options);
      at::manual_seed(4);
      Tensors all;
      for (const double p : {0.0, 1e-3, 0.1, 0.5, 1.0}) {
        for (const int64_t count : {1024, 1248, 5001}) {
          all.push_back(at::empty({count}, type).bernoulli_(p));
          all.push_back(at::rand({count % 7}));
        }
      }
      return all;
    };
    EXPECT_TRUE(identical(draw(our_layers()), draw({})));
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu

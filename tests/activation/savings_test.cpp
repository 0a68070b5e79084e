// What activation checkpointing saves and skips, as the allocator and the dispatcher see it.
#include <ATen/record_function.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/tests/activation/block.h>
#include <deepshard/tests/activation/outcomes.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

size_t live_bytes() { return torch_ext::tensor_arena().take_usage().live; }

TEST(ActivationSavings, OnlyTheOutermostInputsAreStored) {
  const kernels::CpuOptionsGuard scope({.caching_allocator = true});
  const auto block = std::make_shared<NoisyBlock>();
  const Tensor x = at::randn({1024, 16});
  const auto eight = [](const Caller& call, const BlockHandle& layer, Tensor h) {
    for (int i = 0; i < 8; ++i) h = call(layer, h);
    return h;
  };
  const size_t start = live_bytes();
  const auto held = [&](const Tensor& /*result*/) { return live_bytes() - start; };
  EXPECT_GT(held(eight({false}, block, x)), 200 * x.nbytes());
  EXPECT_EQ(held(eight({true}, block, x)), 8 * x.nbytes());
  EXPECT_EQ(held(checkpoint(eight, Caller{true}, block, x)), x.nbytes());
  EXPECT_EQ(live_bytes(), start);

  const Tensor y = eight({true}, block, x);
  y.sum().backward({}, true);
  EXPECT_LE(held(y), 18 * x.nbytes()) << "a kept graph holds its activations";
}

TEST(ActivationSavings, ARecomputationStopsAtTheLastSavedTensor) {
  int ends = 0;
  const auto counted = unchecked_captures([&](const Tensor& x) {
    Tensor y = x.sin().cos();
    ++ends;
    return y;
  });
  checkpoint(counted, at::ones({3}).requires_grad_()).sum().backward();
  EXPECT_EQ(ends, 1);
}

TEST(ActivationSavings, SelectiveRecomputationRepeatsNoMatmul) {
  static int products = 0;
  const auto count = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    // The CPU's matmul resolves its operands once it really runs.
    products += std::string_view(call.name()) == "aten::resolve_conj" ? 1 : 0;
    return nullptr;
  };
  const auto block = std::make_shared<NoisyBlock>();
  const auto products_in_step = [&](const Caller& call) {
    products = 0;
    const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(count));
    call(block, at::randn({8, 16})).sum().backward();
    at::removeCallback(handle);
    return products;
  };
  const int plain = products_in_step({false});
  EXPECT_GT(products_in_step({true}), plain);
  EXPECT_EQ(products_in_step({true, {.selective = true}}), plain);
}

}  // namespace
}  // namespace deepshard::testing

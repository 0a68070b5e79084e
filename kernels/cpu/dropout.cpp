#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_native.h>
#include <ATen/ops/bernoulli_ops.h>
#include <ATen/ops/empty.h>
#include <deepshard/kernels/cpu/dropout.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/torch_ext/backend_kernels.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/generators.h>

namespace deepshard::kernels::cpu {
namespace {

void draw_bernoulli(const at::Tensor& out, double probability, const at::Generator& generator) {
  with_row_kernels(out, [&]<class Element>(const auto& rows, Element) {
    auto* const values = static_cast<Element*>(out.mutable_data_ptr());
    with_twister(generator, [&](Twister& twister) {
      rows.bernoulli(twister, probability, 1, values, out.numel());
    });
  });
}

std::optional<at::Tensor> bernoulli_in_place(
    at::Tensor& out, double probability,
    std::optional<at::Generator> generator) {  // NOLINT(performance-unnecessary-value-param)
  constexpr int64_t kFewest = 1024;  // below, copying the generator's state would dominate
  if (!uses_fused_kernels() || !is_packed(out) || out.numel() < kFewest || generator ||
      !(probability >= 0 && probability <= 1) || !draws_as_libtorch())
    return std::nullopt;
  draw_bernoulli(out, probability, at::detail::getDefaultCPUGenerator());
  return out;
}

}  // namespace

bool draws_as_libtorch() {
  static const bool is_same = [] {
    const torch_ext::NoDispatchGuard no_dispatch;
    const std::array generators{at::detail::createCPUGenerator(1),
                                at::detail::createCPUGenerator(1)};
    const at::Tensor ours = at::empty({2000}, at::kFloat);
    at::Tensor theirs = at::empty({2000}, at::kFloat);
    draw_bernoulli(ours, 0.7, generators[0]);
    at::native::bernoulli_(theirs, 0.7, generators[1]);
    return ours.equal(theirs) &&
           torch_ext::state_of(generators[0]).equal(torch_ext::state_of(generators[1]));
  }();
  return is_same;
}

void with_twister(const at::Generator& generator, c10::function_ref<void(Twister&)> draw) {
  torch_ext::edit_twister(generator, [&](std::span<uint32_t> words, int64_t& used) {
    Twister twister{{}, used};
    std::ranges::copy(words, twister.words);
    draw(twister);
    std::ranges::copy(twister.words, words.begin());
    used = twister.used;
  });
}

void install_dropout() {
  torch_ext::override_on_cpu<at::_ops::bernoulli__float>(bernoulli_in_place);
}

}  // namespace deepshard::kernels::cpu

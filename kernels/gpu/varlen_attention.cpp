#include <ATen/autocast_mode.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/tensor.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/kernels/gpu/varlen_attention.h>
#include <torch/autograd.h>

namespace deepshard::kernels::gpu {
namespace {

using at::Tensor;

at::ScalarType attention_type(const Tensor& queries) {
  const c10::DeviceType where = queries.device().type();
  return at::autocast::is_autocast_enabled(where) ? at::autocast::get_autocast_dtype(where)
                                                  : queries.scalar_type();
}

bool uses_flash_attention(const Tensor& queries) {
  const at::Device where = queries.device();
  return attention_type(queries) != at::kFloat &&
         device::accelerator_of(where)->compute_capability(where.index()) >= 80;
}

/// LibTorch's own derivative of this operator leaves the window out.
struct EfficientAttention : torch::autograd::Function<EfficientAttention> {
  static constexpr int64_t kCausal = 1;

  static std::optional<int64_t> window_size(int64_t window) {
    return window > 0 ? std::optional(window) : std::nullopt;
  }

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& queries,
                        const Tensor& keys, const Tensor& values, const Tensor& starts,
                        int64_t longest, int64_t window, double scale) {
    const auto results = at::_efficient_attention_forward(
        queries, keys, values, {}, starts, starts, longest, longest, /*dropout_p=*/0, kCausal,
        /*compute_log_sumexp=*/true, scale, {}, window_size(window));
    context->save_for_backward({queries, keys, values, starts, std::get<0>(results),
                                std::get<1>(results), std::get<2>(results), std::get<3>(results)});
    context->saved_data["longest"] = longest;
    context->saved_data["window"] = window;
    context->saved_data["scale"] = scale;
    return std::get<0>(results);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const int64_t longest = context->saved_data["longest"].toInt();
    const auto [of_queries, of_keys, of_values, of_bias] = at::_efficient_attention_backward(
        gradients[0].contiguous(), saved[0], saved[1], saved[2], {}, saved[4], saved[3], saved[3],
        longest, longest, saved[5], /*dropout_p=*/0, saved[6], saved[7], kCausal,
        /*bias_requires_grad=*/false, context->saved_data["scale"].toDouble(), {},
        window_size(context->saved_data["window"].toInt()));
    return {of_queries, of_keys, of_values, {}, {}, {}, {}};
  }
};

}  // namespace

bool fits_varlen_attention(const cpu::Attention& call) {
  // Other kernels draw other masks, so with dropout the reference pass of `verify` takes these too.
  if (!cpu::uses_fused_kernels() && call.dropout == 0) return false;
  if (!has_accelerator_type(call.queries) || !call.causal || call.mask.defined() || call.cap > 0 ||
      (call.lengths.empty() && call.window == 0) || call.queries.numel() == 0)
    return false;
  const int64_t size = call.queries.size(3);
  if (size % 8 != 0) return false;
  // The memory-efficient kernel's two passes would draw different masks for packed examples. On
  // GPUs that are too old for FlashAttention, it has no bf16.
  if (!uses_flash_attention(call.queries))
    return call.dropout == 0 && attention_type(call.queries) != at::kBFloat16;
  // Some GPUs have too little shared memory for the backward pass of the sizes in between.
  return size <= 192 || (size == 256 && call.dropout == 0);
}

Tensor varlen_attention(const cpu::Attention& call) {
  const int64_t heads = call.queries.size(1);
  const std::vector<int64_t> lengths = call.lengths.empty()
                                           ? std::vector(call.queries.size(0), call.queries.size(2))
                                           : call.lengths.vec();
  std::vector<int64_t> offsets{0};
  for (const int64_t length : lengths) offsets.push_back(offsets.back() + length);
  const Tensor starts = device::move_to(at::tensor(offsets), call.queries.device(), at::kInt);
  const int64_t longest = std::ranges::max(lengths);
  const at::ScalarType type = attention_type(call.queries);
  const auto by_token = [&](const Tensor& t) { return t.transpose(1, 2).flatten(0, 1).to(type); };

  if (uses_flash_attention(call.queries)) {
    const auto side = [&](int64_t keys) {
      return call.window > 0 ? std::optional(keys) : std::nullopt;
    };
    return std::get<0>(at::_flash_attention_forward(
        by_token(call.queries), by_token(call.keys), by_token(call.values), starts, starts, longest,
        longest, call.dropout, /*is_causal=*/true, /*return_debug_mask=*/false, call.scale,
        side(call.window - 1), side(0)));
  }
  // This kernel has no grouped queries.
  const auto with_all_heads = [&](const Tensor& t) {
    return by_token(t)
        .unsqueeze(2)
        .expand({-1, -1, heads / t.size(1), -1})
        .flatten(1, 2)
        .contiguous()
        .unsqueeze(0);
  };
  return EfficientAttention::apply(with_all_heads(call.queries), with_all_heads(call.keys),
                                   with_all_heads(call.values), starts, longest, call.window,
                                   call.scale)
      .squeeze(0);
}

}  // namespace deepshard::kernels::gpu

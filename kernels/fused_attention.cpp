// LibTorch's fused CPU operator takes masks, so its kernels are overridden. It has no dropout, no
// window, no cap and no packed examples, so those go to an operator of deepshard's.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros.h>
#include <deepshard/kernels/cpu/attention_scores.h>
#include <deepshard/kernels/cpu/dropout.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/fused_attention.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/torch_ext/custom_operator.h>
#include <deepshard/torch_ext/reference_pass.h>
#include <torch/autograd.h>

namespace deepshard::kernels {
namespace {
namespace attention {

using at::Tensor;
using cpu::Attention;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

bool is_heads(const Tensor& t) {
  return cpu::fits_row_kernels(t) && t.dim() == 4 && t.numel() > 0 && t.stride(3) == 1 &&
         t.stride(2) >= t.size(3);
}

Tensor as_heads(const Tensor& t) { return is_heads(t) ? t : t.clone(at::MemoryFormat::Contiguous); }

/// Returns the call for LibTorch's arguments, if the kernel takes it.
std::optional<Attention> as_call(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const Optional& mask, double dropout, bool causal,
                                 std::optional<double> scale) {
  if (q.dim() != 4) return std::nullopt;
  Attention call{q, k, v, {}, {}, causal, 0, scale.value_or(1 / std::sqrt(q.size(3))), 0, dropout};
  if (!fits_fused_attention(call)) return std::nullopt;
  if (!mask || !mask->defined()) return call;
  const std::array scores{q.size(0), q.size(1), q.size(2), k.size(2)};
  if (!cpu::fits_row_kernels(*mask) || (mask->dim() != 2 && mask->dim() != 4) ||
      (mask->dtype() != q.dtype() && mask->scalar_type() != at::kFloat) ||
      mask->size(-1) != k.size(2) || mask->stride(-1) != 1 ||
      !at::is_expandable_to(mask->sizes(), scores))
    return std::nullopt;
  call.mask = mask->expand(scores);
  return call;
}

std::optional<std::tuple<Tensor, Tensor>> flash(const Tensor& q, const Tensor& k, const Tensor& v,
                                                double dropout, bool causal, const Optional& mask,
                                                std::optional<double> scale) {
  const auto call = dropout == 0 ? as_call(q, k, v, mask, 0, causal, scale) : std::nullopt;
  if (!call) return std::nullopt;
  const cpu::Attended out = cpu::attend(*call, true);
  return std::tuple(out.result, out.tops.add_(out.totals.log_()));
}

std::optional<Three> flash_backward(const Tensor& gradient, const Tensor& q, const Tensor& k,
                                    const Tensor& v, const Tensor& result, const Tensor& log_sums,
                                    double dropout, bool causal, const Optional& mask,
                                    std::optional<double> scale) {
  const auto call = dropout == 0 ? as_call(q, k, v, mask, 0, causal, scale) : std::nullopt;
  if (!call || !is_heads(result) || result.sizes() != q.sizes() || result.dtype() != q.dtype() ||
      gradient.sizes() != q.sizes() || gradient.dtype() != q.dtype() ||
      log_sums.scalar_type() != at::kFloat || log_sums.sizes() != q.sizes().slice(0, 3))
    return std::nullopt;
  return cpu::attention_gradients(*call, {result, log_sums, {}, {}}, as_heads(gradient));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> forward_kernel(const Tensor& q, const Tensor& k,
                                                          const Tensor& v, const Optional& mask,
                                                          at::IntArrayRef lengths, bool causal,
                                                          int64_t window, double scale, double cap,
                                                          double dropout) {
  const cpu::Attended out = cpu::attend(
      {q, k, v, mask.value_or(Tensor()), lengths, causal, window, scale, cap, dropout}, false);
  return {out.result, out.tops, out.totals, out.twisters};
}

Three backward_kernel(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Optional& mask, at::IntArrayRef lengths, bool causal, int64_t window,
                      double scale, double cap, double dropout, at::TensorList forward) {
  return cpu::attention_gradients({as_heads(q), as_heads(k), as_heads(v), mask.value_or(Tensor()),
                                   lengths, causal, window, scale, cap, dropout},
                                  {as_heads(forward[0]), forward[1], forward[2], forward[3]},
                                  as_heads(gradient));
}

/// Computes the call with LibTorch's operators, and with the dropout that `twisters` stand for.
Tensor plain(const Attention& call, const Tensor& twisters) {
  const int64_t heads = call.queries.size(1);
  const auto wide = [&](const Tensor& t) {
    return t.to(at::kFloat).repeat_interleave(heads / t.size(1), 1);
  };
  Tensor scores =
      soft_cap(wide(call.queries).matmul(wide(call.keys).transpose(2, 3)) * call.scale, call.cap);
  if (call.mask.defined()) scores = scores + call.mask;
  const Tensor seen = at::zeros(scores.sizes(), at::kBool);
  const Tensor kept = at::ones(scores.sizes(), at::kFloat);
  for (int64_t index = 0; const cpu::AttentionHead& head : cpu::AttentionHead::all_of(call)) {
    const auto part = [&](const Tensor& all) {
      return all[head.sample][head.head]
          .narrow(0, head.first_token, head.queries)
          .narrow(1, head.first_token, head.keys);
    };
    part(seen).fill_(true);
    if (call.dropout == 0) continue;
    cpu::Twister twister = static_cast<const cpu::Twister*>(twisters.const_data_ptr())[index++];
    const Tensor drawn = at::zeros({head.queries, head.keys}, at::kFloat);
    cpu::row_kernels().fp32.bernoulli(twister, 1 - call.dropout, 1, drawn.mutable_data_ptr<float>(),
                                      drawn.numel());
    part(kept).copy_(drawn / (1 - call.dropout));
  }
  if (call.causal) seen.tril_();
  if (call.window > 0) seen.triu_(1 - call.window);
  const Tensor weights = at::_safe_softmax(scores.masked_fill(seen.logical_not(), -INFINITY), -1);
  return (weights * kept).matmul(wide(call.values)).to(call.queries.dtype());
}

struct FusedAttention : torch::autograd::Function<FusedAttention> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& q, const Tensor& k,
                        const Tensor& v, const Attention& call) {
    static const torch_ext::CustomOperator<forward_kernel> op(
        "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, int[] lengths, "
        "bool causal, int window, float scale, float cap, float dropout_p) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        {.is_matmul = true, .is_random = true});
    const auto [result, tops, totals, twisters] =
        op(q, k, v, call.mask, call.lengths, call.causal, call.window, call.scale, call.cap,
           call.dropout);
    context->save_for_backward({q, k, v, call.mask, result, tops, totals, twisters});
    context->saved_data = {{"lengths", call.lengths}, {"causal", call.causal},
                           {"window", call.window},   {"scale", call.scale},
                           {"cap", call.cap},         {"dropout", call.dropout}};
    return result;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    static const torch_ext::CustomOperator<backward_kernel> op(
        "attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor? mask, "
        "int[] lengths, bool causal, int window, float scale, float cap, float dropout_p, "
        "Tensor[] forward) -> (Tensor, Tensor, Tensor)");
    const torch::autograd::variable_list saved = context->get_saved_variables();
    auto& settings = context->saved_data;
    const std::vector<int64_t> lengths = settings["lengths"].toIntVector();
    const auto call_on = [&](const std::vector<Tensor>& qkv) {
      return Attention{qkv[0],
                       qkv[1],
                       qkv[2],
                       saved[3],
                       lengths,
                       settings["causal"].toBool(),
                       settings["window"].toInt(),
                       settings["scale"].toDouble(),
                       settings["cap"].toDouble(),
                       settings["dropout"].toDouble()};
    };
    if (at::GradMode::is_enabled()) {
      const std::vector<Tensor> found = torch_ext::differentiable_gradients(
          [&](const auto& qkv) { return std::vector{plain(call_on(qkv), saved[7])}; },
          {saved[0], saved[1], saved[2]}, gradients);
      return {found[0], found[1], found[2], {}};
    }
    const Attention call = call_on(saved);
    const auto [of_q, of_k, of_v] =
        op(gradients[0], call.queries, call.keys, call.values, call.mask, call.lengths, call.causal,
           call.window, call.scale, call.cap, call.dropout, at::TensorList(saved).slice(4));
    return {of_q, of_k, of_v, {}};
  }
};

/// With dropout, LibTorch would compute and save all the scores.
Tensor attend_with_dropout(const Tensor& q, const Tensor& k, const Tensor& v, const Optional& mask,
                           double dropout, bool causal, std::optional<double> scale, bool grouped) {
  const bool has_mask = mask && mask->defined();
  if (dropout > 0 && cpu::uses_fused_kernels() && torch_ext::are_ordinary({q, k, v}) &&
      (!has_mask || (!causal && !mask->requires_grad() && torch_ext::are_ordinary({*mask}))) &&
      as_call(q, k, v, {}, dropout, causal, scale) && (grouped || k.size(1) == q.size(1))) {
    const Optional addend =
        has_mask && mask->scalar_type() == at::kBool
            ? at::zeros(mask->sizes(), q.options()).masked_fill_(~*mask, -INFINITY)
            : mask;
    if (const auto call = as_call(q, k, v, addend, dropout, causal, scale))
      return fused_attention(*call).contiguous();  // as LibTorch's result is
  }
  return at::native::scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale, grouped);
}

Tensor with_dropout(const Tensor& q, const Tensor& k, const Tensor& v, const Optional& mask,
                    double dropout, bool causal, std::optional<double> scale, bool grouped) {
  const auto layer = [&] {
    return attend_with_dropout(q, k, v, mask, dropout, causal, scale, grouped);
  };
  return dropout > 0 ? torch_ext::cross_checked(q, layer) : layer();
}

}  // namespace attention
}  // namespace

bool fits_fused_attention(const cpu::Attention& call) {
  constexpr int64_t kFewest = 16;  // queries, and elements in one: below, packing would dominate
  const at::Tensor& q = call.queries;
  const at::Tensor& k = call.keys;
  const MatrixLibrary library = torch_ext::current_cpu_options().matrix_library;
  if (!cpu::uses_fused_kernels() || library == MatrixLibrary::libtorch || !attention::is_heads(q) ||
      !attention::is_heads(k) || !attention::is_heads(call.values) || k.dtype() != q.dtype() ||
      call.values.dtype() != q.dtype() || k.sizes() != call.values.sizes() ||
      q.size(0) != k.size(0) || q.size(1) % k.size(1) != 0 || q.size(3) != k.size(3) ||
      std::min(q.size(2), q.size(3)) < kFewest || !(static_cast<float>(call.scale) > 0) ||
      !(call.dropout >= 0 && call.dropout < 1))
    return false;
  if (call.dropout > 0) return cpu::draws_as_libtorch();
  // LibTorch's fused operator multiplies bf16 with AMX, but would need all the scores for a cap,
  // and a square mask for a window.
  return library == MatrixLibrary::builtin || q.scalar_type() == at::kFloat ||
         !cpu::MatmulAbilities::here().amx || call.cap > 0 || call.window > 0;
}

at::Tensor fused_attention(const cpu::Attention& call) {
  return attention::FusedAttention::apply(call.queries, call.keys, call.values, call);
}

void install_attention() {
  torch_ext::override_forward_on_cpu<at::_ops::_scaled_dot_product_flash_attention_for_cpu,
                                     attention::flash>();
  torch_ext::override_on_cpu<at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward>(
      attention::flash_backward);
  torch_ext::override_composite_on_cpu<attention::with_dropout>("scaled_dot_product_attention");
}

}  // namespace deepshard::kernels

// Stand-ins for CUDA's two fused attention kernels, for examples of variable length. They have the
// kernels' rules for arguments, and their meaning of a window, but compute the full matrix.
#include <ATen/ATen.h>
#include <deepshard/tests/sim/backend.h>

namespace deepshard::testing::sim {
namespace {

using at::Tensor;

/// The operators' arguments differ between LibTorch's versions, so they are found by name.
class AttentionCall {
 public:
  AttentionCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : is_flash_(op.schema().name().find("flash") != std::string::npos) {
    const auto& arguments = op.schema().arguments();
    for (size_t i = arguments.size(); i-- > 0;)
      values_[arguments[i].name()] = torch::jit::pop(stack);
    const Tensor queries = tensor("query");
    TORCH_CHECK(queries.dim() == (is_flash_ ? 3 : 4) && queries.size(-1) % 8 == 0);
    for (const char* name : {"query", "key", "value"})
      TORCH_CHECK(tensor(name).stride(-1) == 1 && tensor(name).dtype() == queries.dtype());
    if (is_flash_) {
      TORCH_CHECK(queries.element_size() == 2 && values_.at("is_causal").toBool());
    } else {
      TORCH_CHECK(queries.sizes() == tensor("key").sizes() && dropout() == 0 &&
                  values_.at("custom_mask_type").toInt() == 1);
    }
  }

  void forward(torch::jit::Stack& stack) const {
    const Tensor weights = softmax();
    const Tensor kept = dropout() > 0 ? at::rand_like(weights).ge(dropout()) : none();
    const Tensor out = like("query", dropped(weights, kept).bmm(heads("value")));
    if (is_flash_) return torch::jit::push(stack, out, none(), kept, none(), none());
    torch::jit::push(stack, out, none(), none(), none(), longest(), longest());
  }

  void backward(torch::jit::Stack& stack) const {
    const Tensor weights = softmax();
    const Tensor kept = is_flash_ ? tensor("rng_state") : Tensor();
    const Tensor gradient = heads(is_flash_ ? "grad_out" : "grad_out_");
    const Tensor of_weights = dropped(gradient.bmm(heads("value").mT()), kept);
    const Tensor of_scores =
        weights * (of_weights - (of_weights * weights).sum(-1, true)) * scale();
    torch::jit::push(stack, like("query", of_scores.bmm(heads("key"))),
                     like("key", of_scores.mT().bmm(heads("query"))),
                     like("value", dropped(weights, kept).mT().bmm(gradient)));
    if (!is_flash_) stack.emplace_back(Tensor());
  }

 private:
  Tensor tensor(const char* name) const { return values_.at(name).toTensor(); }
  Tensor none() const { return tensor("query").new_empty({0}); }
  double dropout() const { return values_.at("dropout_p").toDouble(); }
  double scale() const { return values_.at("scale").toDouble(); }
  int64_t longest() const { return values_.at(is_flash_ ? "max_q" : "max_seqlen_q").toInt(); }

  Tensor dropped(const Tensor& weights, const Tensor& kept) const {
    return dropout() > 0 ? weights * kept / (1 - dropout()) : weights;
  }

  /// Returns [query heads, tokens, size].
  Tensor heads(const char* name) const {
    const Tensor t = tensor(name).flatten(0, -3).to(at::kFloat).transpose(0, 1);
    return t.unsqueeze(1).expand({-1, tensor("query").size(-2) / t.size(0), -1, -1}).flatten(0, 1);
  }

  Tensor like(const char* name, const Tensor& by_head) const {
    const Tensor model = tensor(name);
    return by_head.unflatten(0, {model.size(-2), -1})
        .sum(1)
        .transpose(0, 1)
        .to(model.dtype())
        .reshape(model.sizes())
        .clone(at::MemoryFormat::Contiguous);
  }

  Tensor softmax() const {
    const Tensor starts = tensor(is_flash_ ? "cum_seq_q" : "cu_seqlens_q");
    TORCH_CHECK(starts.scalar_type() == at::kInt && !starts.is_cpu());
    const Tensor places = at::arange(tensor("query").size(-3), starts.options());
    const Tensor examples = places.unsqueeze(1).ge(starts).sum(1);
    const Tensor back = places.unsqueeze(1) - places;
    const c10::IValue& window = values_.at(is_flash_ ? "window_size_left" : "window_size");
    const int64_t reach = window.isNone() ? longest() : window.toInt() + (is_flash_ ? 1 : 0);
    const Tensor hidden = examples.unsqueeze(1).ne(examples) | back.lt(0) | back.ge(reach);
    return (heads("query").bmm(heads("key").mT()) * scale())
        .masked_fill(hidden, -INFINITY)
        .softmax(-1);
  }

  bool is_flash_;
  std::map<std::string, c10::IValue> values_;
};

void run_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const AttentionCall call(op, *stack);
  op.schema().name().ends_with("forward") ? call.forward(*stack) : call.backward(*stack);
}

}  // namespace

void install_attention(torch::Library& library) {
  for (const char* name : {"_flash_attention_forward", "_flash_attention_backward",
                           "_efficient_attention_forward", "_efficient_attention_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_attention>());
}

}  // namespace deepshard::testing::sim

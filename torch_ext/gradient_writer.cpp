#include <ATen/ops/cat.h>
#include <ATen/ops/mm.h>
#include <deepshard/torch_ext/gradient_writer.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace deepshard::torch_ext {
namespace {

namespace ag = torch::autograd;

void add_product(const at::Tensor& a, const at::Tensor& b, GradientSink::Slot slot) {
  if (slot.blank) {
    at::mm_out(slot.tensor, a, b);
  } else {
    slot.tensor.addmm_(a, b);
  }
}

/// This is for the left or right operand of a matmul.
EdgeGradient matmul_gradient(const ag::SavedVariable& other_operand, bool left, bool transposed) {
  if (saved_tensor_backend().has_foreign_hooks(other_operand)) return {};
  return [&other_operand, left, transposed](const at::Tensor& gradient, GradientWriter& to,
                                            bool more_follow) {
    const at::Tensor other = other_operand.unpack().t();
    const at::Tensor& a = left ? gradient : other;
    const at::Tensor& b = left ? other : gradient;
    if (transposed) {
      to.add_matmul(b.t(), a.t(), more_follow);
    } else {
      to.add_matmul(a, b, more_follow);
    }
  };
}

EdgeGradient embedding_gradient(const ag::SavedVariable& indices, int64_t padding) {
  if (saved_tensor_backend().has_foreign_hooks(indices)) return {};
  return [&indices, padding](const at::Tensor& gradient, GradientWriter& to, bool /*more_follow*/) {
    const GradientSink::Slot slot = to.open();
    const at::Tensor rows = indices.unpack().reshape(-1);
    at::Tensor terms = gradient.reshape({rows.numel(), slot.tensor.size(1)});
    if (padding >= 0) terms = terms.masked_fill(rows.eq(padding).unsqueeze(1), 0);
    if (slot.blank) slot.tensor.zero_();
    slot.tensor.index_add_(0, rows, terms);
  };
}

}  // namespace

GradientSink::Slot GradientWriter::open() {
  flush();
  return sink_.open(param_);
}

void GradientWriter::add(const at::Tensor& gradient) {
  const GradientSink::Slot slot = open();
  if (!slot.blank) {
    slot.tensor.add_(gradient);
  } else if (gradient.layout() == at::kStrided) {
    slot.tensor.copy_(gradient);
  } else {
    slot.tensor.zero_().add_(gradient);
  }
}

void GradientWriter::add_matmul(const at::Tensor& a, const at::Tensor& b, bool more_follow) {
  constexpr int64_t kShallow = 64;
  constexpr int64_t kDeepEnough = 256;
  if (a.layout() != at::kStrided || b.layout() != at::kStrided) return add(a.mm(b));
  const bool is_small = a.numel() + b.numel() < a.size(0) * b.size(1) / 4;
  if (b.size(0) > kShallow || !is_small || (!more_follow && lefts_.empty()))
    return add_product(a, b, open());
  // They are copied, because the rest of the pass may edit them.
  lefts_.push_back(a.t().clone(at::MemoryFormat::Contiguous));
  rights_.push_back(b.clone(at::MemoryFormat::Contiguous));
  depth_ += b.size(0);
  if (depth_ >= kDeepEnough) flush();
}

void GradientWriter::flush() {
  if (lefts_.empty()) return;
  depth_ = 0;
  add_product(at::cat(std::exchange(lefts_, {})).t(), at::cat(std::exchange(rights_, {})),
              sink_.open(param_));
}

EdgeGradient in_place_gradient(ag::Node& node, size_t edge, bool transposed,
                               const at::Tensor& param) {
  if (const auto* mm = dynamic_cast<ag::generated::MmBackward0*>(&node)) {
    return matmul_gradient(edge == 0 ? mm->mat2_ : mm->self_, edge == 0, transposed);
  }
  if (const auto* addmm = dynamic_cast<ag::generated::AddmmBackward0*>(&node)) {
    if (edge == 0 || !addmm->alpha.equal(1)) return {};
    return matmul_gradient(edge == 1 ? addmm->mat2_ : addmm->mat1_, edge == 1, transposed);
  }
  if (const auto* embedding = dynamic_cast<ag::generated::EmbeddingBackward0*>(&node)) {
    // Rows added one at a time to a 16-bit total would lose more than LibTorch's dense sum does.
    if (transposed || embedding->scale_grad_by_freq || param.element_size() < 4) return {};
    // A GPU's index_add_ sums in no fixed order, unlike LibTorch's dense gradient.
    if (!param.is_cpu() && !embedding->sparse) return {};
    return embedding_gradient(embedding->indices_, embedding->padding_idx.expect_int());
  }
  return {};
}

}  // namespace deepshard::torch_ext

// For a new back end, LibTorch itself works out most results' shapes, and then calls the operator's
// `out` form. So the dry device needs a rule only for the other operators.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/dry_device.h>
#include <torch/library.h>

#include <deque>

namespace deepshard::torch_ext::dry {
namespace {

using at::Tensor;
using Arguments = std::span<const c10::IValue>;

Tensor like(const c10::IValue& model) {
  return at::empty(model.toTensor().sizes(), model.toTensor().options());
}

void resize_to(const Tensor& tensor, at::IntArrayRef sizes) {
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t bytes = tensor.nbytes() + tensor.storage_offset() * tensor.itemsize();
  if (bytes <= tensor.storage().nbytes()) return;
  tensor.storage().set_data_ptr_noswap(c10::GetAllocator(c10::kPrivateUse1)->allocate(bytes));
  tensor.storage().set_nbytes(bytes);
}

at::DimVector broadcast_shape(Arguments in) {
  at::DimVector shape;
  for (const c10::IValue& value : in) {
    if (value.isTensor()) shape = at::infer_size_dimvector(shape, value.toTensor().sizes());
  }
  return shape;
}

/// Returns the first results of an operator that has no `out` form. The others are placeholders.
std::vector<Tensor> results_of(const std::string& name, Arguments in) {
  const Tensor& first = in[0].toTensor();
  const auto shaped = [&](at::IntArrayRef sizes) { return at::empty(sizes, first.options()); };
  if (name.ends_with("attention_forward") || name == "aten::native_dropout_backward" ||
      name == "aten::native_layer_norm" || name == "aten::roll")
    return {like(in[0])};
  if (name.ends_with("attention_backward")) return {like(in[1]), like(in[2]), like(in[3])};
  if (name == "aten::native_dropout") return {like(in[0]), at::empty_like(first, at::kBool)};
  if (name == "aten::native_layer_norm_backward") return {like(in[1]), like(in[5]), like(in[6])};
  if (name == "aten::embedding_dense_backward") return {shaped({in[2].toInt(), first.size(-1)})};
  if (name == "aten::where") return {at::empty(broadcast_shape(in), in[1].toTensor().options())};
  if (name == "aten::nll_loss_forward") return {shaped({}), shaped({})};
  if (name == "aten::_scaled_mm")
    return {at::empty({first.size(0), in[1].toTensor().size(1)},
                      first.options().dtype(in[6].toScalarType()))};
  if (name == "aten::index_select") {
    at::DimVector sizes(first.sizes());
    sizes[in[1].toInt()] = in[2].toTensor().numel();
    return {shaped(sizes)};
  }
  fail("a dry run does not know the operator {}", name);
}

OperatorCost matmul_cost(const std::string& name, Arguments in) {
  const auto cost = [&](size_t left, int64_t length, double passes) {
    const Tensor& operand = in[left].toTensor();
    return OperatorCost{
        2 * passes * static_cast<double>(operand.numel()) * static_cast<double>(length),
        operand.scalar_type()};
  };
  if (name == "aten::mm" || name == "aten::bmm" || name == "aten::_scaled_mm")
    return cost(0, in[1].toTensor().size(-1), 1);
  if (name.starts_with("aten::addmm")) return cost(1, in[2].toTensor().size(-1), 1);
  // A causal mask saves half of these operations, but attention is half as efficient as a matmul.
  if (name == "aten::_flash_attention_forward") return cost(0, in[5].toInt(), 2);
  if (name == "aten::_flash_attention_backward") return cost(1, in[8].toInt(), 5);
  if (name == "aten::_efficient_attention_forward") return cost(0, in[6].toInt(), 2);
  if (name == "aten::_efficient_attention_backward") return cost(1, in[8].toInt(), 5);
  return {};
}

double bytes_of(Arguments values) {
  double bytes = 0;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined())
      bytes += static_cast<double>(value.toTensor().nbytes());
  }
  return bytes;
}

void run_dry(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const torch::jit::Stack in = torch::jit::pop(*stack, schema.arguments().size());
  torch::jit::Stack out;
  for (size_t i = 0; i < in.size(); ++i) {
    const c10::AliasInfo* const alias = schema.arguments()[i].alias_info();
    if (alias == nullptr || !alias->isWrite()) continue;
    // Some pointwise operators leave the result's shape to the back end.
    if (schema.arguments()[i].is_out() && in[i].toTensor().sizes().equals({0}))
      resize_to(in[i].toTensor(), broadcast_shape(std::span(in).first(i)));
    out.push_back(in[i]);
  }
  OperatorCost cost = matmul_cost(name, in);
  // A lookup touches only the rows that it returns.
  const bool is_lookup = name == "aten::index_select" || name == "aten::gather";
  if (cost.flops == 0 && !is_lookup) cost.bytes = bytes_of(in);
  if (out.empty()) {
    std::ranges::copy(results_of(name, in), std::back_inserter(out));
    if (cost.flops == 0) cost.bytes += bytes_of(out);
  }
  charge(cost);
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    if (i < out.size()) {
      stack->push_back(out[i]);
    } else if (schema.returns()[i].type()->kind() != c10::TypeKind::TensorType) {
      stack->emplace_back(int64_t{0});
    } else {
      stack->emplace_back(at::empty({0}, in[0].toTensor().options()));
    }
  }
}

/// Otherwise LibTorch would compute the full attention matrix, which a GPU does not.
Tensor fused_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const std::optional<Tensor>& /*mask*/, double dropout, bool is_causal,
                       std::optional<double> scale, bool /*enable_gqa*/) {
  return std::get<0>(at::_flash_attention_forward(queries.transpose(1, 2), keys.transpose(1, 2),
                                                  values.transpose(1, 2), {}, {}, queries.size(2),
                                                  keys.size(2), dropout, is_causal, false, scale))
      .transpose(1, 2);
}

}  // namespace

void register_operators() {
  using Type = std::optional<at::ScalarType>;
  using Layout = std::optional<at::Layout>;
  using Where = std::optional<at::Device>;
  using Format = std::optional<at::MemoryFormat>;
  static constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
  const auto library = [](const char* space, c10::DispatchKey key) -> torch::Library& {
    static auto* const all = new std::deque<torch::Library>;
    return all->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  const auto dry = [] { return torch::CppFunction::makeFromBoxedFunction<&run_dry>(); };
  library("_", c10::DispatchKey::PrivateUse1).fallback(dry());
  library("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("scaled_dot_product_attention", TORCH_FN(fused_attention));
  torch::Library& m = library("aten", c10::DispatchKey::PrivateUse1);
  m.impl("native_layer_norm", dry());
  m.impl("empty.memory_format",
         [](at::IntArrayRef sizes, Type type, Layout, Where, std::optional<bool>, Format format) {
           return Tensor(at::detail::empty_generic(sizes, c10::GetAllocator(c10::kPrivateUse1),
                                                   kKeys, c10::dtype_or_default(type), format));
         });
  m.impl("empty_strided", [](at::IntArrayRef sizes, at::IntArrayRef strides, Type type, Layout,
                             Where, std::optional<bool>) {
    return Tensor(at::detail::empty_strided_generic(
        sizes, strides, c10::GetAllocator(c10::kPrivateUse1), kKeys, c10::dtype_or_default(type)));
  });
  m.impl("resize_", [](const Tensor& self, at::IntArrayRef sizes, Format) -> const Tensor& {
    resize_to(self, sizes);
    return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as its schema demands
  });
  m.impl("arange.start_out",
         [](const at::Scalar& begin, const at::Scalar& end, const at::Scalar& step,
            Tensor& out) -> Tensor& {
           resize_to(out, {static_cast<int64_t>(
                              std::ceil((end.toDouble() - begin.toDouble()) / step.toDouble()))});
           return out;
         });
  m.impl("set_.source_Storage_storage_offset",
         [](Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
            at::IntArrayRef strides) -> Tensor& {
           self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
           self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
           return self;
         });
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("_copy_from", [](const Tensor& from, const Tensor& to, bool) {
    charge({.bytes = static_cast<double>(from.nbytes() + to.nbytes())});
    return to.is_cpu() ? to.zero_() : to;
  });
  m.impl("_local_scalar_dense", [](const Tensor&) { return at::Scalar(0); });
  m.impl("logsumexp",
         [](const Tensor& self, at::IntArrayRef dims, bool keep) { return self.sum(dims, keep); });
  m.impl("equal", [](const Tensor&, const Tensor&) { return true; });
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
}

}  // namespace deepshard::torch_ext::dry

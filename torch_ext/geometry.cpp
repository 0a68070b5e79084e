#include <ATen/core/grad_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/storages.h>

namespace deepshard::torch_ext {
namespace {

at::Tensor view_of_storage(const c10::Storage& source, at::ScalarType type, at::IntArrayRef sizes,
                           at::IntArrayRef strides, int64_t offset) {
  at::Tensor view = at::empty({0}, at::device(source.device()).dtype(type));
  view.unsafeGetTensorImpl()->set_storage_keep_dtype(source);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return view;
}

at::Tensor fingerprint_with_operators(const at::Tensor& bytes) {
  const int64_t step = std::max(int64_t{8} << 20, bytes.numel() / 16);  // bounds the temporaries
  constexpr int64_t kOdd = 0x2545F4914F6CDD1D;
  const at::TensorOptions words = bytes.options().dtype(at::kLong);
  const at::Tensor total = at::scalar_tensor(bytes.numel(), words);
  for (int64_t at = 0; at < bytes.numel(); at += step) {
    const at::Tensor piece = bytes.slice(0, at, at + step);
    const at::Tensor x = at::zeros({(piece.numel() + 7) / 8}, words);
    x.view(at::kByte).slice(0, 0, piece.numel()).copy_(piece);
    x.add_(at::arange(at, at + x.numel(), words), kOdd);
    for (int round = 0; round < 3; ++round) x.bitwise_xor_(x.bitwise_right_shift(31)).mul_(kOdd);
    total.add_(x.sum());
  }
  return total;
}

}  // namespace

bool has_plain_storage(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.is_meta() && !tensor._is_zerotensor();
}

Geometry::Geometry(const at::Tensor& tensor)
    : sizes(tensor.sizes().vec()),
      strides(tensor.strides().vec()),
      offset(tensor.storage_offset()),
      type(tensor.scalar_type()),
      conjugate(tensor.is_conj()),
      negative(tensor.is_neg()) {}

at::Tensor Geometry::over(const at::Tensor& bytes) const {
  at::Tensor view = view_of_storage(bytes.storage(), type, sizes, strides, offset);
  view._set_conj(conjugate);
  view._set_neg(negative);
  return view;
}

Location::Location(const at::Tensor& tensor) : tensor_(tensor.getIntrusivePtr()) {
  if (has_plain_storage(tensor)) view_ = View{weak_storage(tensor), Geometry(tensor)};
}

bool Location::holds(const at::Tensor& tensor) const {
  if (!view_) return tensor_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  return has_plain_storage(tensor) &&
         view_->storage._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl() &&
         view_->geometry == Geometry(tensor);
}

at::Tensor Location::origin() const {
  auto alive = tensor_.lock();
  return alive ? at::Tensor(std::move(alive)) : at::Tensor();
}

at::Tensor storage_bytes(const at::Tensor& tensor) { return storage_bytes(tensor.storage()); }

at::Tensor storage_bytes(const c10::Storage& storage) {
  return view_of_storage(storage, at::kByte, {static_cast<int64_t>(storage.nbytes())}, {1}, 0);
}

at::Tensor with_owner(const at::Tensor& bytes, std::shared_ptr<const void> owner) {
  return at::for_blob(bytes.data_ptr(), bytes.sizes())
      .deleter([bytes, owner = std::move(owner)](void*) {})
      .options(bytes.options())
      .target_device(bytes.device())
      .make_tensor();
}

at::Tensor detached_alias(const at::Tensor& tensor, bool requires_grad, bool leaf) {
  at::Tensor alias = tensor.variable_data();
  if (!requires_grad) return alias;
  alias.set_requires_grad(true);
  if (leaf || !has_plain_storage(alias)) return alias;
  const at::AutoGradMode recording(true);
  at::Tensor result = at::_unsafe_view(alias, alias.sizes());
  // The view may have chosen other strides for dimensions of one element.
  result.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
  return result;
}

uint64_t fingerprint(const at::Tensor& bytes) {
  if (!bytes.is_cpu()) return fingerprint_with_operators(bytes).item<int64_t>();
  return std::hash<std::string_view>{}(
      {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

at::Tensor fingerprint_on_device(const at::Tensor& bytes) {
  return bytes.is_cpu() ? at::scalar_tensor(static_cast<int64_t>(fingerprint(bytes)), at::kLong)
                        : fingerprint_with_operators(bytes);
}

uint64_t sampled_hash(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !has_plain_storage(tensor) || is_sharded(tensor)) return 0;
  const int64_t count = std::min<int64_t>(64, tensor.numel());
  const auto* const bytes = static_cast<const char*>(tensor.const_data_ptr());
  const auto size = static_cast<size_t>(tensor.element_size());
  uint64_t digest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t gap = tensor.numel() / count;
    int64_t index = i * gap + static_cast<int64_t>(mix(0, i) % gap);
    int64_t offset = 0;
    for (int64_t d = tensor.dim(); d-- > 0; index /= tensor.size(d))
      offset += index % tensor.size(d) * tensor.stride(d);
    digest = mix(digest, std::hash<std::string_view>{}({bytes + offset * size, size}));
  }
  return digest;
}

at::Tensor element_bytes(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().resolve_conj().resolve_neg().contiguous();
  return storage_bytes(dense).narrow(
      0, dense.numel() == 0 ? 0 : dense.storage_offset() * dense.element_size(),
      static_cast<int64_t>(dense.nbytes()));
}

}  // namespace deepshard::torch_ext

#include <ATen/ops/empty.h>
#include <c10/util/strides.h>
#include <deepshard/common/host_language.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/storages.h>

namespace deepshard::torch_ext {
namespace {

// Not every supported LibTorch can read or clear this flag. An explicit instantiation may name a
// private member, and so hand it out.
bool& refuses_access(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* Flag>
struct AccessFlag {
  friend bool& refuses_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct AccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

void rebind_storage(const c10::Storage& storage, const at::Tensor& memory) {
  c10::StorageImpl& target = *storage.unsafeGetStorageImpl();
  void* const address = memory.mutable_data_ptr();
  refuses_access(target) = false;
  target.set_data_ptr_noswap({address, new at::Tensor(memory),
                              [](void* held) { delete static_cast<at::Tensor*>(held); },
                              memory.device()});
  target.set_nbytes(memory.nbytes());
}

void rebind_storage_permanently(const c10::Storage& storage, const at::Tensor& memory) {
  rebind_storage(storage, memory);
  storage.unsafeGetStorageImpl()->get_extra_meta().custom_data_ptr_error_msg_.reset();
}

void free_storage(const c10::Storage& storage, const std::string& why) {
  c10::StorageImpl& target = *storage.unsafeGetStorageImpl();
  target.set_data_ptr_noswap({nullptr, storage.device()});
  target.release_data_and_set_meta_custom_data_ptr_error_msg_(with_api_names(why));
}

bool is_freed(const at::Tensor& tensor) {
  return has_plain_storage(tensor) && refuses_access(*tensor.storage().unsafeGetStorageImpl());
}

bool is_sharded(const at::Tensor& tensor) {
  return has_plain_storage(tensor) && tensor.storage()
                                          .unsafeGetStorageImpl()
                                          ->get_extra_meta()
                                          .custom_data_ptr_error_msg_.has_value();
}

bool shares_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() &&
         a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

at::Tensor unallocated_like(const at::Tensor& like, at::TensorOptions options) {
  at::Tensor unallocated = at::empty({0}, like.options().merge_in(options));
  unallocated.storage().set_nbytes(like.numel() * unallocated.element_size());
  // A dense order, such as channels-last, is kept: it decides which kernels run.
  const auto row_major = c10::contiguous_strides(like.sizes());
  unallocated.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(),
      like.is_non_overlapping_and_dense() ? like.strides() : at::IntArrayRef(row_major));
  return unallocated;
}

bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tensor.nbytes() == tensor.storage().nbytes() && !tensor.is_neg();
}

}  // namespace deepshard::torch_ext

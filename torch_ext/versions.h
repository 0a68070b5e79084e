#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::torch_ext {

/// Tells autograd of a write through raw memory, so that it refuses graphs that saved the tensor.
inline void mark_written(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

/// Whether a view or a detached alias of the tensor exists, other than its own base.
inline bool has_tracked_alias(const at::Tensor& tensor) {
  return !tensor.is_view() && !tensor.unsafeGetTensorImpl()->version_counter().unique();
}

/// Remembers a tensor's count of in-place edits, without keeping its memory.
class VersionStamp {
 public:
  VersionStamp() = default;
  explicit VersionStamp(const at::Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
        version_(counter_.enabled() ? counter_.current_version() : 0) {}

  bool edited() const { return counter_.enabled() && counter_.current_version() != version_; }

 private:
  mutable c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  uint32_t version_ = 0;
};

}  // namespace deepshard::torch_ext

#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace deepshard::device {

/// While one lives, what autograd saves on this thread is handed to `pack`. Autograd keeps the
/// function that `pack` returns for as long as it would have kept the tensor, and calls it to get
/// the tensor back. It no longer checks that tensor for in-place edits.
class SavedTensorScope {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorScope(Pack pack);
  ~SavedTensorScope();
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;

 private:
  Pack pack_;
  const Pack* outer_;
};

}  // namespace deepshard::device

#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/torch_ext/versions.h>

#include <memory>
#include <vector>

namespace deepshard::activation {

/// Lists the tensors that autograd has saved in one region, in order. Autograd's graph owns them.
class SavedTensors {
 public:
  struct Saved {
    torch_ext::VersionStamp stamp;
    at::ScalarType type;
    int64_t elements;
    at::Tensor tensor;  ///< undefined while it is dropped
  };

  std::shared_ptr<Saved> add(const at::Tensor& tensor);
  const std::vector<std::weak_ptr<Saved>>& all() const { return all_; }
  size_t size() const { return all_.size(); }
  bool empty() const { return all_.empty(); }

  void drop();
  /// Whether a recomputation has saved tensors of the same types and sizes.
  bool match(const std::vector<at::Tensor>& values) const;
  void refill(std::vector<at::Tensor> values);

  // A retained graph would end up holding every activation, so the tensors that one node has used
  // are dropped again when the next node asks for one.
  void begin_use(const void* node);
  void drop_after_use(const std::shared_ptr<Saved>& saved) { used_.push_back(saved); }

 private:
  std::vector<std::weak_ptr<Saved>> all_;
  std::vector<std::weak_ptr<Saved>> used_;
  const void* user_ = nullptr;
};

}  // namespace deepshard::activation

#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/comm/mesh.h>
#include <deepshard/common/range.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/operator_call.h>
#include <deepshard/zero/params/layout.h>

#include <functional>
#include <optional>
#include <unordered_map>

namespace deepshard::zero {

/// The initial values of a contiguous tensor, of which any range can be made alone. At stage 3,
/// each rank then makes only its shard.
struct DeferredValues {
  uint64_t identity;  ///< the same on two ranks only if their values are
  /// Writes that range of the elements to `out`, a flat CPU tensor of the tensor's type.
  std::function<void(const at::Tensor& out, Range)> write;
};

/// Collective over the pipeline's `stage`. Returns this rank's chunk of a bucket whose `elements`
/// have the values, on the CPU. Two ranks make each chunk, far enough apart to be on different
/// hosts. If they disagree, as they do when the hosts' files differ, all ranks get rank 0's values.
at::Tensor make_shard(const DeferredValues& values, Range elements, at::ScalarType type,
                      const BucketLayout& layout, const ZeroGroups& ranks, const Group& stage);

/// Holds the tensors whose values have not been made yet. Their storages have no memory.
class DeferredTensors {
 public:
  /// The tensor must fill its storage.
  void add(const at::Tensor& tensor, DeferredValues values);
  /// Returns null unless the tensor is all of a deferred storage, in its order.
  const DeferredValues* find(const at::Tensor& tensor) const;
  void erase(const at::Tensor& tensor);

  /// If the call converts a deferred tensor to another type or device, runs it so that its result
  /// is deferred too. Returns whether it did.
  bool run_conversion(torch_ext::OperatorCall& call);

  /// Makes all values of the tensor's storage, if it is deferred. Returns whether it was.
  bool materialize(const at::Tensor& tensor);
  void materialize_all();

 private:
  struct Entry {
    torch_ext::WeakStorage storage;
    at::ScalarType type;
    DeferredValues values;
  };

  static void materialize(const Entry& entry);

  std::unordered_map<torch_ext::StorageId, Entry> entries_;
};

}  // namespace deepshard::zero

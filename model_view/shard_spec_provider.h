#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/common/api.h>
#include <deepshard/model_view/shard_spec.h>

#include <string>

namespace deepshard {

namespace parallel {
struct Router;
}

/// The interface of a module that holds only a shard of some of its tensors. Its other tensors are
/// replicated: they are equal on every rank of the tensor-parallel group.
class DEEPSHARD_API ShardSpecProvider {
 public:
  virtual ~ShardSpecProvider() = default;
  virtual const Group& group() const = 0;
  virtual bool is_split(const std::string& name) const = 0;
  virtual const ShardSpec& split_shape(const std::string& name) const = 0;
  /// A module that holds experts returns their router. Its group is then the expert group.
  virtual std::shared_ptr<parallel::Router> router() const = 0;
};

}  // namespace deepshard

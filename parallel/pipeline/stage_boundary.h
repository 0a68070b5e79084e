#pragma once

#include <ATen/core/List.h>
#include <deepshard/parallel/pipeline/calls.h>
#include <deepshard/parallel/pipeline/p2p_channel.h>
#include <deepshard/torch_ext/versions.h>

#include <map>

namespace deepshard::pipeline {

/// Joins one micro-batch's autograd graph on this stage to the stages before and after it. Maps are
/// by the other stage.
class StageBoundary {
 public:
  /// Every received tensor that needs a gradient leads to `source`, which is a leaf.
  explicit StageBoundary(at::Tensor source) : source_(std::move(source)) {}

  /// The values, which may be edited in place.
  Values enter(int from, const Message& message);
  /// Copies the values, and keeps only their graph. Throws Error if the next stages could not
  /// compute what one process would. `held` are the stage's weights and buffers.
  std::map<int, Message> leave(const std::map<int, Values>& values, const Values& held,
                               at::Device where);

  /// A scalar whose backward gives those that left these gradients. Undefined if there is none.
  at::Tensor root(const std::map<int, Message>& gradients);
  /// After that backward, the gradients of those that entered.
  std::map<int, Message> take_gradients();

 private:
  using Slot = c10::List<at::Tensor>;  // holds a gradient; copies share it
  struct Exit {
    at::Tensor handle;
    Slot slot;
  };

  at::Tensor source_;
  std::map<int, std::vector<Slot>> entries_;
  std::map<int, std::vector<Exit>> exits_;
  std::vector<std::pair<at::Tensor, torch_ext::VersionStamp>> aliased_;
  /// Until the forward pass ends, how many tensors that need a gradient have entered.
  std::shared_ptr<int> open_inlets_ = std::make_shared<int>();
};

}  // namespace deepshard::pipeline

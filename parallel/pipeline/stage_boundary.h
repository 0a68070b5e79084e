#pragma once

#include <ATen/core/List.h>
#include <deepshard/parallel/pipeline/calls.h>
#include <deepshard/parallel/pipeline/p2p_channel.h>
#include <deepshard/torch_ext/versions.h>

#include <map>

namespace deepshard::pipeline {

/// Joins one micro-batch's autograd graph on this stage to the stages before and after it. Maps are
/// keyed by the other stage.
class StageBoundary {
 public:
  /// Every received tensor that needs a gradient leads to `source`, which is a leaf.
  explicit StageBoundary(at::Tensor source) : source_(std::move(source)) {}

  /// Returns the tensors of a received message, which may be modified in place.
  Values enter(int from, const Message& message);
  /// Copies the outgoing values into messages, and keeps only their graph. Throws Error if the
  /// later stages could not compute what one process would. `stage_tensors` are the stage's
  /// parameters and buffers.
  std::map<int, Message> leave(const std::map<int, Values>& values, const Values& stage_tensors,
                               at::Device where);

  /// Returns a scalar whose backward passes `gradients` to the tensors that left the stage. It is
  /// undefined if there are no gradients.
  at::Tensor root(const std::map<int, Message>& gradients);
  /// Returns the gradients of the tensors that entered the stage. Call it after backward from
  /// `root`.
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
  /// Counts the entered tensors that need a gradient, until the forward pass ends.
  std::shared_ptr<int> open_inputs_ = std::make_shared<int>();
};

}  // namespace deepshard::pipeline

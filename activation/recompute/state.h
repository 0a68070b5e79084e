#pragma once

#include <deepshard/activation/replayed_state.h>
#include <deepshard/model_view/model_view.h>

#include <mutex>
#include <span>
#include <vector>

namespace deepshard::activation {

/// Takes a snapshot of this thread's ReplayedState objects, and of the train/eval modes of some
/// modules and their descendants.
class RecomputeState {
 public:
  using Modes = std::shared_ptr<const TrainModes>;

  explicit RecomputeState(std::vector<Modes> modes);

  /// Runs `work` with the snapshot applied, and then restores the current states and modes.
  void run_with(const std::function<void()>& work) const;
  RecomputeState without_first_modes() const;

 private:
  struct State {
    std::weak_ptr<const ReplayedState::Snapshot> source;
    ReplayedState::Restore restore;
  };

  RecomputeState present() const;
  void apply(bool with_modes) const;

  std::vector<Modes> modes_;
  std::vector<State> states_;
};

/// The whole model's modes at the first region of a forward pass. Its regions share them, because a
/// look at every module for every layer would be quadratic in the model's depth.
class PassModes {
 public:
  explicit PassModes(RecomputeState::Modes modes) : snapshot_(std::move(modes)) {}

  const RecomputeState::Modes& snapshot() const { return snapshot_; }

  /// Whether the model had these modes at the first call in the running backward pass. If so, it
  /// gets them again when that pass ends, whatever the recomputations have done to them.
  bool are_unchanged();

 private:
  RecomputeState::Modes snapshot_;
  std::mutex mutex_;
  int backward_id_ = -1;
  bool are_unchanged_ = false;
};

}  // namespace deepshard::activation

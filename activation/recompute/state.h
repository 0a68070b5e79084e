#pragma once

#include <deepshard/activation/replayed_state.h>
#include <deepshard/model_view/model_view.h>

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

}  // namespace deepshard::activation

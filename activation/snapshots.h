#pragma once

#include <deepshard/activation/replayed_state.h>
#include <torch/nn/module.h>

#include <span>
#include <vector>

namespace deepshard::activation {

/// This thread's registered states, and the train/eval modes of some modules and their descendants.
class Snapshots {
 public:
  /// The roots must outlive it.
  explicit Snapshots(std::span<torch::nn::Module* const> roots);

  /// Runs `work` with those, then puts the present ones back.
  void revisit(const std::function<void()>& work) const;

 private:
  struct Mode {
    std::shared_ptr<torch::nn::Module> module;
    bool training;
  };
  struct State {
    std::weak_ptr<const ReplayedState::Snapshot> source;
    ReplayedState::Restore restore;
  };

  void add(const std::shared_ptr<torch::nn::Module>& module);
  Snapshots present() const;
  void apply() const;

  std::vector<Mode> modes_;  // parents first, because `train` reaches descendants
  std::vector<State> states_;
};

}  // namespace deepshard::activation

#pragma once

#include <deepshard/zero/optim/client_optimizer.h>

#include <map>

namespace deepshard::zero {

/// The state of the program's optimizer, for saves. That of LibTorch's own optimizers is known by
/// element, and so fits any layout. Of any other there is only what its `save` writes.
class ClientOptimizerState {
 public:
  explicit ClientOptimizerState(ClientOptimizer& optimizer);

  /// As FusedOptimizer::family. Empty for an optimizer that is not LibTorch's.
  std::string_view family() const { return family_; }

  struct OfWeight {
    int64_t steps = 0;
    std::map<std::string, at::Tensor> moments;  ///< flat, for the elements that this rank owns
  };
  OfWeight get(size_t param) const;
  void set(size_t param, const OfWeight& state) const;

  /// Throws Error if that would lose state.
  std::string archive() const;
  void restore(const std::string& archive) const;
  /// An archive fits only where this is the same.
  uint64_t layout() const;

  std::vector<double> rates() const;  ///< by group
  void set_rates(const std::vector<double>& rates) const;

 private:
  struct Place {
    const ClientOptimizer::Part* part;
    size_t group;
  };

  ClientOptimizer& own_;
  std::string_view family_;
  std::map<size_t, Place> places_;  // by weight
};

}  // namespace deepshard::zero

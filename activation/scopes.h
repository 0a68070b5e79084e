#pragma once

#include <deepshard/activation/store.h>
#include <deepshard/device/trace.h>
#include <torch/nn/module.h>

#include <chrono>

namespace deepshard::activation {

/// While one lives, regions that begin on this thread belong to an engine.
class StoreScope {
 public:
  StoreScope(std::shared_ptr<Store> store, std::shared_ptr<torch::nn::Module> model);
  ~StoreScope();
  StoreScope(const StoreScope&) = delete;
  StoreScope& operator=(const StoreScope&) = delete;

  /// The innermost, or null.
  static StoreScope* current();

  const std::shared_ptr<Store>& store() const { return store_; }
  const std::shared_ptr<torch::nn::Module>& model() const { return model_; }
  int64_t regions() const { return regions_; }
  void count_region() { ++regions_; }

 private:
  std::shared_ptr<Store> store_;
  std::shared_ptr<torch::nn::Module> model_;
  int64_t regions_ = 0;
  StoreScope* outer_;
};

/// `synchronize_checkpoint_boundary` and `profile`, around one pass of a region.
class Boundary {
 public:
  /// Does nothing without a store.
  Boundary(Store* store, std::string_view region, std::string_view pass);
  /// Returns how long the pass took.
  std::chrono::duration<double> leave();

 private:
  void synchronize() const;

  Store* store_;
  std::string_view region_;
  std::string_view pass_;
  std::chrono::steady_clock::time_point start_;
  device::TraceSpan span_;
};

}  // namespace deepshard::activation

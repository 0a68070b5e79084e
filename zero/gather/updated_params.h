#pragma once

#include <deepshard/zero/params/flat_params.h>

#include <map>

namespace deepshard::zero {

/// Gathers the parameters that an optimizer step has updated at stages 1 and 2, while the next
/// forward pass already runs. Until its bucket has been awaited, a parameter's storage has no
/// memory, so that nothing can read a half-gathered value. The caller does the locking.
class UpdatedParams {
 public:
  explicit UpdatedParams(const FlatParams& params) : flat_(params) {}

  /// Collective. Starts to gather a bucket.
  void start(size_t bucket);
  /// Makes the bucket's parameters readable, if they are not.
  void await(size_t bucket);
  /// Throws Error if a gather has failed, but still gives all parameters their memory.
  void await_all();

 private:
  const FlatParams& flat_;
  std::map<size_t, Work> pending_;  // by bucket
};

}  // namespace deepshard::zero

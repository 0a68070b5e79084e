#pragma once

#include <ATen/autocast_mode.h>

namespace deepshard::torch_ext {

/// Turns autocast off for every type of device while it lives.
class NoAutocastGuard {
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autocast_dispatch_keyset};
};

/// Turns autocast's cache off while it lives, so that a parameter is cast anew at each use. Cached
/// casts would outlive an optimizer step, and those made without gradients would cut the graph.
class NoAutocastCacheGuard {
 public:
  NoAutocastCacheGuard() { at::autocast::set_autocast_cache_enabled(false); }
  ~NoAutocastCacheGuard() { at::autocast::set_autocast_cache_enabled(cached_before_); }
  NoAutocastCacheGuard(const NoAutocastCacheGuard&) = delete;
  NoAutocastCacheGuard& operator=(const NoAutocastCacheGuard&) = delete;

 private:
  bool cached_before_ = at::autocast::is_autocast_cache_enabled();
};

/// Drops what autocast has cached on this thread.
inline void clear_autocast_cache() { at::autocast::clear_cache(); }

}  // namespace deepshard::torch_ext

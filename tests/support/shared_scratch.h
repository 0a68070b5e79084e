#pragma once

#include <deepshard/comm/object_collectives.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/ranks.h>

namespace deepshard::testing {

/// One temporary folder for all ranks.
class SharedScratch {
 public:
  SharedScratch() = default;
  ~SharedScratch() { world().barrier("the end of a scratch folder"); }
  SharedScratch(const SharedScratch&) = delete;
  SharedScratch& operator=(const SharedScratch&) = delete;

  std::string operator/(const std::string& name) const { return folder_ + name; }

 private:
  Scratch own_;
  std::string folder_ = comm::gather_text(world(), own_ / "", "a scratch folder").front();
};

inline void on_first_rank(const std::function<void()>& work) {
  world().barrier();
  comm::fail_together(world(), [&] {
    if (world().rank() == 0) work();
  });
}

}  // namespace deepshard::testing

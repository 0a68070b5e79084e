#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/host_language.h>

#include <algorithm>

namespace deepshard::comm {

void Channel::check_stall(Stall& stall) const {
  if (is_interrupted()) fail("it was interrupted while it waited for another rank");
  const auto now = std::chrono::steady_clock::now();
  stall.waited += std::min<Seconds>(now - stall.checked, std::chrono::seconds(1));
  stall.checked = now;
  stall.overdue = stall.waited > timeout_;
  if (on_stall_) on_stall_(stall);
  if (stall.left || stall.overdue)
    fail("rank {} did not take part in setting up a group", stall.peer);
}

}  // namespace deepshard::comm

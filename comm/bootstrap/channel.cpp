#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/common/fail.h>

#include <algorithm>

namespace deepshard::comm {

void Channel::check_stall(Stall& stall) const {
  const auto now = std::chrono::steady_clock::now();
  stall.waited += std::min<Seconds>(now - stall.checked, std::chrono::seconds(1));
  stall.checked = now;
  stall.overdue = stall.waited > timeout_;
  if (on_stall_) on_stall_(stall);
  if (stall.left || stall.overdue)
    fail("rank {} did not take part in setting up a group", stall.peer);
}

}  // namespace deepshard::comm

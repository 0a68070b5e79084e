#pragma once

namespace deepshard::launcher {

/// From now on SIGTERM, SIGUSR1 and SIGINT only ask this process to stop. A second SIGINT ends it.
void listen_for_stop_requests();

bool is_asked_to_stop();

}  // namespace deepshard::launcher

#pragma once

namespace deepshard::launcher {

/// From now on SIGTERM, SIGUSR1, SIGINT and a hang-up only ask this process to stop. A second
/// SIGINT ends it.
void listen_for_stop_requests();

bool is_asked_to_stop();

/// Whether SIGHUP is meant to end this process, which under nohup it is not.
bool ends_on_hangup();

}  // namespace deepshard::launcher

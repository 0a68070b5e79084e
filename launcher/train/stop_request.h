#pragma once

namespace deepshard::launcher {

/// Installs handlers so that SIGTERM, SIGUSR1, SIGINT and SIGHUP only ask this process to stop. A
/// second SIGINT ends it.
void listen_for_stop_requests();

bool is_asked_to_stop();

/// Returns whether SIGHUP is meant to end this process. Under nohup, it is not.
bool ends_on_hangup();

}  // namespace deepshard::launcher

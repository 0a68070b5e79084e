#pragma once

#include <deepshard/common/error.h>

#include <functional>
#include <string>

namespace deepshard::comm {

/// Thrown on every rank at the same point with the same message, so one rank can report it.
class AllRanksError : public Error {
 public:
  using Error::Error;
};

/// A group can no longer be used. Each of its ranks hears so, in the call that it has reached.
class GroupError : public Error {
 public:
  GroupError(const std::string& message, bool echo) : Error(message), echo_(echo) {}

  /// Whether another rank has the same news, and is the one to report it.
  bool is_secondary() const { return echo_; }

 private:
  bool echo_;
};

/// The connection to another rank broke, which may only be that rank's answer to another fault.
class BrokenConnection : public Error {
 public:
  using Error::Error;
};

/// For the whole process: where ranks differ in a call whose label starts with `prefix`, the
/// message ends in `advice`.
void advise_on_mismatch(const std::string& prefix, const std::string& advice);

/// For the whole process: who is told, on any thread, of a wait for a stopped rank, or of one that
/// has lasted a minute. Set it before the first group is made.
void set_long_wait_listener(std::function<void(const std::string&)> listener);

}  // namespace deepshard::comm

#pragma once

#include <deepshard/common/error.h>

#include <functional>
#include <string>

namespace deepshard::comm {

/// An error that every rank throws at the same point with the same message, so one rank can report
/// it.
class AllRanksError : public Error {
 public:
  using Error::Error;
};

/// Reports that a group can no longer be used. Each of its ranks throws this from the call that it
/// has reached.
class GroupError : public Error {
 public:
  GroupError(const std::string& message, bool secondary) : Error(message), secondary_(secondary) {}

  /// Returns whether another rank has the same error, and is the one to report it.
  bool is_secondary() const { return secondary_; }

 private:
  bool secondary_;
};

/// Reports that the connection to another rank broke, which may only be that rank's reaction to
/// another failure.
class BrokenConnection : public Error {
 public:
  using Error::Error;
};

/// Registers `advice` for the whole process. It is appended to the error message when the ranks
/// differ in a call whose label starts with `prefix`.
void advise_on_mismatch(const std::string& prefix, const std::string& advice);

/// Sets the process's listener for long waits: those for a stopped rank, and those that have lasted
/// a minute. It may be called on any thread. Set it before the first group is made.
void set_long_wait_listener(std::function<void(const std::string&)> listener);

}  // namespace deepshard::comm

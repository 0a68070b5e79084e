#pragma once

#include <deepshard/comm/bootstrap/channel.h>

#include <memory>

namespace deepshard::comm {

/// The interface through which a job's processes find each other. C++ programs use MPI, and Python
/// may use Gloo. A back end implements this class and Bootstrap, from which all groups and
/// transports are made.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  /// Collective. Returns a new channel among all the ranks, or null for a single process.
  virtual std::unique_ptr<Bootstrap> connect(Seconds timeout) = 0;
  /// Returns whether the ranks are all those that were launched together. All groups made from such
  /// a rendezvous share one ControlChannel, so that a deadlock between two engines is found too.
  virtual bool covers_launch() const = 0;
};

}  // namespace deepshard::comm

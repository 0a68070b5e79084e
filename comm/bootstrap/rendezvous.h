#pragma once

#include <deepshard/comm/bootstrap/channel.h>

#include <memory>

namespace deepshard::comm {

/// How a job's processes find each other. MPI is the one back end so far. Another one implements
/// this and Bootstrap, from which every group and transport is then made.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  /// Collective. Returns a new connection among all its ranks, or null for a single process.
  virtual std::unique_ptr<Bootstrap> connect(Seconds timeout) = 0;
  /// Whether its ranks are all that were launched together. The groups of all such calls share one
  /// ControlChannel, so that a deadlock between two engines is found too.
  virtual bool covers_launch() const = 0;
};

}  // namespace deepshard::comm

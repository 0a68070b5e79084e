#pragma once

// mpi.cpp defines these, or no_mpi.cpp in a build without MPI.
#include <deepshard/comm/bootstrap/rendezvous.h>

namespace deepshard::comm {

class MpiRendezvous final : public Rendezvous {
 public:
  /// For the ranks of an MPI communicator, given by its Fortran handle, or else for all those that
  /// were launched together.
  explicit MpiRendezvous(std::optional<int> communicator) : communicator_(communicator) {}

  /// Starts MPI if it is needed and the application has not.
  std::unique_ptr<Bootstrap> connect(Seconds timeout) override;
  bool covers_launch() const override { return !communicator_; }

 private:
  std::optional<int> communicator_;
};

/// Such as "Open MPI v5.0.11", and that MPI's launcher; both are empty in a build without MPI.
std::string mpi_version();
std::string mpirun_path();

/// If deepshard has started MPI, it finalizes that when the process exits with 0. After this call,
/// which all ranks must reach, it does so for any status.
void finalize_at_any_exit();

}  // namespace deepshard::comm

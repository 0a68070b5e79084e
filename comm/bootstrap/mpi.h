#pragma once

// These are defined in mpi.cpp, or in no_mpi.cpp in a build without MPI.
#include <deepshard/comm/bootstrap/rendezvous.h>

namespace deepshard::comm {

/// Connects a job's processes through MPI.
class MpiRendezvous final : public Rendezvous {
 public:
  /// Connects the ranks of an MPI communicator, which is given by its Fortran handle. Without one,
  /// it connects all ranks that were launched together.
  explicit MpiRendezvous(std::optional<int> communicator) : communicator_(communicator) {}

  /// Starts MPI if it is needed and the application has not started it.
  std::unique_ptr<Bootstrap> connect(Seconds timeout) override;
  bool covers_launch() const override { return !communicator_; }

 private:
  std::optional<int> communicator_;
};

/// These return MPI's version, such as "Open MPI v5.0.11", and the path of its launcher. Both are
/// empty in a build without MPI.
std::string mpi_version();
std::string mpirun_path();

/// Makes deepshard finalize MPI at any exit status. By default, if deepshard has started MPI, it
/// finalizes it only when the process exits with 0. All ranks must reach this call.
void finalize_at_any_exit();

}  // namespace deepshard::comm

#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/common/fail.h>

namespace deepshard::comm {

std::string mpi_version() { return ""; }
std::string mpirun_path() { return ""; }
void finalize_at_any_exit() {}

std::unique_ptr<Bootstrap> MpiRendezvous::connect(Seconds /*timeout*/) {
  const std::optional<Launch> launch = detect_launch();
  if (communicator_ || (launch && launch->size > 1)) {
    fail(
        "this build has no MPI, so its processes would each train alone; start one process, or "
        "install MPI and build with -DDEEPSHARD_MPI=ON");
  }
  return nullptr;
}

}  // namespace deepshard::comm

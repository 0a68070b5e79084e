#include <deepshard/tests/support/host_mpi.h>

#ifdef DEEPSHARD_HAS_MPI
#include <mpi.h>
#include <unistd.h>

#include <atomic>
#include <map>

namespace deepshard::testing {
namespace {

std::optional<int> lent;
std::atomic<bool> polled_elsewhere = false;

}  // namespace

int run_as_guest(const std::string& level, const std::function<int()>& tests) {
  const std::map<std::string, int> levels{{"single", MPI_THREAD_SINGLE},
                                          {"funneled", MPI_THREAD_FUNNELED},
                                          {"serialized", MPI_THREAD_SERIALIZED}};
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, levels.at(level), &provided);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  int status = 0;
  if (rank % 2 == 1) {
    lent = MPI_Comm_c2f(half);
    status = tests();
    if (polled_elsewhere && provided < MPI_THREAD_SERIALIZED) status = 1;
  }
  // The other ranks wait here all along, so the engines cannot have needed them.
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &status, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD, &request);
  for (int done = 0; done == 0; usleep(10'000)) PMPI_Test(&request, &done, MPI_STATUS_IGNORE);
  MPI_Comm_free(
      &half);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): the request has been tested
  return MPI_Finalize() == MPI_SUCCESS ? status : 1;
}

std::optional<int> lent_communicator() { return lent; }

}  // namespace deepshard::testing

/// Every wait of the engine polls this.
extern "C" int MPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  if (gettid() != getpid()) deepshard::testing::polled_elsewhere = true;
  return PMPI_Test(request, flag, status);
}
#else
namespace deepshard::testing {

int run_as_guest(const std::string& /*level*/, const std::function<int()>& /*tests*/) { return 1; }

std::optional<int> lent_communicator() { return std::nullopt; }

}  // namespace deepshard::testing
#endif

// Preloaded into a rank, it says when that calls MPI_Finalize.
#include <mpi.h>

#include <cstdio>

extern "C" __attribute__((visibility("default"))) int MPI_Finalize() {
  std::puts("MPI_Finalize was called");
  std::fflush(stdout);
  return PMPI_Finalize();
}

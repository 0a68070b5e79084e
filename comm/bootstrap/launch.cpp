#include <deepshard/comm/bootstrap/launch.h>

#include <algorithm>
#include <cstdlib>

namespace deepshard::comm {

std::optional<int64_t> local_rank() {
  // Slurm's variable comes last: ranks of an mpirun inside a Slurm job inherit it from their
  // daemon.
  for (const char* variable :
       {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK",
        "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"}) {
    if (const char* rank = std::getenv(variable))
      return std::max<int64_t>(0, std::strtoll(rank, nullptr, 10));
  }
  return std::nullopt;
}

std::optional<Launch> detect_launch() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* size = std::getenv(variable)) {
      return Launch{variable, std::strtoll(size, nullptr, 10)};
    }
  }
  // These come from torchrun or DeepSpeed's launcher, which MPI does not know about.
  if (const char* size = std::getenv("WORLD_SIZE"); size && std::getenv("RANK")) {
    return Launch{"WORLD_SIZE", std::strtoll(size, nullptr, 10)};
  }
  return std::nullopt;
}

}  // namespace deepshard::comm

#include <deepshard/comm/link.h>
#include <deepshard/config_schemas/fail.h>

#include <cstdlib>

namespace deepshard::comm {

void Link::time_out(int missing_rank) const {
  fail(
      "rank {} did not take part within {:g} s; it has stopped, or is busy elsewhere (raise "
      "deepshard.timeout_seconds if that is expected)",
      missing_rank, timeout_.count());
}

void Link::deserted(int missing_rank) {
  fail("rank {} has left the group; it failed, or ran out of batches first", missing_rank);
}

std::optional<Launch> detect_launch() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* size = std::getenv(variable)) {
      return Launch{variable, std::strtoll(size, nullptr, 10)};
    }
  }
  // torchrun and DeepSpeed's launcher, which MPI knows nothing of.
  if (const char* size = std::getenv("WORLD_SIZE"); size && std::getenv("RANK")) {
    return Launch{"WORLD_SIZE", std::strtoll(size, nullptr, 10)};
  }
  return std::nullopt;
}

}  // namespace deepshard::comm

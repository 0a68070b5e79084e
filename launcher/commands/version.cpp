#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/launcher/commands.h>
#include <torch/version.h>

namespace deepshard::launcher {

std::string describe_version() {
  const std::string mpi = comm::mpi_version();
  const device::Accelerator* gpu = device::accelerator();
  return fmt::format("\nLibTorch: {}\nMPI: {}\nCUDA: {}\nkernels: {} on the CPU{}", TORCH_VERSION,
                     mpi.empty() ? "none" : mpi, gpu != nullptr ? gpu->version() : "none",
                     kernels::cpu::kernels().name,
                     gpu != nullptr && gpu->count() > 0 ? ", and CUDA" : "");
}

}  // namespace deepshard::launcher

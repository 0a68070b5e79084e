#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/matmul.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>

namespace deepshard::kernels {

CpuOptionsGuard::CpuOptionsGuard(const torch_ext::CpuOptions& options)
    : context_([&](torch_ext::ExecutionContext& context) { context.cpu = options; }),
      threads_(options.threads) {
  if (options.caching_allocator) torch_ext::install_allocator();
  if (options.fused_kernels) cpu::install_layers();
  if (options.matrix_library == MatrixLibrary::libtorch) return;
  cpu::require_available(options.matrix_library);
  cpu::install_matmul();
}

}  // namespace deepshard::kernels

#include <deepshard/kernels/cpu/batch_norm.h>
#include <deepshard/kernels/cpu/convolution/convolution.h>
#include <deepshard/kernels/cpu/dropout.h>
#include <deepshard/kernels/cpu/gru_cell.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/matmul.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/norms.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/kernels/fused_attention.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>

#include <mutex>

namespace deepshard::kernels {
namespace {

void install_fused_kernels() {
  static std::once_flag once;
  std::call_once(once, [] {
    cpu::install_layers();
    cpu::install_layer_norm();
    cpu::install_batch_norm();
    cpu::install_dropout();
    cpu::install_gru_cell();
    install_attention();
  });
}

void install_builtin_library() {
  static std::once_flag once;
  std::call_once(once, [] {
    cpu::install_matmul();
    cpu::install_convolution();
  });
}

}  // namespace

CpuOptionsGuard::CpuOptionsGuard(const torch_ext::CpuOptions& options)
    : context_([&](torch_ext::ExecutionContext& context) { context.cpu = options; }),
      threads_(options.threads) {
  if (options.caching_allocator) torch_ext::install_allocator();
  if (options.fused_kernels) install_fused_kernels();
  if (options.matrix_library == MatrixLibrary::libtorch) return;
  cpu::require_available(options.matrix_library);
  install_builtin_library();
}

}  // namespace deepshard::kernels

#include <deepshard/device/cpu/allocator.h>
#include <deepshard/device/cpu/matrix_library.h>
#include <deepshard/device/cpu/matrix_products.h>
#include <deepshard/device/tuning.h>

namespace deepshard::device {
namespace {

thread_local Tuning active_tuning;

}  // namespace

const Tuning& current_tuning() { return active_tuning; }

TuningScope::TuningScope(const Tuning& tuning) : outer_(active_tuning) {
  if (tuning.caching_allocator) cpu::install_allocator();
  if (tuning.matrix_library != MatrixLibrary::libtorch) {
    cpu::require_available(tuning.matrix_library);
    cpu::install_matrix_products();
  }
  active_tuning = tuning;
}

TuningScope::~TuningScope() { active_tuning = outer_; }

}  // namespace deepshard::device

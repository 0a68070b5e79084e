#include <deepshard/common/error.h>
#include <deepshard/storage/safetensors.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data,
                                      size_t size) {  // NOLINT(misc-use-internal-linkage)
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) < 0) std::abort();
  try {
    size_t bytes = 0;
    for (const auto& [name, tensor] :
         deepshard::storage::read_safetensors("/proc/self/fd/" + std::to_string(file)))
      bytes += tensor.clone().nbytes();
    if (bytes > size) std::abort();
  } catch (const deepshard::Error&) {  // NOLINT(bugprone-empty-catch): the one right way to refuse
  }
  return 0;
}

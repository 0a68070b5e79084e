#include <deepshard/common/fail.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/memory/probe.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <set>

namespace deepshard::device {
namespace {

// A device has one peak, which each reading resets, so the probes share what they read.
std::mutex memory_probes_mutex;
std::set<MemoryProbe*> memory_probes;

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> size >> pages))
    fail("cannot read /proc/self/statm, which deepshard.memory_budget needs; mount /proc");
  return pages * sysconf(_SC_PAGESIZE);
}

MemoryProbe::Reading read_process() {
  static int64_t last_record = 0;
  rusage process{};
  getrusage(RUSAGE_SELF, &process);
  const int64_t highest = int64_t{process.ru_maxrss} << 10;
  const int64_t record = std::exchange(last_record, highest) < highest ? highest : 0;
  const torch_ext::Arena::Pages pages = torch_ext::tensor_arena().take_pages();
  // A new peak of the resident set also shows what was allocated and freed on the heap.
  return {static_cast<int64_t>(pages.peak_occupied),
          std::max({int64_t{0}, resident_bytes() - static_cast<int64_t>(pages.resident),
                    record - static_cast<int64_t>(pages.peak_resident)}),
          record};
}

}  // namespace

void MemoryProbe::Reading::include(const Reading& more) {
  *this = {std::max(tensors, more.tensors), std::max(other, more.other),
           std::max(record, more.record)};
}

MemoryProbe::MemoryProbe(c10::Device where, int64_t limit) : where_(where), limit_(limit) {
  if (!where.is_cpu() && accelerator_of(where) == nullptr)
    fail("deepshard.memory_budget cannot measure the memory of {}; remove it", where.str());
  const std::scoped_lock lock(memory_probes_mutex);
  memory_probes.insert(this);
}

MemoryProbe::~MemoryProbe() {
  const std::scoped_lock lock(memory_probes_mutex);
  memory_probes.erase(this);
  if (where_.is_cpu()) torch_ext::tensor_arena().limit(SIZE_MAX);  // until another probe is read
}

void MemoryProbe::trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

MemoryProbe::Reading MemoryProbe::read(int64_t spare) {
  const std::scoped_lock lock(memory_probes_mutex);
  spare_ = spare;
  const Reading now = where_.is_cpu()
                          ? read_process()
                          : Reading{accelerator_of(where_)->take_peak_bytes(where_.index())};
  int64_t lowest = INT64_MAX;
  for (MemoryProbe* probe : memory_probes) {
    if (probe->where_ != where_) continue;
    probe->unread_.include(now);
    lowest = std::min(lowest, probe->limit_ - probe->spare_);
  }
  if (where_.is_cpu()) torch_ext::tensor_arena().limit(std::max<int64_t>(0, lowest - now.other));
  return std::exchange(unread_, {});
}

}  // namespace deepshard::device

#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/cpu/allocator.h>
#include <deepshard/device/gauge.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <set>

namespace deepshard::device {
namespace {

// A device has one peak, which each reading restarts. So the gauges share what they read.
std::mutex gauges_mutex;
std::set<Gauge*> gauges;

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> size >> pages))
    fail("cannot read /proc/self/statm, which deepshard.memory_budget needs; mount /proc");
  return pages * sysconf(_SC_PAGESIZE);
}

}  // namespace

Gauge::Gauge(c10::Device where, int64_t limit) : where_(where), limit_(limit) {
  if (!where.is_cpu() && accelerator_of(where) == nullptr)
    fail("deepshard.memory_budget cannot measure the memory of {}; remove it", where.str());
  const std::scoped_lock lock(gauges_mutex);
  gauges.insert(this);
}

Gauge::~Gauge() {
  const std::scoped_lock lock(gauges_mutex);
  gauges.erase(this);
  if (where_.is_cpu()) cpu::tensor_arena().limit(SIZE_MAX);
}

Gauge::Reading Gauge::read(int64_t spare) {
  const std::scoped_lock lock(gauges_mutex);
  int64_t tensors = 0;
  int64_t other = 0;
  if (where_.is_cpu()) {
    const cpu::Arena::Pages pages = cpu::tensor_arena().take_pages();
    tensors = static_cast<int64_t>(pages.peak_occupied);
    other = std::max<int64_t>(0, resident_bytes() - static_cast<int64_t>(pages.resident));
    cpu::tensor_arena().limit(std::max<int64_t>(0, limit_ - other - spare));
  } else {
    tensors = accelerator_of(where_)->take_peak_bytes(where_.index());
  }
  for (Gauge* gauge : gauges) {
    if (gauge->where_ == where_) gauge->peak_ = std::max(gauge->peak_, tensors);
  }
  return {std::exchange(peak_, 0), other};
}

}  // namespace deepshard::device

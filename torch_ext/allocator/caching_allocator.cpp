#include <c10/core/CPUAllocator.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <deepshard/torch_ext/execution_context.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

namespace deepshard::torch_ext {
namespace {

// malloc already reuses smaller blocks well.
constexpr size_t kSmallestCached = size_t{16} << 10;

class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& instance() {
    static auto* const allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= kSmallestCached && current_cpu_options().caching_allocator) {
      if (void* block = tensor_arena().allocate(bytes)) {
        return {block, block, release, c10::Device(c10::kCPU)};
      }
    }
    return previous_->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* block) {
    if (tensor_arena().owns(block)) {
      tensor_arena().release(block);
    } else {
      instance().previous_->raw_deallocate(block);
    }
  }

  c10::Allocator* previous_ = c10::GetCPUAllocator();
};

/// Reserving twice the machine's memory leaves room for fragmentation. The reservation counts
/// against `ulimit -v`.
size_t addresses_to_reserve() {
  const auto memory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  return std::min<size_t>(2 * memory, limit.rlim_cur / 4);
}

}  // namespace

void install_allocator() {
  static std::once_flag once;
  std::call_once(once, [] { c10::SetCPUAllocator(&CachingAllocator::instance()); });
}

Arena& tensor_arena() {
  static auto* const arena = new Arena(addresses_to_reserve());
  return *arena;
}

}  // namespace deepshard::torch_ext

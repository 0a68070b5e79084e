#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <deepshard/torch_ext/dry_device.h>

#include <atomic>
#include <map>
#include <mutex>

namespace deepshard::torch_ext::dry {
namespace {

c10::Device dry_device() { return {c10::kPrivateUse1, 0}; }
c10::Stream stream_of(c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, dry_device(), id);
}

struct Clocks {
  std::mutex mutex;
  std::map<c10::StreamId, double> by_stream;
  std::function<double(const OperatorCost&)> seconds;
};

Clocks& clocks() {
  static auto* const all = new Clocks;
  return *all;
}

thread_local c10::StreamId current_stream_id = 0;

/// Gives each storage addresses of its own, which lie outside the process's address space.
class AddressAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never read
    return {reinterpret_cast<void*>(next_.fetch_add((bytes | 0xFF) + 1)), dry_device()};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

 private:
  std::atomic<uintptr_t> next_ = uintptr_t{1} << 60;
};

class StatelessGenerator final : public c10::GeneratorImpl {
 public:
  StatelessGenerator()
      : GeneratorImpl(dry_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t /*seed*/) override {}
  uint64_t current_seed() const override { return 0; }
  uint64_t seed() override { return 0; }
  void set_offset(uint64_t /*offset*/) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& /*state*/) override {}
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return state_.get_state().getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override { return new StatelessGenerator; }

  at::Generator state_ = at::detail::createCPUGenerator();
};

/// An event is the time at which its stream reaches it. The host never waits.
class ClockGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return dry_device(); }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return dry_device(); }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override {
    return stream_of(current_stream_id);
  }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream_of(0); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_of(++made);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream_of(std::exchange(current_stream_id, next.id()));
  }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {}

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new double;
    time_of(*event) = clock_of(stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    advance(stream, time_of(event));
  }
  bool queryEvent(void* event) const override { return time_of(event) <= clock_of(stream_of(0)); }
  void synchronizeEvent(void* /*event*/) const override {}
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<double*>(event);
  }

 private:
  static double& time_of(void* event) { return *static_cast<double*>(event); }
};

class DryHooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return generator_;
  }

 private:
  at::Generator generator_ = at::make_generator<StatelessGenerator>();
};

}  // namespace

c10::Device install(std::function<double(const OperatorCost&)> seconds) {
  clocks().seconds = std::move(seconds);
  // Tensors may outlive static objects, so none of this is ever destroyed.
  static std::once_flag once;
  std::call_once(once, [] {
    static const auto* const guard = new ClockGuard;
    static auto* const allocator = new AddressAllocator;
    static auto* const hooks = new DryHooks;
    c10::register_privateuse1_backend("dry");
    c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kPrivateUse1)].store(guard);
    c10::SetAllocator(c10::kPrivateUse1, allocator);
    at::RegisterPrivateUse1HooksInterface(hooks);
    register_operators();
  });
  return dry_device();
}

void charge(const OperatorCost& cost) {
  const std::scoped_lock lock(clocks().mutex);
  clocks().by_stream[current_stream_id] += clocks().seconds(cost);
}

double clock_of(c10::Stream stream) {
  const std::scoped_lock lock(clocks().mutex);
  return clocks().by_stream[stream.id()];
}

void advance(c10::Stream stream, double time) {
  const std::scoped_lock lock(clocks().mutex);
  double& clock = clocks().by_stream[stream.id()];
  clock = std::max(clock, time);
}

}  // namespace deepshard::torch_ext::dry

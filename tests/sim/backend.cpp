// What LibTorch asks of a device: allocators, streams, events and a generator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <deepshard/tests/sim/backend.h>
#include <deepshard/tests/sim/timeline.h>

#include <atomic>

namespace deepshard::testing::sim {
namespace {

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(bool pinned) : pinned_(pinned) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* memory = Timeline::instance().allocate(bytes, pinned_);
    return {memory, memory, [](void* block) { Timeline::instance().release(block); },
            pinned_ ? c10::Device(c10::kCPU) : device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  bool pinned_;
};

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(at::Generator host)
      : GeneratorImpl(sim::device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  // Its draws differ from the CPU's, so that no test passes by restoring the wrong generator.
  void set_current_seed(uint64_t seed) override { host_.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~host_.current_seed(); }
  uint64_t seed() override { return ~host_.seed(); }
  void set_offset(uint64_t offset) override { host_.set_offset(offset); }
  uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host_.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  GeneratorImpl* clone_impl() const override { return new Generator(host_.clone()); }

  at::Generator host_;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device /*unused*/) const override { return device(); }
  void setDevice(c10::Device /*unused*/) const override {}
  void uncheckedSetDevice(c10::Device /*unused*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*unused*/) const override {
    return stream(Timeline::current_stream());
  }
  c10::Stream getDefaultStream(c10::Device /*unused*/) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device /*unused*/, int /*priority*/) const override {
    static std::atomic<int> made = 0;  // a pool, as CUDA's streams are
    return stream(1 + made++ % (kStreams - 1));
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(Timeline::current_stream(), number(next)));
  }
  bool queryStream(const c10::Stream& s) const override {
    return timeline().is_done(timeline().record(number(s)));
  }
  void synchronizeStream(const c10::Stream& s) const override {
    timeline().synchronize(timeline().record(number(s)));
  }
  void synchronizeDevice(c10::DeviceIndex /*unused*/) const override {
    timeline().synchronize_device();
  }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex /*unused*/,
              c10::EventFlag /*unused*/) const override {
    if (*event == nullptr) *event = new Event;
    as_event(*event) = timeline().record(number(s));
  }
  void block(void* event, const c10::Stream& s) const override {
    timeline().wait(number(s), as_event(event));
  }
  bool queryEvent(void* event) const override { return timeline().is_done(as_event(event)); }
  void synchronizeEvent(void* event) const override { timeline().synchronize(as_event(event)); }
  void destroyEvent(void* event, c10::DeviceIndex /*unused*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

 private:
  static Timeline& timeline() { return Timeline::instance(); }
  static c10::Stream stream(int number) {
    return c10::Stream(c10::Stream::UNSAFE, device(), number);
  }
  static int number(const c10::Stream& s) { return static_cast<int>(s.id()); }
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*unused*/) const override { return true; }
  bool isPinnedPtr(const void* address) const override {
    return Timeline::instance().is_pinned(address);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*unused*/) const override {
    return generator_;
  }

 private:
  c10::Allocator* pinned_ = new Allocator(true);
  at::Generator generator_ = at::make_generator<Generator>(at::detail::createCPUGenerator());
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new Allocator(false);
  return allocator;
}

at::Generator host_generator(const at::Generator& generator) {
  return dynamic_cast<const Generator&>(*generator.unsafeGetGeneratorImpl()).host();
}

void install(bool shared) {
  static const auto* const guard = new Guard;
  static auto* const hooks = new Hooks;
  c10::register_privateuse1_backend("sim");
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kPrivateUse1)].store(guard);
  c10::SetAllocator(c10::kPrivateUse1, device_allocator());
  at::RegisterPrivateUse1HooksInterface(hooks);
  install_kernels();
  install_accelerator(shared);
}

}  // namespace deepshard::testing::sim

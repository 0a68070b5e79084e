#include <deepshard/zero/gather_scope.h>
#include <deepshard/zero/gatherer.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

class WeightWatcher final : public device::OperatorWatcher {
 public:
  struct Owner {
    Gatherer* gatherer;
    size_t bucket;
    bool operator==(const Owner&) const = default;
  };

  static WeightWatcher& instance() {
    static auto* const watcher = new WeightWatcher;  // engines may outlive static objects
    return *watcher;
  }

  void observe(device::OperatorCall& call) override {
    c10::SmallVector<Owner, 4> held;
    call.for_each_input([&](const at::Tensor& tensor, bool written) {
      const std::optional<Owner> owner = find(tensor);
      if (!owner || device::reads_no_data(call.op()) ||
          (!written && std::ranges::count(held, *owner) > 0))
        return;
      owner->gatherer->acquire(owner->bucket, written);
      held.push_back(*owner);
    });
    const auto release = [&] {
      for (const Owner& owner : held) owner.gatherer->release(owner.bucket);
    };
    try {
      call.run();
    } catch (...) {  // a replay's usual way out
      release();
      throw;
    }
    release();
  }

  void enrol(const c10::StorageImpl* storage, Owner owner) {
    const std::scoped_lock lock(mutex_);
    device::set_first_watcher(*this);
    owners_[storage] = owner;
  }

  void withdraw(const Gatherer& gatherer) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(owners_, [&](const auto& entry) { return entry.second.gatherer == &gatherer; });
    std::erase(in_pass_, &gatherer);
  }

  bool open(Gatherer& own, bool transient) {
    const std::scoped_lock lock(mutex_);
    if (owners_.empty()) return false;
    if (scopes_++ == 0) transient_ = transient;
    include(own);
    return true;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    if (--scopes_ > 0) return;
    for (Gatherer* gatherer : std::exchange(in_pass_, {})) gatherer->end_pass();
  }

 private:
  std::optional<Owner> find(const at::Tensor& tensor) {
    if (!tensor.has_storage()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    const auto found =
        owners_.find(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    if (scopes_ == 0 || found == owners_.end()) return std::nullopt;
    include(*found->second.gatherer);
    return found->second;
  }

  void include(Gatherer& gatherer) {
    if (std::ranges::count(in_pass_, &gatherer) > 0) return;
    in_pass_.push_back(&gatherer);
    const device::Unwatched unwatched;
    gatherer.begin_pass(transient_);
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Owner> owners_;
  std::vector<Gatherer*> in_pass_;
  int scopes_ = 0;
  bool transient_ = false;
};

}  // namespace

GatherScope::GatherScope(Gatherer& own, bool transient) {
  if (WeightWatcher::instance().open(own, transient)) watching_.emplace();
}

GatherScope::~GatherScope() {
  if (!watching_) return;
  watching_.reset();
  WeightWatcher::instance().close();
}

void GatherScope::enrol(const c10::Storage& storage, Gatherer& gatherer, size_t bucket) {
  WeightWatcher::instance().enrol(storage.unsafeGetStorageImpl(), {&gatherer, bucket});
}

void GatherScope::withdraw(const Gatherer& gatherer) {
  WeightWatcher::instance().withdraw(gatherer);
}

}  // namespace deepshard::zero

#include <deepshard/device/graph_collectives.h>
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
  };

  static WeightWatcher& instance() {
    static auto* const watcher = new WeightWatcher;  // engines may outlive static objects
    return *watcher;
  }

  void observe(device::OperatorCall& call) override {
    c10::SmallVector<std::pair<Gatherer*, c10::SmallVector<size_t, 4>>, 2> read;
    std::optional<Owner> edited;
    call.for_each_input([&](const at::Tensor& tensor, bool written) {
      const std::optional<Owner> owner = find(tensor);
      if (!owner || device::reads_no_data(call.op())) return;
      if (written && !owner->gatherer->is_writable(owner->bucket)) edited = owner;
      auto* own = std::ranges::find_if(
          read, [&](const auto& entry) { return entry.first == owner->gatherer; });
      if (own == read.end())
        own = &read.emplace_back(owner->gatherer, c10::SmallVector<size_t, 4>());
      if (std::ranges::count(own->second, owner->bucket) == 0) own->second.push_back(owner->bucket);
    });
    if (edited) return edited->gatherer->edit(edited->bucket, [&] { observe(call); });

    for (const auto& [gatherer, buckets] : read) {
      // Its backward reads the weights once for each time step, and ranks may differ in those.
      if (device::is_recurrent(call.op())) gatherer->start_negotiating();
      gatherer->acquire(buckets);
    }
    const auto release = [&] {
      for (const auto& [gatherer, buckets] : read) gatherer->release(buckets);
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
    device::set_collective_listener([](int ranks) {
      for (Gatherer* gatherer : instance().in_pass()) gatherer->meet(ranks);
    });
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

  std::vector<Gatherer*> in_pass() {
    const std::scoped_lock lock(mutex_);
    return in_pass_;
  }

  /// None, unless there is just one scope.
  std::vector<Gatherer*> about_to_end() {
    const std::scoped_lock lock(mutex_);
    return scopes_ == 1 ? in_pass_ : std::vector<Gatherer*>();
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

void GatherScope::finish() const {
  if (!watching_) return;
  for (Gatherer* gatherer : WeightWatcher::instance().about_to_end()) gatherer->finish_pass();
}

void GatherScope::enrol(const c10::Storage& storage, Gatherer& gatherer, size_t bucket) {
  WeightWatcher::instance().enrol(storage.unsafeGetStorageImpl(), {&gatherer, bucket});
}

void GatherScope::withdraw(const Gatherer& gatherer) {
  WeightWatcher::instance().withdraw(gatherer);
}

}  // namespace deepshard::zero

#include <deepshard/torch_ext/graph_collectives.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/gather/gather_guard.h>
#include <deepshard/zero/gather/gatherer.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

class GatherMode final : public torch_ext::DispatchMode {
 public:
  struct Owner {
    ParamGatherer* gatherer;
    size_t bucket;
  };

  static GatherMode& instance() {
    static auto* const mode = new GatherMode;  // engines may outlive static objects
    return *mode;
  }

  void dispatch(torch_ext::OperatorCall& call) override {
    c10::SmallVector<std::pair<ParamGatherer*, c10::SmallVector<size_t, 4>>, 2> read;
    std::optional<Owner> edited;
    call.for_each_input([&](const at::Tensor& tensor, bool written) {
      const std::optional<Owner> owner = find(tensor);
      if (!owner || torch_ext::reads_no_data(call.op())) return;
      if (written && !owner->gatherer->is_writable(owner->bucket)) edited = owner;
      auto* group = std::ranges::find_if(
          read, [&](const auto& entry) { return entry.first == owner->gatherer; });
      if (group == read.end())
        group = &read.emplace_back(owner->gatherer, c10::SmallVector<size_t, 4>());
      if (std::ranges::count(group->second, owner->bucket) == 0)
        group->second.push_back(owner->bucket);
    });
    if (edited) return edited->gatherer->edit(edited->bucket, [&] { dispatch(call); });

    for (const auto& [gatherer, buckets] : read) {
      // A recurrent layer's backward reads the parameters once for each time step, and the ranks
      // may have different numbers of time steps.
      if (torch_ext::is_recurrent(call.op())) gatherer->start_negotiating();
      gatherer->acquire(buckets);
    }
    const auto release = [&] {
      for (const auto& [gatherer, buckets] : read) gatherer->release(buckets);
    };
    try {
      call.run();
    } catch (...) {  // a recomputation's usual way out
      release();
      throw;
    }
    release();
  }

  void register_param(torch_ext::StorageId storage, Owner owner) {
    const std::scoped_lock lock(mutex_);
    torch_ext::set_collective_listener([](int ranks) {
      for (ParamGatherer* gatherer : instance().in_pass())
        gatherer->negotiate_until_all_arrive(ranks);
    });
    owners_[storage] = owner;
  }

  void unregister(const ParamGatherer& gatherer) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(owners_, [&](const auto& entry) { return entry.second.gatherer == &gatherer; });
    std::erase(in_pass_, &gatherer);
  }

  bool open(ParamGatherer& gatherer, bool transient) {
    const std::scoped_lock lock(mutex_);
    if (owners_.empty()) return false;
    if (scopes_++ == 0) transient_ = transient;
    include(gatherer);
    return true;
  }

  std::vector<ParamGatherer*> in_pass() {
    const std::scoped_lock lock(mutex_);
    return in_pass_;
  }

  /// Returns the gatherers whose pass ends with the current scope, so none if that is nested.
  std::vector<ParamGatherer*> about_to_end() {
    const std::scoped_lock lock(mutex_);
    return scopes_ == 1 ? in_pass_ : std::vector<ParamGatherer*>();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    if (--scopes_ > 0) return;
    for (ParamGatherer* gatherer : std::exchange(in_pass_, {})) gatherer->end_pass();
  }

 private:
  std::optional<Owner> find(const at::Tensor& tensor) {
    if (!tensor.has_storage()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    const auto found = owners_.find(torch_ext::storage_id(tensor));
    if (scopes_ == 0 || found == owners_.end()) return std::nullopt;
    include(*found->second.gatherer);
    return found->second;
  }

  void include(ParamGatherer& gatherer) {
    if (std::ranges::count(in_pass_, &gatherer) > 0) return;
    in_pass_.push_back(&gatherer);
    const torch_ext::NoDispatchGuard no_dispatch;
    gatherer.begin_pass(transient_);
  }

  std::mutex mutex_;
  std::unordered_map<torch_ext::StorageId, Owner> owners_;
  std::vector<ParamGatherer*> in_pass_;
  int scopes_ = 0;
  bool transient_ = false;
};

}  // namespace

GatherGuard::GatherGuard(ParamGatherer& gatherer, bool transient) {
  if (GatherMode::instance().open(gatherer, transient))
    mode_guard_.emplace(torch_ext::DispatchLevel::parameters, &GatherMode::instance());
}

GatherGuard::~GatherGuard() {
  if (!mode_guard_) return;
  mode_guard_.reset();
  GatherMode::instance().close();
}

void GatherGuard::finish() const {
  if (!mode_guard_) return;
  for (ParamGatherer* gatherer : GatherMode::instance().about_to_end()) gatherer->finish_pass();
}

void GatherGuard::register_param(const c10::Storage& storage, ParamGatherer& gatherer,
                                 size_t bucket) {
  GatherMode::instance().register_param(torch_ext::storage_id(storage), {&gatherer, bucket});
}

void GatherGuard::unregister(const ParamGatherer& gatherer) {
  GatherMode::instance().unregister(gatherer);
}

}  // namespace deepshard::zero

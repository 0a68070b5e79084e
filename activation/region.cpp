// A region keeps its autograd graph, and drops only what the graph's nodes saved. So tensors in
// containers, and inputs that need no gradient, need no special care.
#include <deepshard/activation/module_snapshot.h>
#include <deepshard/activation/region.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/ambient_state.h>
#include <deepshard/device/saved_tensors.h>
#include <deepshard/device/versions.h>

#include <atomic>
#include <mutex>

namespace deepshard::activation {
namespace {

using device::SavedTensorScope;

std::atomic<int64_t> recorded{0};

/// Stands in for one saved tensor, and lives as long as autograd would have kept that.
struct Dropped {
  device::VersionStamp stamp;
  std::vector<int64_t> sizes;
  at::ScalarType type;
  at::Tensor recomputed{};
};

class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(RegionInputs inputs, std::function<void()> replay)
      : name_(inputs.modules.empty() ? "a function" : inputs.modules.front()->name()),
        replay_(std::move(replay)),
        ambient_(inputs.tensors),
        modules_(inputs.modules) {
    for (const at::Tensor& argument : inputs.tensors) reads_.emplace_back(argument);
    for (const torch::nn::Module* module : inputs.modules) {
      for (const at::Tensor& weight : module->parameters()) {
        if (weight.defined()) reads_.emplace_back(weight);
      }
    }
  }

  SavedTensorScope::Unpack drop(const at::Tensor& tensor) {
    auto dropped = std::make_shared<Dropped>(
        Dropped{device::VersionStamp(tensor), tensor.sizes().vec(), tensor.scalar_type()});
    dropped_.push_back(dropped);
    return [region = shared_from_this(), dropped] { return region->fetch(*dropped); };
  }

  void require_unedited_reads() {
    if (std::ranges::none_of(reads_, &device::VersionStamp::edited)) return;
    replay_ = nullptr;  // an edited argument's graph may lead back here, and would never be freed
    refuse(
        "an argument or a weight was edited in place after the region began, so it cannot be "
        "recomputed; edit a clone, or wait until after backward");
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const { fail("checkpoint of {}: {}", name_, why); }

  at::Tensor fetch(const Dropped& dropped) {
    if (dropped.stamp.edited()) {
      refuse("a tensor that backward needs has been edited in place; edit a clone instead");
    }
    const std::scoped_lock lock(mutex_);
    if (!dropped.recomputed.defined()) recompute();
    return dropped.recomputed;
  }

  void recompute() {
    require_unedited_reads();
    std::vector<at::Tensor> saved;
    const SavedTensorScope recording([&](const at::Tensor& tensor) -> SavedTensorScope::Unpack {
      saved.push_back(tensor.tensor_data());
      return [kept = saved.back()] { return kept; };
    });
    ambient_.revisit([&] { modules_.revisit(replay_); });
    require_same(saved);
    for (size_t i = 0; i < saved.size(); ++i) {
      if (const auto dropped = dropped_[i].lock()) dropped->recomputed = std::move(saved[i]);
    }
  }

  void require_same(const std::vector<at::Tensor>& saved) const {
    bool same = saved.size() == dropped_.size();
    for (size_t i = 0; same && i < saved.size(); ++i) {
      const auto dropped = dropped_[i].lock();
      same = !dropped ||
             (saved[i].sizes() == dropped->sizes && saved[i].scalar_type() == dropped->type);
    }
    if (!same) {
      refuse(
          fmt::format("the replay saved other tensors than the first pass ({} against {}, or "
                      "other shapes); a region must take the same path both times",
                      saved.size(), dropped_.size()));
    }
  }

  std::string name_;
  std::function<void()> replay_;
  device::AmbientState ambient_;
  ModuleSnapshot modules_;
  std::vector<device::VersionStamp> reads_;
  std::vector<std::weak_ptr<Dropped>> dropped_;
  std::mutex mutex_;
};

}  // namespace

struct FirstPass::State {
  explicit State(std::shared_ptr<Region> started)
      : region(std::move(started)),
        dropping([this](const at::Tensor& tensor) { return region->drop(tensor); }) {}

  std::shared_ptr<Region> region;
  SavedTensorScope dropping;
};

FirstPass::FirstPass(RegionInputs inputs, std::function<void()> replay) {
  if (!at::GradMode::is_enabled()) return;
  state_ = std::make_unique<State>(std::make_shared<Region>(std::move(inputs), std::move(replay)));
  ++recorded;
}

FirstPass::~FirstPass() = default;

void FirstPass::finish() {
  if (state_) state_->region->require_unedited_reads();
}

int64_t regions_recorded() { return recorded; }

}  // namespace deepshard::activation

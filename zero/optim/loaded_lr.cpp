#include <deepshard/common/fail.h>
#include <deepshard/zero/optim/loaded_lr.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cmath>

namespace deepshard::zero {
namespace {

struct LrChanges {
  /// A scheduler's first step leaves the learning rate as it is, and a single step repeats nothing.
  bool follow_a_scheduler() const { return calls > 1 && !first_changed; }

  int64_t calls = 0;
  bool first_changed = false;
  bool last_changed = false;
};

struct RecordsLrChanges {
  virtual ~RecordsLrChanges() = default;
  virtual LrChanges& changes() = 0;
};

template <class Options>
class RecordingOptions final : public Options, public RecordsLrChanges {
 public:
  explicit RecordingOptions(const Options& options) : Options(options) {}

  LrChanges& changes() override { return changes_; }

  void set_lr(const double lr) override {
    changes_.last_changed = lr != this->get_lr();
    if (changes_.calls++ == 0) changes_.first_changed = changes_.last_changed;
    Options::set_lr(lr);
  }

 private:
  LrChanges changes_;
};

/// Returns null for the options of an optimizer class that the application has defined.
LrChanges* changes_of(torch::optim::OptimizerOptions& options) {
  auto* const recording = dynamic_cast<RecordsLrChanges*>(&options);
  return recording != nullptr ? &recording->changes() : nullptr;
}

/// A class that the application has defined is left alone, because it may hold on to its options.
template <class Builtin, class Options>
void record_if_it_is(torch::optim::Optimizer& optimizer) {
  if (typeid(optimizer) != typeid(Builtin)) return;
  for (auto& group : optimizer.param_groups()) {
    group.set_options(
        std::make_unique<RecordingOptions<Options>>(dynamic_cast<Options&>(group.options())));
  }
}

/// Returns the learning rate that a scheduler would have reached from `first`, if `now` is
/// consistent with repeating its decay from `loaded`. The checkpoint may have been saved just
/// before one more of its equal decays.
std::optional<double> lr_without_repetition(double first, double loaded, double now) {
  constexpr double kRounding = 1e-9;
  const double decay = std::log(loaded / first);
  const double beyond = std::log(now / loaded) - decay;
  if (!std::isfinite(beyond)) return std::nullopt;
  if (std::abs(beyond) < kRounding) return loaded;
  const double decays = decay / beyond;
  if (decays < 0.5 || std::abs(decays - std::round(decays)) > kRounding * decays)
    return std::nullopt;
  return now / loaded * first;
}

}  // namespace

void record_lr_changes(torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  record_if_it_is<optim::Adagrad, optim::AdagradOptions>(optimizer);
  record_if_it_is<optim::Adam, optim::AdamOptions>(optimizer);
  record_if_it_is<optim::AdamW, optim::AdamWOptions>(optimizer);
  record_if_it_is<optim::RMSprop, optim::RMSpropOptions>(optimizer);
  record_if_it_is<optim::SGD, optim::SGDOptions>(optimizer);
}

LoadedLr::LoadedLr(torch::optim::OptimizerOptions& options, double first, double loaded)
    : first_(first), loaded_(loaded) {
  options.set_lr(loaded);
  if (auto* changes = changes_of(options)) *changes = {};
}

bool LoadedLr::undo_repeated_decay(torch::optim::OptimizerOptions& options) const {
  const double now = options.get_lr();
  const LrChanges* const changes = changes_of(options);
  if (now == loaded_ || loaded_ == first_) return false;
  std::optional<double> lr = lr_without_repetition(first_, loaded_, now);
  if (changes != nullptr ? !changes->follow_a_scheduler() : !lr) return false;
  if (changes != nullptr && !lr && !changes->last_changed) lr = loaded_;
  if (changes == nullptr || !lr) {
    fail(
        "the loaded learning rate {} has become {} before the first step, which may repeat a decay "
        "that it already had. If you step a scheduler up to the saved count, call load again after "
        "that; make a change of your own before saving, or after one step",
        loaded_, now);
  }
  options.set_lr(*lr);
  return true;
}

}  // namespace deepshard::zero

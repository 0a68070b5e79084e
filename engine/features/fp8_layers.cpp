#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/engine/features/fp8_layers.h>
#include <deepshard/precision/fp8/linear.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/optim/parameter_groups.h>
#include <fmt/ranges.h>

namespace deepshard::engine {
namespace {

using Place = std::pair<torch_ext::StorageId, int64_t>;

Place place_of(const at::Tensor& tensor) {
  return {torch_ext::storage_id(tensor), tensor.storage_offset()};
}

/// Returns the elementwise maximum over the group's ranks. A NaN propagates.
at::Tensor largest_over(const Group& group, const at::Tensor& amaxes) {
  if (group.size() == 1) return amaxes;
  const at::Tensor all = amaxes.reshape({1, -1}).repeat({group.size(), 1});
  group.all_gather(all, {"step: FP8's largest magnitudes"});
  return all.amax(0).view_as(amaxes);
}

}  // namespace

/// Runs one forward pass's linear layers in FP8. It recognizes a layer's weight by its storage,
/// which transposes and slices share.
class Fp8Layers::Pass final : public precision::LinearOverride {
 public:
  Pass(const Fp8Layers& layers, bool trains)
      : scales_(layers.scales_), used_(layers.used_), trains_(trains) {
    const std::vector<at::Tensor>& all = layers.flat_.tensors();
    for (const at::Tensor& param : all)
      known_.try_emplace(place_of(param), -1, torch_ext::weak_storage(param));
    for (int64_t layer = 0; layer < std::ssize(layers.params_); ++layer)
      known_.at(place_of(all[layers.params_[layer]])).first = layer;
  }

  bool covers(const at::Tensor& tensor) const override { return layer_of(tensor) >= 0; }

  at::Tensor multiply(const at::Tensor& input, const at::Tensor& param,
                      const at::Tensor& addend) const override {
    const int64_t layer = layer_of(param);
    at::Tensor result = fp8::multiply(input, param, addend, {scales_, layer, trains_});
    if (result.defined()) (*used_)[layer] = 1;
    return result;
  }

 private:
  /// Returns the layer whose weight the tensor views, or -1. Frozen parameters may lie side by side
  /// in one storage.
  int64_t layer_of(const at::Tensor& tensor) const {
    if (!torch_ext::has_plain_storage(tensor)) return -1;
    const Place place = place_of(tensor);
    const auto found = known_.lower_bound(place);
    return found != known_.end() && found->first.first == place.first ? found->second.first : -1;
  }

  std::map<Place, std::pair<int64_t, torch_ext::WeakStorage>, std::greater<>> known_;
  std::shared_ptr<const fp8::Scales> scales_;
  std::shared_ptr<std::vector<char>> used_;
  bool trains_;
};

Fp8Layers::Fp8Layers(const Environment& environment, const zero::FlatParams& params,
                     const LossScaling& loss_scaling)
    : environment_(environment),
      loss_scaling_(loss_scaling),
      config_(environment.config.fp8),
      flat_(params),
      loss_factor_(loss_scaling.factor()) {
  for (size_t i = 0; i < params.params().size(); ++i) {
    if (params.tensors()[i].dim() == 2 &&
        !zero::fits_any(config_.exclude, params.params()[i].names))
      params_.push_back(i);
  }
  used_ = std::make_shared<std::vector<char>>(params_.size());
  restore([](const std::string&) { return at::Tensor(); });
}

void Fp8Layers::before_forward(ForwardOptions& options) {
  options.linear_mode = std::make_shared<Pass>(*this, options.trains);
}

void Fp8Layers::after_update(const Step& /*step*/) {
  if (!std::exchange(has_reported_, true)) environment_.log_lines(notes());
  advance_history();
  if (std::exchange(loss_factor_, loss_scaling_.factor()) != loss_scaling_.factor())
    scales_ = std::make_shared<fp8::Scales>(config_, scales_->history(), loss_factor_);
}

void Fp8Layers::save_state(checkpoints::StateDict& state) const {
  for (const auto& [name, scales] : report()) state.tensors["fp8/" + name] = scales.history;
}

/// A load of the parameters alone clears the history, because the old scales would not fit them.
void Fp8Layers::load_state(const checkpoints::LoadedState& state) {
  loss_factor_ = loss_scaling_.factor();
  restore([&](const std::string& name) { return state.tensor("fp8/" + name); });
}

/// Collective. Adds this step's largest magnitudes to the history of delayed scaling.
void Fp8Layers::advance_history() {
  if (config_.scaling != Fp8Scaling::delayed || params_.empty()) return;
  const at::Tensor amaxes = largest_over(
      flat_.mesh().tensor(), largest_over(flat_.mesh().data_and_sequence(), scales_->seen()));
  for (const size_t param : flat_.tied()) {
    const auto place = std::ranges::find(params_, param);
    if (place == params_.end()) continue;
    const at::Tensor amax = amaxes[place - params_.begin()];
    amax.copy_(largest_over(*flat_.tied_group_of(param), amax));
  }
  scales_ = std::make_shared<fp8::Scales>(config_, scales_->history_after(amaxes), loss_factor_);
}

/// Collective. Returns log lines that say which layers have run in FP8 so far, and which have not.
std::vector<std::string> Fp8Layers::notes() const {
  constexpr size_t kMostNamed = 10;
  std::vector<std::string> all;
  std::vector<std::string> used;
  for (size_t layer = 0; layer < params_.size(); ++layer) {
    all.push_back(flat_.params()[params_[layer]].name());
    if ((*used_)[layer] != 0) used.push_back(all.back());
  }
  const Group& world = flat_.mesh().world();
  used = comm::gather_names(world, used, "the FP8 layers");
  std::vector<std::string> others =
      comm::gather_names(flat_.mesh().pipeline(), all, "the matrices");
  if (used.empty())
    return {
        "warning: deepshard.fp8.enabled has had no effect: no linear layer that is not excluded "
        "has run inside Engine::forward"};
  std::ranges::sort(used);
  std::erase_if(others,
                [&](const std::string& name) { return std::ranges::binary_search(used, name); });

  std::vector<std::string> lines{fmt::format("note: {} layers multiply in FP8", used.size())};
  if (!others.empty())
    lines[0] +=
        fmt::format("; besides those excluded, these matrices do not: {}{}",
                    fmt::join(std::span(others).first(std::min(others.size(), kMostNamed)), ", "),
                    others.size() > kMostNamed ? ", ..." : "");
  const at::ScalarType type = fp8::type_for(fp8::Role::weight, config_.format);
  if (!fp8::multiplies_natively(flat_.device(), type, type))
    lines.emplace_back(
        "note: this device has no matmul for that FP8 format, so it gives FP8's numerics and "
        "memory, but not its speed");
  return lines;
}

std::map<std::string, Fp8Scales> Fp8Layers::report() const {
  const at::Tensor scales = scales_->scales().cpu();
  const at::Tensor history = scales_->history().cpu();
  std::map<std::string, Fp8Scales> all;
  for (int64_t layer = 0; layer < std::ssize(params_); ++layer) {
    if (scales[layer].any().item<bool>())
      all[flat_.params()[params_[layer]].name()] = {scales[layer].clone(), history[layer].clone()};
  }
  return all;
}

/// Rebuilds the scales. `history_of` returns a parameter's history, of any length, or an undefined
/// tensor.
void Fp8Layers::restore(const std::function<at::Tensor(const std::string&)>& history_of) {
  const bool delayed = config_.scaling == Fp8Scaling::delayed;
  const at::Tensor history =
      at::zeros({std::ssize(params_), fp8::kRoles, delayed ? config_.history : 1}, at::kFloat);
  for (int64_t layer = 0; delayed && layer < std::ssize(params_); ++layer) {
    for (const std::string& name : flat_.params()[params_[layer]].names) {
      const at::Tensor saved = history_of(name);
      if (!saved.defined()) continue;
      const int64_t length = std::min(saved.size(1), config_.history);
      history[layer].narrow(1, 0, length).copy_(saved.narrow(1, 0, length));
    }
  }
  scales_ = std::make_shared<fp8::Scales>(config_, history.to(flat_.device()), loss_factor_);
}

}  // namespace deepshard::engine

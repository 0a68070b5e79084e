#include <c10/util/ScopeExit.h>
#include <deepshard/comm/failure.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/engine/features/expert_balance.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/gradient_hooks.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>

#include <nlohmann/json.hpp>

namespace deepshard::engine {
namespace {

using Measure = parallel::Router::Measure;

constexpr std::string_view kMeasureFirst =
    "call Engine::measure_expert_load for each of the step's micro-batches before the first "
    "backward, or set deepshard.router_aux_loss_coef to 0";

double tokens_of(const at::Tensor& load) { return load[-1].item<double>(); }

}  // namespace

ExpertBalance::ExpertBalance(const Environment& environment, const ShardedModel& model)
    : mesh_(environment.mesh), model_(model) {
  const std::optional<double> coefficient = environment.config.experts.aux_loss_coef;
  const std::vector<ModelView::Module> modules = model.view().modules();
  std::map<std::string, std::shared_ptr<parallel::Router>> local;
  std::set<const parallel::Router*> seen;
  nlohmann::json described = nlohmann::json::object();
  for (const ModelView::Module& module : modules) {
    if (!module.router || !seen.insert(module.router.get()).second) continue;
    const std::string& name = modules[module.parent].path;
    local[name] = module.router;
    described[name] = {module.router->experts,
                       coefficient.value_or(module.router->options.aux_loss_coef)};
  }
  for (const std::string& text :
       comm::gather_text(mesh_.pipeline(), described.dump(), "the mixtures of experts"))
    described.update(nlohmann::json::parse(text));
  for (const auto& [name, facts] : described.items()) {
    layers_.push_back({name, facts[0], facts[1], local[name]});
    balances_ = balances_ || layers_.back().coefficient > 0;
  }
  if (coefficient && layers_.empty())
    environment.log(
        "warning: deepshard.router_aux_loss_coef has no effect: the model has no experts");
}

void ExpertBalance::set_measure(Measure measure) const {
  for (const Layer& layer : layers_) {
    if (layer.router) layer.router->measure = measure;
  }
}

void ExpertBalance::measure(const BackwardOptions& options, const std::function<void()>& forward) {
  if (!balances_) return;
  if (totals_) fail("the experts' load was measured after a backward pass; {}", kMeasureFirst);
  const at::NoGradGuard no_grad;
  const at::Device where = model_.device();
  const std::vector<at::Generator> generators = torch_ext::default_generators({&where, 1});
  const torch_ext::GeneratorGuard restored(generators);
  for (size_t i = 0; i < generator_states_.size(); ++i)
    torch_ext::set_state(generators[i], generator_states_[i]);
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  for (const ModelView::Tensor& buffer : model_.view().buffers()) {
    if (torch_ext::has_plain_storage(buffer.tensor) && buffer.tensor.is_non_overlapping_and_dense())
      buffers.emplace_back(buffer.tensor, buffer.tensor.clone());
  }
  set_measure(options.count == 0 ? Measure::nothing : Measure::in_forward);
  const auto done = c10::make_scope_exit([&] { set_measure(Measure::nothing); });
  forward();
  for (const auto& [buffer, values] : buffers) buffer.copy_(values);
  generator_states_.resize(generators.size());
  std::ranges::transform(generators, generator_states_.begin(), torch_ext::state_of);
  const auto count = static_cast<double>(options.count.value_or(1));
  measured_count_ = options.scale_wrt_gas ? measured_count_.value_or(0) + count : 1;
}

/// Collective. Takes the loads out of the routers.
ExpertBalance::Totals ExpertBalance::take_totals(double count) const {
  const double tensor_ranks = mesh_.tensor().size();
  std::vector<at::Tensor> parts;
  std::vector<int64_t> lengths;
  for (const Layer& layer : layers_) {
    const at::Tensor load = layer.router ? std::exchange(layer.router->load, {}) : at::Tensor();
    // Tensor-parallel ranks that hold the same tokens count them once.
    const bool counts =
        load.defined() && (layer.router->token_ranks > 1 || mesh_.tensor().rank() == 0);
    lengths.push_back(2 * layer.experts + 1);
    parts.push_back(counts ? load.cpu() : at::zeros({lengths.back()}, at::kDouble));
  }
  parts.push_back(at::full({1}, count, at::kDouble));
  const at::Tensor sums = at::cat(parts);
  mesh_.world().all_reduce(sums, {"the experts' load"});
  return {sums.slice(0, 0, -1).split_with_sizes(lengths),
          sums[-1].item<double>() / tensor_ranks / mesh_.pipeline().size()};
}

void ExpertBalance::finish_measuring() {
  if (measured_count_ && !totals_) totals_ = take_totals(*measured_count_);
}

at::Tensor ExpertBalance::pooled(const Totals& totals, int64_t experts) const {
  at::Tensor sum = at::zeros({2 * experts + 1}, at::kDouble);
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i].experts == experts) sum.add_(totals.loads[i]);
  }
  return sum;
}

void ExpertBalance::check_backward(const GradAccumulator& accumulator) const {
  if (balances_ && !measured_count_ && !accumulator.is_empty())
    fail("the balancing loss needs the experts' load over the whole optimizer step; {}",
         kMeasureFirst);
}

/// Such a term would cover only this rank's experts, and would lack this rank's weight in the mean.
void ExpertBalance::refuse_other_uses_of_experts(const at::Tensor& loss) const {
  const zero::FlatParams& flat = model_.params();
  std::unordered_map<torch_ext::TensorId, size_t> divided;
  for (size_t i = 0; i < flat.tensors().size(); ++i) {
    if (flat.placement_of(i).is_expert_parallel())
      divided[torch_ext::tensor_id(flat.tensors()[i])] = i;
  }
  for (const at::Tensor& leaf : torch_ext::leaves_before_marks(loss)) {
    if (const auto found = divided.find(torch_ext::tensor_id(leaf)); found != divided.end())
      fail(
          "the loss uses {} outside its mixture of experts, but each rank has only some of those "
          "experts; leave them out of that term, and penalize them with the optimizer's "
          "weight_decay",
          flat.params()[found->second].name());
  }
}

void ExpertBalance::measure_from_graph(const at::Tensor& loss) const {
  parallel::add_loads_in_graph(loss);
  for (const Layer& layer : layers_) {
    if (layer.router && layer.router->ran_outside_graph && !layer.router->load.defined())
      fail(
          "the balancing loss needs the load of {}, which is frozen with all layers before it, or "
          "is "
          "in a reentrant checkpoint; {}",
          layer.name, kMeasureFirst);
  }
}

void ExpertBalance::before_backward(const BackwardPassInfo& pass) {
  if (mesh_.expert().size() > 1) refuse_other_uses_of_experts(pass.loss);
  if (balances_ && !measured_count_) {
    if (pass.count != 0) measure_from_graph(pass.loss);
    totals_ = take_totals(pass.count);
  }
  finish_measuring();
  if (pass.count == 0) return;
  if (!pass.is_reference) set_measure(Measure::in_backward);
  if (!totals_) return;
  std::map<int64_t, at::Tensor> slopes;  // by the number of experts
  for (const auto& [name, experts, coefficient, router] : layers_) {
    if (!router || coefficient == 0) continue;
    at::Tensor& slope = slopes[experts];
    if (!slope.defined()) {
      const at::Tensor load = pooled(*totals_, experts);
      // The engine will weigh this pass's gradient by its share of the count, so that is undone.
      const double factor = static_cast<double>(experts) /
                            std::pow(std::max(1.0, tokens_of(load)), 2) * totals_->count /
                            pass.count * pass.loss_factor;
      slope = device::move_to(load.slice(0, 0, experts).mul(factor), model_.device(), at::kDouble);
    }
    router->balancing_gradient = slope.mul(coefficient);
  }
}

void ExpertBalance::after_backward() {
  set_measure(Measure::nothing);
  for (const Layer& layer : layers_) {
    if (!layer.router) continue;
    layer.router->balancing_gradient.reset();
    layer.router->ran_outside_graph = false;
  }
}

double ExpertBalance::loss_of(const Totals& totals) const {
  double loss = 0;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const int64_t experts = layers_[i].experts;
    const at::Tensor load = pooled(totals, experts);
    loss += layers_[i].coefficient * static_cast<double>(experts) *
            load.slice(0, 0, experts).dot(totals.loads[i].slice(0, experts, -1)).item<double>() /
            std::pow(std::max(1.0, tokens_of(load)), 2);
  }
  return loss;
}

void ExpertBalance::after_reduce(Step& step) {
  if (layers_.empty()) return;
  const Totals trained = take_totals(0);
  const std::optional<Totals> expected = totals_;
  clear();
  for (size_t i = 0; i < layers_.size(); ++i) {
    // Backward does not reach a layer that is frozen, with all before it.
    const bool was_reached = tokens_of(trained.loads[i]) > 0;
    if (expected && (expected->count != step.totals.count ||
                     (was_reached && tokens_of(trained.loads[i]) != tokens_of(expected->loads[i]))))
      fail<comm::AllRanksError>(
          "the balancing loss was computed for other micro-batches or counts than the step has "
          "trained on; {}",
          kMeasureFirst);
    if (!expected && !was_reached) continue;
    const at::Tensor counts =
        (was_reached ? trained : *expected).loads[i].slice(0, 0, layers_[i].experts).to(at::kLong);
    step.expert_load[layers_[i].name].assign(counts.const_data_ptr<int64_t>(),
                                             counts.const_data_ptr<int64_t>() + counts.numel());
  }
  if (expected) step.aux_loss = loss_of(*expected);
}

void ExpertBalance::clear() {
  measured_count_.reset();
  generator_states_.clear();
  totals_.reset();
  for (const Layer& layer : layers_) {
    if (layer.router) layer.router->load.reset();
  }
}

}  // namespace deepshard::engine

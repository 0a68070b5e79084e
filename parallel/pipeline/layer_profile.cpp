#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones_like.h>
#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/optimizers.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/device/streams.h>
#include <deepshard/model_view/module_view.h>
#include <deepshard/parallel/pipeline/balance.h>
#include <deepshard/parallel/pipeline/layer_profile.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/precision/casts.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <deepshard/torch_ext/storages.h>
#include <torch/autograd.h>

namespace deepshard::pipeline {
namespace {

template <class Visit>
void for_each_value(LayerIO& io, const Visit& visit) {
  for (at::Tensor& value : io.flow) {
    if (value.defined()) visit(value);
  }
  for (auto& [skip, value] : io.skips) {
    if (value.defined()) visit(value);
  }
}

/// Measures the cost of each layer on a temporary copy of it.
class LayerProfiler {
 public:
  LayerProfiler(const LayerList& layer_list, const Config& config)
      : layer_list_(layer_list), config_(config), where_(layer_list.device().value_or(at::kCPU)) {}

  std::vector<double> costs(PipelinePartition measure) {
    const torch_ext::ForkRngGuard rng_guard(0, where_);
    const at::AutoGradMode with_gradients(true);
    const activation::NoCheckpointGuard direct;
    if (measure != PipelinePartition::parameters) take_sample();
    std::vector<double> costs;
    for (size_t layer = 0; layer < layer_list_.size(); ++layer) {
      build(layer);
      costs.push_back(measure == PipelinePartition::time     ? seconds(layer)
                      : measure == PipelinePartition::memory ? bytes(layer)
                                                             : elements());
      discard(layer);
    }
    return costs;
  }

 private:
  void take_sample() {
    const std::optional<MicroBatch>& sample = layer_list_.sample();
    if (!sample)
      fail("pipeline.partition needs a micro-batch to measure; call Pipeline::set_sample");
    io_.flow = placed(sample->inputs);
    targets_ = placed(sample->targets);
  }

  Values placed(Values values) const {
    for (at::Tensor& value : values) {
      if (value.defined()) value = device::move_to(value, where_, value.scalar_type());
    }
    return values;
  }

  void build(size_t layer) {
    module_ = layer_list_.make(layer, 0);
    if (!module_) return;
    for (const ModelView::Module& owner : ModuleView(module_, layer_list_[layer].name).modules()) {
      for (const auto& [name, param, shard] : owner.parameters) {
        param.set_data(param.to(precision::param_type(config_.precision, owner, param, name)));
        precision::mark_parameter(param);
        params_.push_back(param);
      }
    }
  }

  /// Frees the layer's copy. The application may have kept a pointer to it, and must not compute
  /// with it.
  void discard(size_t layer) {
    for_each_value(io_, [](at::Tensor& value) {
      value = value.detach().clone().requires_grad_(value.requires_grad());
    });
    module_.reset();
    for (const at::Tensor& param : std::exchange(params_, {})) {
      if (!param.requires_grad() || param.use_count() == 1 || !torch_ext::has_plain_storage(param))
        continue;
      param.set_data(torch_ext::unallocated_like(param, param.scalar_type()));
      torch_ext::free_storage(
          param.storage(),
          fmt::format("This parameter is from a trial copy of layer {}. Use only the "
                      "modules of this rank's stage, through Engine::model.",
                      layer_list_[layer].name));
    }
  }

  /// Runs the layer on copies of its inputs, which it may modify in place.
  LayerIO forward(size_t layer) const {
    LayerIO copies = io_;
    for_each_value(copies, [](at::Tensor& value) { value = value.clone(); });
    const torch_ext::NoAutocastCacheGuard casts;
    const precision::MixedTypeGuard types;
    const precision::AutocastGuard autocast(precision::autocast_type(config_.precision, where_),
                                            where_);
    return layer_list_.run(layer, module_.get(), std::move(copies), targets_);
  }

  void backward(LayerIO& results) {
    Values roots;
    Values seeds;
    Values leaves = params_;
    for_each_value(results, [&](const at::Tensor& value) {
      if (!value.requires_grad()) return;
      roots.push_back(value);
      seeds.push_back(at::ones_like(value));
    });
    for_each_value(io_, [&](const at::Tensor& value) { leaves.push_back(value); });
    std::erase_if(leaves, [](const at::Tensor& leaf) { return !leaf.requires_grad(); });
    if (!roots.empty() && !leaves.empty())
      torch::autograd::grad(roots, leaves, seeds, false, false, /*allow_unused=*/true);
  }

  double elements() const {
    double sum = 0;
    for (const at::Tensor& param : params_) sum += static_cast<double>(param.numel());
    return sum;
  }

  /// Returns the best time of a few rounds, the first of which also warms up.
  double seconds(size_t layer) {
    using Clock = std::chrono::steady_clock;
    std::chrono::duration<double> best = std::chrono::hours(24);
    LayerIO results;
    for (int round = 0; round < 4; ++round) {
      device::synchronize(where_);
      const Clock::time_point start = Clock::now();
      results = forward(layer);
      backward(results);
      device::synchronize(where_);
      best = std::min<decltype(best)>(best, Clock::now() - start);
    }
    io_ = std::move(results);
    return best.count();
  }

  /// Returns the bytes that backward needs for one micro-batch, plus those of each trained
  /// parameter with its gradient and optimizer state.
  double bytes(size_t layer) {
    const double per_element = 4 * (2 + config::moments_of(config_.optimizer));
    std::map<const void*, double> storages;
    const auto size_of = [&](const at::Tensor& tensor) -> double& {
      return storages[torch_ext::storage_id(tensor)];
    };
    LayerIO results;
    {
      const torch_ext::SavedTensorHooksGuard saving([&](const at::Tensor& tensor) {
        if (torch_ext::has_plain_storage(tensor))
          size_of(tensor) = static_cast<double>(tensor.storage().nbytes());
        return [value = tensor.tensor_data()] { return at::Tensor(value); };
      });
      results = forward(layer);
    }
    for (const at::Tensor& param : params_) {
      if (torch_ext::has_plain_storage(param))
        size_of(param) =
            static_cast<double>(param.numel()) *
            (param.requires_grad() ? per_element : static_cast<double>(param.element_size()));
    }
    io_ = std::move(results);
    double sum = 0;
    for (const auto& [storage, size] : storages) sum += size;
    return sum;
  }

  const LayerList& layer_list_;
  const Config& config_;
  at::Device where_;
  LayerIO io_;  // leaves
  Values targets_;
  std::shared_ptr<torch::nn::Module> module_;
  Values params_;
};

std::vector<double> costs_of(const LayerList& layer_list, const Config& config) {
  const PipelinePartition measure = config.pipeline.partition;
  std::vector<double> costs(layer_list.size(), 1);
  if (measure == PipelinePartition::uniform) return costs;
  if (measure != PipelinePartition::best) return LayerProfiler(layer_list, config).costs(measure);
  bool declared = false;
  for (size_t layer = 0; layer < layer_list.size(); ++layer) {
    declared = declared || layer_list[layer].options.cost;
    costs[layer] = layer_list[layer].options.cost.value_or(0);
  }
  return declared ? costs : LayerProfiler(layer_list, config).costs(PipelinePartition::parameters);
}

}  // namespace

std::vector<int64_t> choose_balance(const LayerList& layer_list, const Config& config,
                                    const Mesh& mesh) {
  const int stages = mesh.pipeline().size();
  const std::vector<int64_t>& given = config.pipeline.balance;
  std::vector<int64_t> lengths(stages, static_cast<int64_t>(layer_list.size()));
  comm::fail_together(
      mesh.world(),
      [&] {
        require_fit(given, static_cast<int64_t>(layer_list.size()), stages);
        if (stages == 1 || mesh.pipeline().rank() > 0 || mesh.data().rank() > 0) return;
        lengths = given.empty() ? balance_by(costs_of(layer_list, config), stages) : given;
      },
      "the balance");
  mesh.world().broadcast(at::from_blob(lengths.data(), {stages}, at::kLong), 0, {"the balance"});
  return lengths;
}

}  // namespace deepshard::pipeline

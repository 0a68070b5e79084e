#include <ATen/ops/zeros.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/cpu/allocator.h>
#include <deepshard/device/storages.h>
#include <deepshard/engine/shards.h>
#include <deepshard/parallel/random.h>
#include <deepshard/parallel/sync_batch_norm.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/leaf_modules.h>
#include <deepshard/zero/ties.h>

#include <numeric>

namespace deepshard::engine {

Shards::Shards(const Engine::Factory& factory, const Config& config, const Mesh& mesh,
               const Options& options, const Log& log) {
  const OptimizerFactory& own = options.optimizer;
  std::optional<zero::Builder> builder;
  zero::Inventory inventory = build(factory, config, mesh, builder);
  std::set<std::string> narrowed;
  for (const zero::NamedTensor& weight : inventory.weights) {
    if (std::cmp_less(c10::elementSize(weight.type), weight.tensor.element_size()))
      narrowed.insert(weight.name());
  }
  comm::across_stages(mesh, [&] {
    weights = std::make_unique<zero::FlatWeights>(std::move(inventory), config.zero, mesh, *homes,
                                                  builder ? &*builder : nullptr);
  });
  zero::require_equal_ties(*weights,
                           "starts differently on different stages; let its layer draw only from "
                           "LibTorch's default generator");
  builder.reset();
  device = weights->device();
  for (const at::Tensor& weight : model->parameters()) {
    if (weight.defined()) device::mark_parameter(weight);
  }
  if (config.sync_batch_norm && mesh.data().size() > 1)
    batch_norm = [data = mesh.data()](const auto& call) {
      return parallel::sync_batch_norm(call, data);
    };
  parallel::align_generators(mesh.tensor(), device);
  if (config.cpu.caching_allocator) device::cpu::tensor_arena().trim(0);

  gatherer = std::make_unique<zero::Gatherer>(*weights, config.zero, homes->ledger);
  set_leaf_modules(config, log);
  edits = std::make_unique<zero::Edits>(*weights);
  frozen = std::make_unique<zero::FrozenWeights>(*weights, *gatherer, std::move(narrowed));
  grad_guard = std::make_unique<zero::GradGuard>(*weights);
  if (config.fp8.enabled) fp8 = std::make_unique<Fp8Layers>(config.fp8, *weights);
  comm::fail_together(mesh.world(), [&] {
    if (own && (homes->optimizer.offloads(device) || homes->weights.offloads(device))) {
      fail(
          "the program's own optimizer cannot be offloaded; turn offload off, or use the config's "
          "optimizer");
    }
    gradients = std::make_unique<zero::Gradients>(*weights, *gatherer, config, homes->optimizer);
    if (own) {
      own_optimizer = std::make_unique<zero::OwnOptimizer>(*weights, own);
    } else {
      optimizer = std::make_unique<zero::Optimizer>(*weights, settings, config, homes->optimizer);
    }
  });
  const int64_t obeys = optimizer && optimizer->obeys_gates() ? 1 : 0;
  obey_gates = std::ranges::min(
                   comm::gather_numbers(mesh.pipeline(), std::array{obeys}, "the optimizers")) == 1;
  report(config, options.verbose, log);
}

zero::Inventory Shards::build(const Engine::Factory& factory, const Config& config,
                              const Mesh& mesh, std::optional<zero::Builder>& builder) {
  comm::fail_together(mesh.world(), [&] {
    homes = std::make_unique<zero::Homes>(config.zero);
    if (zero::gathers_weights(config.zero, mesh.data())) builder.emplace(config.zero, mesh.data());
  });
  // The ranks of a tensor group cut their shards from one model.
  parallel::align_generators(mesh.tensor(), at::kCPU);
  zero::Inventory inventory;
  comm::fail_together(mesh.world(), [&] {
    {
      std::optional<device::WatchScope> watching;
      if (builder) watching.emplace(*builder);
      model = factory(mesh);
    }
    if (!model) fail("the model is null");
    if (mesh.pipeline().size() > 1 && model->as<Pipeline>() == nullptr)
      fail(
          "pipeline.stages is {}, but the model is not a list of layers; make it a "
          "deepshard::Pipeline, or remove that key",
          mesh.pipeline().size());
  });
  if (auto* layers = model->as<Pipeline>())
    stage = std::make_unique<pipeline::Stage>(*layers, config, mesh, group_options(config),
                                              builder ? &*builder : nullptr);
  comm::fail_together(mesh.world(), [&] {
    inventory = zero::take_inventory(*model, config.precision, mesh.tensor(),
                                     stage ? stage->device() : std::nullopt);
    for (zero::NamedTensor& weight : inventory.weights) weight.holders = holders_of(weight.name());
    settings = zero::assign_groups(inventory, config);
  });
  check_whole_model(inventory, config, mesh);
  comm::across_stages(mesh,
                      [&] { comm::require_same(mesh.stage(), inventory.describe(), "the model"); });
  return inventory;
}

/// What no stage can tell alone.
void Shards::check_whole_model(const zero::Inventory& inventory, const Config& config,
                               const Mesh& mesh) const {
  std::vector<std::string> names;
  int64_t trained = 0;
  for (const auto* list : {&inventory.constants, &inventory.weights}) {
    for (const zero::NamedTensor& weight : *list) {
      names.insert(names.end(), weight.names.begin(), weight.names.end());
      trained += weight.tensor.requires_grad() ? 1 : 0;
    }
  }
  names = comm::gather_names(mesh.pipeline(), names, "the weights' names");
  const std::vector<std::string> buffers =
      comm::gather_names(mesh.pipeline(), model->named_buffers().keys(), "the buffers' names");
  const auto each = [&](int64_t mine) {
    return comm::gather_numbers(mesh.pipeline(), std::array{mine}, "the stages");
  };
  trained = std::ranges::max(each(trained));
  const std::vector<int64_t> devices = each(static_cast<int64_t>(inventory.device.type()));
  comm::fail_together(mesh.world(), [&] {
    if (trained == 0)
      fail("the model has no weight that needs a gradient; register its modules and parameters");
    if (std::ranges::min(devices) != std::ranges::max(devices))
      fail("the stages are on different kinds of device; move the whole pipeline with to()");
    zero::require_matches(names, buffers, config);
  });
}

const Group* Shards::holders_of(const std::string& name) const {
  if (!stage) return nullptr;
  for (const auto& [layer, holders] : stage->ties()) {
    if (name.starts_with(layer + ".")) return &holders;
  }
  return nullptr;
}

void Shards::report(const Config& config, bool verbose, const Log& log) const {
  const Group& stages = weights->mesh().pipeline();
  // A group chooses its transport with its first tensor.
  if (stages.size() > 1) stages.all_reduce(at::zeros({1}, device), {"the stages' devices"});
  report_transport(config, weights->mesh(), device, log);
  for (int i = 0; stages.size() > 1 && i < stages.size(); ++i)
    log(fmt::format("pipeline stage {}: {}", i, stage->layers_of(i)));
  for (const auto& [name, uses] : stage ? stage->repeated() : std::map<std::string, int>())
    log(fmt::format("note: {} layers are named {}, and share one module", uses, name));
  const auto on_any_stage = [&](bool zero::Bucket::* trait) {
    const int64_t mine = std::ranges::count(weights->buckets(), true, trait);
    return std::ranges::max(comm::gather_numbers(stages, std::array{mine}, "the buckets")) > 0;
  };
  if (weights->mesh().tensor().size() > 1 && !on_any_stage(&zero::Bucket::split)) {
    log("warning: tensor_parallel.autotp_size: the model has no tensor-parallel layer, so the "
        "ranks of each group repeat the same work");
  }
  const auto names =
      comm::gather_names(stages, model->named_parameters().keys(), "the weights' names");
  for (const std::string& pattern : config.precision.keep_in_fp32) {
    if (!zero::fits_any({"*" + pattern + "*"}, names))
      log(fmt::format(R"(warning: data_types.keep_in_fp32_modules: "{}" matches no weight)",
                      pattern));
  }
  if (verbose && weights->shares_memory()) {
    log("note: the ranks read each other's weight shards in shared memory, so stage 3's prefetch "
        "size, live limit and reuse distance have nothing to do");
  }
  if (config.zero.stage == 3 && !on_any_stage(&zero::Bucket::gathered)) {
    log(weights->sharded()
            ? "note: stage 3 shards no weight: none is above stage3_param_persistence_threshold"
            : "note: stage 3 shards no weight: there is one data-parallel rank");
  }
}

void Shards::set_leaf_modules(const Config& config, const Log& log) const {
  const LeafModuleConfig& wanted = config.zero.leaf_module;
  if (config.zero.stage != 3 || wanted == LeafModuleConfig()) return;
  const zero::LeafModules leaves(*model, wanted, *weights);
  gatherer->set_leaf_modules(leaves.buckets);
  const std::vector<std::string> matched =
      comm::gather_names(weights->mesh().pipeline(), leaves.matched, "the leaf modules");
  for (const auto* entries : {&wanted.classes, &wanted.names, &wanted.name_suffixes}) {
    for (const std::string& entry : *entries) {
      if (std::ranges::count(matched, entry) == 0)
        log(fmt::format(R"(warning: zero_optimization.leaf_module: "{}" matches no module)",
                        entry));
    }
  }
}

void Shards::wake(const std::vector<bool>& also) {
  for (const size_t bucket : weights->wake(also)) {
    if (own_optimizer) {
      fail(
          "weight {} was frozen when the engine was created, so the program's own optimizer does "
          "not have it; create the engine with it trainable, and freeze it afterwards",
          weights->weights()[weights->buckets()[bucket].layout.members.front().item].name());
    }
    gradients->wake(bucket);
    optimizer->wake(bucket);
  }
}

void Shards::update(const std::vector<bool>& used, double gradient_scale,
                    const config::Rates& rates) {
  const at::NoGradGuard no_grad;
  if (own_optimizer) {
    own_optimizer->update(*gradients, used, gradient_scale);
  } else {
    optimizer->update(*gradients, used, gradient_scale, rates);
  }
  spread(used);
}

void Shards::update_if(const at::Tensor& gate, const std::vector<bool>& used,
                       const config::Rates& rates) {
  const at::NoGradGuard no_grad;
  optimizer->update_if(gate, *gradients, used, rates);
  spread(used);
}

void Shards::spread(const std::vector<bool>& changed) const {
  const Group& data = weights->mesh().data();
  for (const zero::Bucket& bucket : weights->buckets()) {
    bool any = false;
    for (const zero::Member& member : bucket.layout.members) {
      if (!changed[member.item]) continue;
      device::mark_written(weights->tensors()[member.item]);
      any = true;
    }
    if (any && weights->sharded() && !bucket.gathered && !bucket.dormant)
      data.all_gather(bucket.whole, {"step: updated weights"});
  }
  if (weights->shares_memory()) data.barrier("step: updated weights");
}

std::vector<size_t> Shards::buckets_of(const std::vector<at::Tensor>& tensors) const {
  std::vector<size_t> buckets(tensors.empty() ? weights->buckets().size() : 0);
  std::iota(buckets.begin(), buckets.end(), 0);
  for (size_t i = 0; i < weights->tensors().size(); ++i) {
    const auto is_this = [&](const at::Tensor& tensor) {
      return tensor.defined() && device::have_one_storage(tensor, weights->tensors()[i]);
    };
    if (std::ranges::any_of(tensors, is_this)) buckets.push_back(weights->weights()[i].bucket);
  }
  return buckets;
}

}  // namespace deepshard::engine

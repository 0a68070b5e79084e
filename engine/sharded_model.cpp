#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/sharded_model.h>
#include <deepshard/parallel/sync_batch_norm.h>
#include <deepshard/parallel/tensor/random.h>
#include <deepshard/precision/casts.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/leaf_modules.h>
#include <deepshard/zero/params/ties.h>

#include <numeric>

namespace deepshard::engine {

ShardedModel::ShardedModel(const Engine::Factory& factory, const Config& config, const Mesh& mesh,
                           const Options& options, const Log& log) {
  const OptimizerFactory& own = options.optimizer;
  std::optional<zero::ShardedInit> sharded_init;
  zero::ParamList param_list = build(factory, config, mesh, sharded_init);
  std::set<std::string> narrowed;
  for (const zero::NamedTensor& param : param_list.params) {
    if (std::cmp_less(c10::elementSize(param.type), param.tensor.element_size()))
      narrowed.insert(param.name());
  }
  comm::across_stages(mesh, [&] {
    params =
        std::make_unique<zero::FlatParams>(std::move(param_list), config.zero, mesh, *allocators,
                                           sharded_init ? &*sharded_init : nullptr);
  });
  zero::require_equal_ties(*params,
                           "starts differently on different stages; let its layer draw only from "
                           "LibTorch's default generator");
  sharded_init.reset();
  device = params->device();
  for (const at::Tensor& param : model->parameters()) {
    if (param.defined()) precision::mark_parameter(param);
  }
  if (config.sync_batch_norm && mesh.data().size() > 1)
    batch_norm = [data = mesh.data()](const auto& call) {
      return parallel::sync_batch_norm(call, data);
    };
  parallel::align_generators(mesh.tensor(), device);
  if (config.cpu.caching_allocator) torch_ext::tensor_arena().trim(0);

  gatherer = std::make_unique<zero::ParamGatherer>(*params, config.zero, allocators->tracker);
  set_leaf_modules(config, log);
  edits = std::make_unique<zero::ParamChangeTracker>(*params);
  frozen = std::make_unique<zero::FrozenParams>(*params, *gatherer, std::move(narrowed));
  grad_guard = std::make_unique<zero::GradGuard>(*params);
  if (config.fp8.enabled) fp8 = std::make_unique<Fp8Layers>(config.fp8, *params);
  comm::fail_together(mesh.world(), [&] {
    if (own && (allocators->optimizer.offloads(device) || allocators->params.offloads(device))) {
      fail(
          "the program's own optimizer cannot be offloaded; turn offload off, or use the config's "
          "optimizer");
    }
    gradients =
        std::make_unique<zero::GradReducer>(*params, *gatherer, config, allocators->optimizer);
    if (own) {
      client_optimizer = std::make_unique<zero::ClientOptimizer>(*params, own);
    } else {
      optimizer =
          std::make_unique<zero::FusedOptimizer>(*params, settings, config, allocators->optimizer);
    }
  });
  const int64_t obeys = optimizer && optimizer->supports_device_skip() ? 1 : 0;
  supports_device_skip = std::ranges::min(comm::gather_numbers(mesh.pipeline(), std::array{obeys},
                                                               "the optimizers")) == 1;
  report(config, options.verbose, log);
}

zero::ParamList ShardedModel::build(const Engine::Factory& factory, const Config& config,
                                    const Mesh& mesh,
                                    std::optional<zero::ShardedInit>& sharded_init) {
  comm::fail_together(mesh.world(), [&] {
    allocators = std::make_unique<zero::OffloadAllocators>(config.zero);
    if (zero::gathers_params(config.zero, mesh.data()))
      sharded_init.emplace(config.zero, mesh.data());
  });
  // The ranks of a tensor group cut their shards from one model.
  parallel::align_generators(mesh.tensor(), at::kCPU);
  zero::ParamList param_list;
  comm::fail_together(mesh.world(), [&] {
    {
      std::optional<torch_ext::DispatchModeGuard> mode_guard;
      if (sharded_init) mode_guard.emplace(*sharded_init);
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
                                              sharded_init ? &*sharded_init : nullptr);
  comm::fail_together(mesh.world(), [&] {
    param_list = zero::list_params(*model, config.precision, mesh.tensor(),
                                   stage ? stage->device() : std::nullopt);
    for (zero::NamedTensor& param : param_list.params)
      param.tied_group = tied_group_of(param.name());
    settings = zero::assign_groups(param_list, config);
  });
  check_full_model(param_list, config, mesh);
  comm::across_stages(
      mesh, [&] { comm::require_same(mesh.stage(), param_list.describe(), "the model"); });
  return param_list;
}

/// What no stage can tell alone.
void ShardedModel::check_full_model(const zero::ParamList& param_list, const Config& config,
                                    const Mesh& mesh) const {
  std::vector<std::string> names;
  int64_t trained = 0;
  for (const auto* list : {&param_list.constants, &param_list.params}) {
    for (const zero::NamedTensor& param : *list) {
      names.insert(names.end(), param.names.begin(), param.names.end());
      trained += param.tensor.requires_grad() ? 1 : 0;
    }
  }
  names = comm::gather_names(mesh.pipeline(), names, "the weights' names");
  const std::vector<std::string> buffers =
      comm::gather_names(mesh.pipeline(), model->named_buffers().keys(), "the buffers' names");
  const auto each = [&](int64_t mine) {
    return comm::gather_numbers(mesh.pipeline(), std::array{mine}, "the stages");
  };
  trained = std::ranges::max(each(trained));
  const std::vector<int64_t> devices = each(static_cast<int64_t>(param_list.device.type()));
  comm::fail_together(mesh.world(), [&] {
    if (trained == 0)
      fail("the model has no weight that needs a gradient; register its modules and parameters");
    if (std::ranges::min(devices) != std::ranges::max(devices))
      fail("the stages are on different kinds of device; move the whole pipeline with to()");
    zero::require_matches(names, buffers, config);
  });
}

const Group* ShardedModel::tied_group_of(const std::string& name) const {
  if (!stage) return nullptr;
  for (const auto& [layer, tied_group] : stage->ties()) {
    if (name.starts_with(layer + ".")) return &tied_group;
  }
  return nullptr;
}

void ShardedModel::report(const Config& config, bool verbose, const Log& log) const {
  const Group& stages = params->mesh().pipeline();
  // A group chooses its transport with its first tensor.
  if (stages.size() > 1) stages.all_reduce(at::zeros({1}, device), {"the stages' devices"});
  report_transport(config, params->mesh(), device, log);
  for (int i = 0; stages.size() > 1 && i < stages.size(); ++i)
    log(fmt::format("pipeline stage {}: {}", i, stage->layers_of(i)));
  for (const auto& [name, uses] : stage ? stage->repeated() : std::map<std::string, int>())
    log(fmt::format("note: {} layers are named {}, and share one module", uses, name));
  const auto on_any_stage = [&](bool zero::Bucket::* trait) {
    const int64_t mine = std::ranges::count(params->buckets(), true, trait);
    return std::ranges::max(comm::gather_numbers(stages, std::array{mine}, "the buckets")) > 0;
  };
  if (params->mesh().tensor().size() > 1 && !on_any_stage(&zero::Bucket::split)) {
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
  if (verbose && params->shares_memory()) {
    log("note: the ranks read each other's weight shards in shared memory, so stage 3's prefetch "
        "size, live limit and reuse distance have nothing to do");
  }
  if (config.zero.stage == 3 && !on_any_stage(&zero::Bucket::gathered)) {
    log(params->sharded()
            ? "note: stage 3 shards no weight: none is above stage3_param_persistence_threshold"
            : "note: stage 3 shards no weight: there is one data-parallel rank");
  }
}

void ShardedModel::set_leaf_modules(const Config& config, const Log& log) const {
  const LeafModuleConfig& wanted = config.zero.leaf_module;
  if (config.zero.stage != 3 || wanted == LeafModuleConfig()) return;
  const zero::LeafModules leaves(*model, wanted, *params);
  gatherer->set_leaf_modules(leaves.buckets);
  const std::vector<std::string> matched =
      comm::gather_names(params->mesh().pipeline(), leaves.matched, "the leaf modules");
  for (const auto* entries : {&wanted.classes, &wanted.names, &wanted.name_suffixes}) {
    for (const std::string& entry : *entries) {
      if (std::ranges::count(matched, entry) == 0)
        log(fmt::format(R"(warning: zero_optimization.leaf_module: "{}" matches no module)",
                        entry));
    }
  }
}

void ShardedModel::unfreeze(const std::vector<bool>& also) {
  for (const size_t bucket : params->unfreeze(also)) {
    if (client_optimizer) {
      fail(
          "weight {} was frozen when the engine was created, so the program's own optimizer does "
          "not have it; create the engine with it trainable, and freeze it afterwards",
          params->params()[params->buckets()[bucket].layout.members.front().item].name());
    }
    gradients->unfreeze(bucket);
    optimizer->unfreeze(bucket);
  }
}

void ShardedModel::update(const std::vector<bool>& used, double gradient_scale,
                          const config::Hyperparams& rates) {
  const at::NoGradGuard no_grad;
  if (client_optimizer) {
    client_optimizer->update(*gradients, used, gradient_scale);
  } else {
    optimizer->update(*gradients, used, gradient_scale, rates);
  }
  spread(used);
}

void ShardedModel::update_if(const at::Tensor& decision, const std::vector<bool>& used,
                             const config::Hyperparams& rates) {
  const at::NoGradGuard no_grad;
  optimizer->update_if(decision, *gradients, used, rates);
  spread(used);
}

void ShardedModel::spread(const std::vector<bool>& changed) const {
  const Group& data = params->mesh().data();
  for (const zero::Bucket& bucket : params->buckets()) {
    bool any = false;
    for (const zero::Member& member : bucket.layout.members) {
      if (!changed[member.item]) continue;
      torch_ext::mark_written(params->tensors()[member.item]);
      any = true;
    }
    if (any && params->sharded() && !bucket.gathered && !bucket.frozen)
      data.all_gather(bucket.full, {"step: updated weights"});
  }
  if (params->shares_memory()) data.barrier("step: updated weights");
}

std::vector<size_t> ShardedModel::buckets_of(const std::vector<at::Tensor>& tensors) const {
  std::vector<size_t> buckets(tensors.empty() ? params->buckets().size() : 0);
  std::iota(buckets.begin(), buckets.end(), 0);
  for (size_t i = 0; i < params->tensors().size(); ++i) {
    const auto is_this = [&](const at::Tensor& tensor) {
      return tensor.defined() && torch_ext::shares_storage(tensor, params->tensors()[i]);
    };
    if (std::ranges::any_of(tensors, is_this)) buckets.push_back(params->params()[i].bucket);
  }
  return buckets;
}

}  // namespace deepshard::engine

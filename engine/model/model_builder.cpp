#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/optimizers.h>
#include <deepshard/engine/model/model_builder.h>
#include <deepshard/parallel/tensor/random.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/zero/params/ties.h>

namespace deepshard::engine {
namespace {

std::vector<std::string> names_of(const std::vector<ModelView::Tensor>& tensors) {
  std::vector<std::string> names;
  std::ranges::transform(tensors, std::back_inserter(names), &ModelView::Tensor::name);
  return names;
}

/// Makes the checks that no pipeline stage can make alone.
void check_all_stages(const BuiltModel& model, const zero::ParamList& param_list,
                      const Environment& environment) {
  const Mesh& mesh = environment.mesh;
  const auto& param_groups = environment.binding.param_groups;
  std::vector<std::string> names;
  int64_t trained = 0;
  for (const auto* list : {&param_list.constants, &param_list.params}) {
    for (const zero::NamedTensor& param : *list) {
      names.insert(names.end(), param.names.begin(), param.names.end());
      trained += param.tensor.requires_grad() ? 1 : 0;
    }
  }
  names = comm::gather_names(mesh.pipeline(), names, "the parameters' names");
  const std::vector<std::string> buffers =
      comm::gather_names(mesh.pipeline(), names_of(model.view->buffers()), "the buffers' names");
  const auto each = [&](int64_t mine) {
    return comm::gather_numbers(mesh.pipeline(), std::array{mine}, "the stages");
  };
  trained = std::ranges::max(each(trained));
  const std::vector<int64_t> devices = each(static_cast<int64_t>(param_list.device.type()));
  comm::fail_together(mesh.world(), [&] {
    if (trained == 0 && (!param_groups || !param_groups().empty()))
      fail("the model has no parameter that needs a gradient; register its modules and parameters");
    if (std::ranges::min(devices) != std::ranges::max(devices))
      fail("the stages are on different kinds of device; move the whole pipeline with to()");
    zero::require_matches(names, buffers, environment.config);
  });
}

/// Builds the model, and this rank's stage if it is a Pipeline. `sharded_init` may be null.
void run_factory(const Engine::ViewFactory& factory, const Config& config, const Mesh& mesh,
                 zero::ShardedInit* sharded_init, BuiltModel& model) {
  // The ranks of a tensor group cut their shards from one model.
  parallel::align_generators(mesh.tensor(), at::kCPU);
  std::shared_ptr<Pipeline> layers;
  comm::fail_together(mesh.world(), [&] {
    {
      const torch_ext::DispatchModeGuard sharding(torch_ext::DispatchLevel::observe, sharded_init);
      model.view = factory(mesh);
    }
    if (!model.view) fail("the model is null");
    layers = std::dynamic_pointer_cast<Pipeline>(model.view->torch_module());
    if (mesh.pipeline().size() > 1 && !layers)
      fail(
          "pipeline.stages is {}, but the model is not a list of layers; make it a "
          "deepshard::Pipeline, or remove that key",
          mesh.pipeline().size());
  });
  if (layers)
    model.stage = std::make_unique<pipeline::Stage>(*layers, config, mesh, group_options(config),
                                                    sharded_init);
}

zero::ParamList list_and_check(BuiltModel& model, const Environment& environment) {
  const Config& config = environment.config;
  const Mesh& mesh = environment.mesh;
  const bool uses_muon = config.optimizer.type == OptimizerType::muon &&
                         !environment.has_client_optimizer && !environment.binding.client_optimizer;
  zero::ParamList param_list;
  comm::fail_together(mesh.world(), [&] {
    param_list = zero::list_params(*model.view, config.precision, mesh,
                                   model.stage ? model.stage->device() : std::nullopt);
    for (zero::NamedTensor& param : param_list.params) {
      param.uses_muon = uses_muon && config::suits_muon(param.name(), param.tensor.dim());
      param.placement.tied_group = model.tied_group_of(param.name());
      if (std::cmp_less(c10::elementSize(param.type), param.tensor.element_size()))
        model.narrowed.insert(param.name());
    }
    model.settings = zero::assign_groups(param_list, config);
  });
  check_all_stages(model, param_list, environment);
  comm::across_stages(
      mesh, [&] { comm::require_same(mesh.stage(), param_list.describe(), "the model"); });
  return param_list;
}

}  // namespace

const Group* BuiltModel::tied_group_of(const std::string& name) const {
  if (!stage) return nullptr;
  for (const auto& [layer, tied_group] : stage->ties()) {
    if (name.starts_with(layer + ".")) return &tied_group;
  }
  return nullptr;
}

BuiltModel build_model(const Engine::ViewFactory& factory, const Environment& environment) {
  const Config& config = environment.config;
  const Mesh& mesh = environment.mesh;
  BuiltModel model;
  std::unique_ptr<zero::ShardedInit> sharded_init;
  const BindingOptions& binding = environment.binding;
  comm::fail_together(mesh.world(), [&] {
    model.allocators = std::make_unique<zero::OffloadAllocators>(config.zero);
    if (!binding.sharded_init && zero::gathers_params(config.zero, mesh.data_and_sequence()))
      // Only the ranks that have the same experts build the same tensors.
      sharded_init = std::make_unique<zero::ShardedInit>(config.zero, mesh.zero_groups(true).all);
  });
  run_factory(factory, config, mesh, sharded_init.get(), model);
  zero::ParamList param_list = list_and_check(model, environment);
  // A checkpoint of the application's own optimizer may load only into the layout that wrote it, so
  // that layout does not depend on the device.
  const int64_t limit = zero::bucket_limit(
      config.zero, !param_list.device.is_cpu() && !environment.has_client_optimizer,
      mesh.shard().size());
  comm::across_stages(mesh, [&] {
    model.params = std::make_unique<zero::FlatParams>(
        std::move(param_list), config.zero, limit, mesh, *model.allocators,
        binding.sharded_init ? binding.sharded_init.get() : sharded_init.get());
    if (sharded_init) sharded_init->finish(mesh.stage());
  });
  zero::require_equal_ties(*model.params,
                           "starts differently on different stages; let its layer draw only from "
                           "LibTorch's default generator");
  sharded_init.reset();
  for (const ModelView::Tensor& param : model.view->parameters())
    precision::mark_parameter(param.tensor);
  parallel::align_generators(mesh.tensor(), model.params->device());
  environment.trim_cache(0);
  return model;
}

void report_model(const BuiltModel& model, const Environment& environment, bool verbose) {
  const Config& config = environment.config;
  const Log& log = environment.log;
  const at::Device device = model.params->device();
  const Group& stages = model.params->mesh().pipeline();
  // A group chooses its transport with its first tensor.
  if (stages.size() > 1) stages.all_reduce(at::zeros({1}, device), {"the stages' devices"});
  report_transport(config, model.params->mesh(), device, log);
  for (int i = 0; stages.size() > 1 && i < stages.size(); ++i)
    log(fmt::format("pipeline stage {}: {}", i, model.stage->layers_of(i)));
  for (const auto& [name, uses] :
       model.stage ? model.stage->repeated() : std::map<std::string, int>())
    log(fmt::format("note: {} layers are named {}, and share one module", uses, name));
  const auto on_any_stage = [&](const auto& has_trait) {
    const int64_t mine = std::ranges::count_if(model.params->buckets(), has_trait);
    return std::ranges::max(comm::gather_numbers(stages, std::array{mine}, "the buckets")) > 0;
  };
  if (model.params->mesh().tensor().size() > 1 && !on_any_stage([](const zero::Bucket& bucket) {
        return bucket.placement.is_tensor_parallel();
      })) {
    log("warning: tensor_parallel.autotp_size: the model has no tensor-parallel layer, so the "
        "ranks of each group repeat the same work");
  }
  if (config.experts.is_parallel && config.experts.parallel_size > 1 &&
      !on_any_stage(
          [](const zero::Bucket& bucket) { return bucket.placement.is_expert_parallel(); })) {
    log("warning: expert_parallel.autoep_size has no effect: the model has no experts that were "
        "built for the mesh");
  }
  const auto names =
      comm::gather_names(stages, names_of(model.view->parameters()), "the parameters' names");
  for (const std::string& pattern : config.precision.keep_in_fp32) {
    if (!zero::fits_any({"*" + pattern + "*"}, names))
      log(fmt::format(R"(warning: data_types.keep_in_fp32_modules: "{}" matches no parameter)",
                      pattern));
  }
  if (verbose && model.params->shares_memory()) {
    log("note: the ranks read each other's parameter shards in shared memory, so stage 3's "
        "prefetch size, live limit and reuse distance have no effect");
  }
  if (config.zero.stage == 3 && config.experts.ranks() == 1 &&
      !on_any_stage(&zero::Bucket::gathered)) {
    log(model.params->sharded()
            ? "note: stage 3 shards no parameter: none is above stage3_param_persistence_threshold"
            : "note: stage 3 shards no parameter: there is one data-parallel rank");
  }
}

}  // namespace deepshard::engine

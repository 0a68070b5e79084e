#include <ATen/ops/zeros.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/engine/engine.h>
#include <deepshard/launcher/estimate/step_prediction.h>
#include <deepshard/launcher/train/workload.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::launcher {
namespace {

// A dry run has at most this many blocks and micro-batches. The totals grow in proportion to more.
constexpr int64_t kMostDryBlocks = 128;
constexpr int64_t kMostDryMicroBatches = 3;
// In the engine's first steps, it learns the order of the parameters and of its calls.
constexpr int kFirstSteps = 3;

/// Puts the floating-point tensors that a factory creates on a device, rather than the CPU.
class CreateOnDevice final : public torch_ext::DispatchMode {
 public:
  explicit CreateOnDevice(at::Device where) : where_(where) {}

  void dispatch(torch_ext::OperatorCall& call) override {
    const std::optional<int> type = call.op()->argumentIndexWithName("dtype");
    const std::optional<int> device = call.op()->argumentIndexWithName("device");
    if (type && device &&
        (call.values()[*type].isNone() || at::isFloatingType(call.values()[*type].toScalarType())))
      call.values()[*device] = where_;
    call.run();
  }

 private:
  at::Device where_;
};

bool recomputes(const Config& config) {
  return config.pipeline.depth() > 1 ? config.pipeline.checkpoint != PipelineCheckpoint::never
                                     : config.activations.enabled;
}

/// Returns the settings that shape a step's schedule. The others could write files, or need values.
ConfigSource dry_config(const Resolution& resolution, int64_t micro_batches) {
  const Config& config = resolution.config;
  const config::Json all = config::Json::parse(resolution.resolved_json);
  config::Json kept{{"train_micro_batch_size_per_gpu", config.batch.micro},
                    {"gradient_accumulation_steps", micro_batches}};
  for (const char* key :
       {"optimizer", "bf16", "fp16", "data_types", "communication_data_type", "deterministic_mode",
        "zero_optimization", "tensor_parallel", "sequence_parallel_size",
        "deepshard.sequence_tiles", "deepshard.megatron_sequence_parallel",
        "activation_checkpointing.partition_activations",
        "activation_checkpointing.number_checkpoints", "deepshard.selective_recompute",
        "deepshard.fp8", "deepshard.overlap_param_gather", "deepshard.cpu.fused_kernels"}) {
    if (const config::Json& value = config::lookup(all, key); !value.is_null())
      config::store(kept, key, value);
  }
  for (const char* key : {"offload_optimizer", "offload_param"})
    kept["zero_optimization"].erase(key);
  kept["zero_optimization"]["overlap_comm"] = config.zero.overlap_comm_on_gpu;
  kept["deepshard"]["replica_check_interval"] = 0;
  ConfigSource source = ConfigSource::from_text(kept.dump(), "the dry run's config");
  overlap_param_gather_by_default(source, config);
  return source;
}

/// Runs the model without a pipeline, on the ranks of one stage.
engine::DryTotals run_dry_step(const Resolution& resolution, const models::DecoderConfig& model,
                               const engine::Deployment& deployment,
                               const engine::Cluster& cluster) {
  const Config& config = resolution.config;
  const engine::Gpu& gpu = cluster.gpu;
  const engine::DryRun run({cluster, static_cast<int>(deployment.ranks / config.pipeline.depth()),
                            config.precision.autocast              ? gpu.half_flops
                            : config.tf32 && !config.deterministic ? gpu.tf32_flops
                                                                   : gpu.fp32_flops});
  const int64_t micro_batches = std::min(config.batch.accumulation, kMostDryMicroBatches);
  std::shared_ptr<models::LanguageModel> decoder;
  Engine engine(
      [&](const Mesh& mesh) {
        const torch_ext::NoDispatchGuard no_sharded_init;
        CreateOnDevice mode(run.device());
        const torch_ext::DispatchModeGuard on_device(mode);
        decoder = models::make_module(model, mesh.tensor(), {});
        decoder->set_recompute(recomputes(config));
        return decoder;
      },
      dry_config(resolution, micro_batches),
      Options{.world = run.world(),
              .default_optimizer = R"({"type": "AdamW"})",
              .log = [](const std::string&) {}});
  const at::Tensor ids = at::zeros({config.batch.micro, deployment.sequence},
                                   at::device(run.device()).dtype(at::kLong));
  std::vector<engine::DryTotals> after;
  for (int64_t i = 0; i < (kFirstSteps + 1) * micro_batches; ++i) {
    engine.backward(engine.forward([&] { return decoder->loss(ids, ids); }));
    engine.step();
    after.push_back(run.totals());
  }
  const engine::DryTotals* const before = &after[kFirstSteps * micro_batches - 1];
  const engine::DryTotals step = after.back().plus(before[0], -1);
  const int64_t more = config.batch.accumulation - micro_batches;
  // The further micro-batches are neither the first nor the last, like the second.
  return more == 0 ? step : step.plus(before[2].plus(before[1], -1), static_cast<double>(more));
}

}  // namespace

engine::DryTotals predict_step(const Resolution& resolution, const models::Architecture& model,
                               const engine::Deployment& deployment,
                               const engine::Cluster& cluster) {
  const Config& config = resolution.config;
  models::DecoderConfig shortened = model.config();
  shortened.blocks.resize(std::min(shortened.layers(), kMostDryBlocks));
  shortened.positions = std::max(shortened.positions, deployment.sequence);
  // A GPT that --parameters describes may have any number of heads.
  const int64_t parts = std::max<int64_t>(1, config.tensor_parallel);
  for (int64_t* size : {&shortened.heads, &shortened.key_heads, &shortened.inner})
    *size += (parts - *size % parts) % parts;
  shortened.training.initializer_range = 0;
  const double stages = config.pipeline.depth();
  const engine::DryTotals dry = run_dry_step(resolution, shortened, deployment, cluster);
  engine::DryTotals step = engine::DryTotals().plus(
      dry, model.shape(1).total() / models::shape_of(shortened, 1).total() / stages);
  step.control_messages = dry.control_messages;  // they do not grow with the model
  if (stages == 1) return step;

  // A dry run has one rank, so the other stages' messages and the bubble follow from formulas.
  const auto passes = static_cast<double>(config.batch.accumulation);
  const double boundaries =
      std::min(2.0, stages - 1) * passes * static_cast<double>(config.batch.micro) *
      static_cast<double>(deployment.sequence) * static_cast<double>(shortened.width) *
      (config.precision.bf16 || config.precision.fp16 ? 2 : 4);
  step.sent += boundaries;
  if (deployment.hosts > 1)
    step.sent_by_host +=
        boundaries * static_cast<double>(std::min(cluster.gpus_per_host,
                                                  deployment.ranks / config.pipeline.depth()));
  step.seconds =
      std::max(step.seconds, engine::transfer_seconds(cluster, boundaries, step.sent_by_host));
  step.seconds *= (passes + stages - 1) / passes;
  return step;
}

bool offloads(const Config& config) {
  return config.zero.offload_optimizer.device != OffloadDevice::none ||
         (config.zero.stage == 3 && config.zero.offload_param.device != OffloadDevice::none) ||
         config.activations.offload;
}

}  // namespace deepshard::launcher

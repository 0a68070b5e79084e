// The table of all config keys. It includes the keys of DeepSpeed 0.19 and 0.20.4, with their
// defaults. The descriptions become docs/reference/config-keys.md.
#include <deepshard/config_schemas/key_table.h>

#include <algorithm>
#include <type_traits>

namespace deepshard::config {
namespace {
namespace rows {

template <class T>
void assign(T& field, const Json& value) {
  if constexpr (std::is_enum_v<T>) {
    field = static_cast<T>(value.get<int>());
  } else {
    field = value.get<T>();
  }
}

template <class T>
void assign(std::optional<T>& field, const Json& value) {
  assign(field.emplace(), value);
}

void store_betas(Config& config, const Json& value) {
  assign(config.optimizer.beta1, value[0]);
  assign(config.optimizer.beta2, value[1]);
}

void store_autocast_type(Config& config, const Json& index) {
  config.precision.autocast_type = index.get<int>() % 2 == 0 ? DataType::bf16 : DataType::fp16;
}

void store_groups(Config& config, const Json& value) {
  for (const Json& entry : value) {
    ParameterGroup& group = config.parameter_groups.emplace_back();
    assign(group.match, entry["match"]);
    if (entry.contains("lr_scale")) assign(group.lr_scale, entry["lr_scale"]);
    if (entry.contains("weight_decay")) assign(group.weight_decay, entry["weight_decay"]);
  }
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): `field` is a member's name
#define INTO(field)                                                                \
  Store {                                                                          \
    [](Config& config, const Json& value) { assign(config.field, value); }, #field \
  }

constexpr Range kPositive{.lowest = 1};
constexpr Range kFraction{.highest = 1, .below_highest = true};

using enum Type;
using enum Support;

void add_basics(Table& t) {
  t.taken_by("launcher");
  t.add("train_batch_size", integer, kNone, INTO(batch.global),
        "Samples per optimizer step, over all ranks")
      .in(kPositive);
  t.add("train_micro_batch_size_per_gpu", integer, kNone, INTO(batch.micro),
        "Samples per rank in one forward pass")
      .in(kPositive);
  t.taken_by("engine");
  t.add("gradient_accumulation_steps", integer, kNone, INTO(batch.accumulation),
        "Micro-batches per optimizer step")
      .in(kPositive);
  t.add("gradient_clipping", number, 1.0, INTO(gradient_clipping),
        "Limit on the global L2 norm of the gradient; 0 turns it off");
  t.taken_by("data");
  t.add("dataloader_drop_last", boolean, false, INTO(drop_last),
        "`make_data_loader` drops the samples that would not fill an epoch's last step");
  t.taken_by("engine");
  t.add(
      "deterministic_mode", boolean, false, INTO(deterministic),
      "Sums between GPUs run in rank order, and LibTorch uses only deterministic algorithms and no "
      "TF32 while the engine exists");
  t.add("steps_per_print", integer, kNone, INTO(steps_per_print),
        "Number of steps between progress lines in the log")
      .in(kPositive);
  t.add("wall_clock_breakdown", boolean, false, INTO(wall_clock_breakdown),
        "Log the time of forward, backward and the optimizer step, every `steps_per_print` steps "
        "or else every step");
}

void add_activations(Table& t) {
  t.taken_by("activation");
  t.block("activation_checkpointing",
          "If this block is present, built-in models use activation checkpointing");
  t.taken_by("engine");
  t.add("activation_checkpointing.partition_activations", boolean, false,
        INTO(activations.partition),
        "Each tensor-parallel rank stores only its shard of the checkpointed inputs");
  t.taken_by("activation");
  t.add("activation_checkpointing.cpu_checkpointing", boolean, false, INTO(activations.offload),
        "Offload checkpointed inputs to pinned host memory; no effect on a CPU device");
  t.add("activation_checkpointing.contiguous_memory_optimization", boolean, false,
        INTO(activations.contiguous),
        "Store checkpointed inputs in one buffer, which every step reuses");
  t.add("activation_checkpointing.number_checkpoints", integer, kNone, INTO(activations.regions),
        "Number of checkpointed regions in built-in models, which also sizes the contiguous "
        "buffer; 0 counts as absent")
      .in({.highest = 100'000});
  t.add("activation_checkpointing.synchronize_checkpoint_boundary", boolean, false,
        INTO(activations.synchronize),
        "Synchronize the device before and after each pass of a checkpointed region");
  t.add("activation_checkpointing.profile", boolean, false, INTO(activations.profile),
        "Log the time of each checkpointed region's forward pass and recomputation");
}

void add_optimizer(Table& t) {
  const Names adam{"Adam", "AdamW", "Muon"};
  const Names moments{"Adam", "AdamW", "Lamb"};
  const Names with_betas{"Adam", "AdamW", "Lion", "Lamb"};
  t.taken_by("zero");
  t.block("optimizer");
  t.choice("optimizer.type", {"Adam", "AdamW", "SGD", "Adagrad", "Lion", "Lamb", "Muon"}, kNone,
           INTO(optimizer.type), "The optimization algorithm")
      .required();
  t.block("optimizer.params");
  t.add("optimizer.params.lr", number, 1e-3, INTO(optimizer.lr), "Learning rate")
      .only_for({"Adam", "AdamW", "SGD", "Lion", "Lamb"});
  t.add("optimizer.params.lr", number, 1e-2, INTO(optimizer.lr), "Learning rate")
      .only_for({"Adagrad"});
  t.add("optimizer.params.lr", number, kNone, kNoField,
        "The default of both `muon_lr` and `adam_lr`")
      .only_for({"Muon"});
  t.add("optimizer.params.muon_lr", number, 0.02, INTO(optimizer.lr),
        "Learning rate of the matrices")
      .only_for({"Muon"});
  t.taken_by("engine");
  t.add("optimizer.params.adam_lr", number, 3e-4, INTO(optimizer.adam_lr),
        "Learning rate of the other parameters, which AdamW updates")
      .only_for({"Muon"});
  t.taken_by("zero");
  t.add("optimizer.params.weight_decay", number, 0.0, INTO(optimizer.weight_decay),
        "Weight decay; it applies to every parameter, including biases and norms");
  t.add("optimizer.params.betas", betas, {0.9, 0.999}, {store_betas, "optimizer.beta1"},
        "Decay rates of the moment estimates")
      .in(kFraction)
      .only_for(with_betas);
  t.add("optimizer.params.betas", betas, {0.9, 0.95}, {store_betas, "optimizer.beta1"},
        "Decay rates of AdamW's moment estimates")
      .in(kFraction)
      .only_for({"Muon"});
  t.add("optimizer.params.eps", number, 1e-8, INTO(optimizer.eps), "Term added to the denominator")
      .only_for(moments);
  t.add("optimizer.params.eps", number, 1e-10, INTO(optimizer.eps), "Term added to the denominator")
      .only_for({"Adagrad", "Muon"});
  t.add("optimizer.params.bias_correction", boolean, true, INTO(optimizer.bias_correction),
        "Correct the bias of the moment estimates, which start at zero")
      .only_for(moments);
  t.add("optimizer.params.adam_w_mode", boolean, true, INTO(optimizer.adam_w_mode),
        "If false, Adam adds the weight decay to the gradient; AdamW ignores it")
      .only_for(adam);
  t.add("optimizer.params.torch_adam", boolean, false, kNoField,
        "Use PyTorch's default for decoupled `weight_decay`, 0.01")
      .only_for(adam);
  t.add("optimizer.params.momentum", number, 0.0, INTO(optimizer.momentum), "Momentum factor")
      .only_for({"SGD"});
  t.add("optimizer.params.momentum", number, 0.95, INTO(optimizer.momentum),
        "Decay rate of the matrices' momentum")
      .in(kFraction)
      .only_for({"Muon"});
  t.choice("optimizer.params.ns_method", {"gram", "standard"}, "gram", INTO(optimizer.ns_method),
           "Whether the Newton-Schulz iteration runs on the Gram matrix, which is faster")
      .only_for({"Muon"});
  t.add("optimizer.params.dampening", number, 0.0, INTO(optimizer.dampening),
        "Fraction of each gradient that is left out of the momentum")
      .only_for({"SGD"});
  t.add("optimizer.params.nesterov", boolean, false, INTO(optimizer.nesterov),
        "Use Nesterov momentum")
      .only_for({"SGD"});
  t.add("optimizer.params.lr_decay", number, 0.0, INTO(optimizer.lr_decay),
        "Step k uses the learning rate lr / (1 + (k - 1) lr_decay)")
      .only_for({"Adagrad"});
  t.add("optimizer.params.initial_accumulator_value", number, 0.0,
        INTO(optimizer.initial_accumulator_value), "Initial value of the sum of squared gradients")
      .only_for({"Adagrad"});
  t.add("optimizer.params.min_coeff", number, 0.01, INTO(optimizer.min_coeff), "Lowest trust ratio")
      .only_for({"Lamb"});
  t.add("optimizer.params.max_coeff", number, 10.0, INTO(optimizer.max_coeff),
        "Highest trust ratio")
      .only_for({"Lamb"});
  t.add("optimizer.params.eps_inside_sqrt", boolean, false, INTO(optimizer.eps_inside_sqrt),
        "Add `eps` before the square root")
      .only_for({"Lamb"});
  t.without_effect(
      refused, {},
      {"optimizer.params.amsgrad", "optimizer.params.maximize", "optimizer.params.per_head_muon"});
  t.without_effect(idle, "there is one implementation of each optimizer",
                   {"optimizer.legacy_fusion", "optimizer.params.foreach", "optimizer.params.fused",
                    "zero_force_ds_cpu_optimizer"});
  t.add("zero_allow_untested_optimizer", boolean, false, kNoField,
        "every optimizer works at every stage")
      .is(idle);
}

void add_scheduler(Table& t) {
  const Names warmup{"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"};
  const Names range{"LRRangeTest"};
  const Names cycle{"OneCycle"};
  t.taken_by("config_schemas");
  t.block("scheduler");
  t.choice("scheduler.type",
           {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle"}, kNone,
           INTO(scheduler.type), "The learning-rate schedule")
      .required();
  t.block("scheduler.params");
  t.add("scheduler.params.last_batch_iteration", integer, -1, INTO(scheduler.last_batch_iteration),
        "Start this many steps, plus one, into the schedule")
      .in({.lowest = -1});
  t.add("scheduler.params.warmup_min_lr", number, 0.0, INTO(scheduler.min_lr),
        "Initial learning rate")
      .only_for({"WarmupLR", "WarmupDecayLR"});
  t.add("scheduler.params.warmup_max_lr", number, kNone, INTO(scheduler.max_lr),
        "Learning rate after the warm-up; if absent, the optimizer's `lr`")
      .only_for({"WarmupLR"});
  t.add("scheduler.params.warmup_max_lr", number, 1e-3, INTO(scheduler.max_lr),
        "Learning rate after the warm-up, regardless of the optimizer's `lr`")
      .only_for({"WarmupDecayLR"});
  t.add("scheduler.params.warmup_num_steps", integer, 1000, INTO(scheduler.warmup_steps),
        "Number of warm-up steps; 1 counts as 2")
      .in(kPositive)
      .only_for(warmup);
  t.choice("scheduler.params.warmup_type", {"log", "linear"}, "log", INTO(scheduler.warmup_type),
           "Shape of the warm-up")
      .only_for(warmup);
  t.add("scheduler.params.total_num_steps", integer, kNone, INTO(scheduler.total_steps),
        "Step at which the decay ends")
      .required()
      .only_for({"WarmupDecayLR", "WarmupCosineLR"});
  t.add("scheduler.params.warmup_min_ratio", number, 0.0, INTO(scheduler.warmup_min_ratio),
        "Initial learning rate, as a fraction of the optimizer's `lr`")
      .only_for({"WarmupCosineLR"});
  t.add("scheduler.params.cos_min_ratio", number, 1e-4, INTO(scheduler.cos_min_ratio),
        "Final learning rate, as a fraction of the optimizer's `lr`")
      .only_for({"WarmupCosineLR"});
  t.add("scheduler.params.lr_range_test_min_lr", number, 1e-3, INTO(scheduler.min_lr),
        "Initial learning rate")
      .only_for(range);
  t.add("scheduler.params.lr_range_test_step_size", integer, 2000, INTO(scheduler.step_size),
        "Steps per interval")
      .in(kPositive)
      .only_for(range);
  t.add("scheduler.params.lr_range_test_step_rate", number, 1.0, INTO(scheduler.step_rate),
        "Growth per interval, as a fraction of the initial learning rate")
      .only_for(range);
  t.add("scheduler.params.lr_range_test_staircase", boolean, false, INTO(scheduler.staircase),
        "Raise the learning rate only at the end of each interval")
      .only_for(range);
  t.add("scheduler.params.cycle_min_lr", number, kNone, INTO(scheduler.min_lr),
        "Lowest learning rate")
      .required()
      .only_for(cycle);
  t.add("scheduler.params.cycle_max_lr", number, kNone, INTO(scheduler.max_lr),
        "Highest learning rate")
      .required()
      .only_for(cycle);
  t.add("scheduler.params.cycle_first_step_size", integer, 2000, INTO(scheduler.first_steps),
        "Steps in the rising phase of the cycle")
      .in(kPositive)
      .only_for(cycle);
  t.add("scheduler.params.cycle_second_step_size", integer, kNone, INTO(scheduler.second_steps),
        "Steps in the falling phase; if absent, as many as in the rising phase")
      .only_for(cycle);
  t.add("scheduler.params.cycle_first_stair_count", integer, 0, INTO(scheduler.first_stairs),
        "Stairs in the rising phase; 0 makes it smooth")
      .only_for(cycle);
  t.add("scheduler.params.cycle_second_stair_count", integer, kNone, INTO(scheduler.second_stairs),
        "Stairs in the falling phase; if absent, as many as in the rising phase")
      .only_for(cycle);
  t.add("scheduler.params.decay_step_size", integer, 0, INTO(scheduler.decay_steps),
        "Steps per decay interval after the cycle; 0 means no decay")
      .only_for(cycle);
  t.add("scheduler.params.decay_lr_rate", number, 0.0, INTO(scheduler.decay_lr_rate),
        "Growth of the learning rate's divisor per decay interval")
      .only_for(cycle);
  t.add("scheduler.params.cycle_momentum", boolean, true, INTO(scheduler.cycle_momentum),
        "Override the betas: beta1 cycles opposite to the learning rate, and beta2 is 0.99")
      .only_for(cycle);
  t.add("scheduler.params.cycle_min_mom", number, 0.8, INTO(scheduler.min_momentum),
        "Lowest value of beta1")
      .in(kFraction)
      .only_for(cycle);
  t.add("scheduler.params.cycle_max_mom", number, 0.9, INTO(scheduler.max_momentum),
        "Highest value of beta1")
      .in(kFraction)
      .only_for(cycle);
  t.add("scheduler.params.decay_mom_rate", number, 0.0, INTO(scheduler.decay_momentum_rate),
        "Growth of beta1 per decay interval")
      .only_for(cycle);
}

void add_precision(Table& t) {
  const Names types{"fp32", "bf16", "fp16"};
  t.taken_by("precision");
  t.block("bf16");
  t.add("bf16.enabled", boolean, false, INTO(precision.bf16),
        "Use bfloat16 parameters and activations, with fp32 master weights");
  t.taken_by("engine");
  t.add("bf16.check_grad_overflow", boolean, true, INTO(precision.check_grad_overflow),
        "Skip a bf16 step whose gradient is not finite");
  t.taken_by("zero");
  t.block("data_types");
  t.choice("data_types.grad_accum_dtype", types, kNone, INTO(precision.accumulation),
           "Type in which gradients accumulate; if absent, the parameter's type, or fp32 with 32 "
           "or more micro-batches");
  t.choice("data_types.param_dtype", types, kNone, kNoField,
           "Type of the parameters; it must agree with `bf16.enabled` and `fp16.enabled`");
  t.choice(
      "communication_data_type", types, kNone, INTO(precision.communication),
      "Type in which gradients are communicated; if absent, the type in which they are stored");
  t.taken_by("precision");
  t.add(
      "data_types.keep_in_fp32_modules", names, Json::array(), INTO(precision.keep_in_fp32),
      "Under `bf16` or `fp16`, parameters whose names contain one of these patterns stay in fp32");
  t.block("fp16");
  t.add("fp16.enabled", boolean, false, INTO(precision.fp16),
        "Use float16 parameters and activations, with fp32 master weights and a loss scale");
  t.add("fp16.loss_scale", number, 0.0, INTO(precision.loss_scale.fixed),
        "A fixed loss scale, or 0 for a dynamic one");
  t.add("fp16.initial_scale_power", integer, 16, INTO(precision.loss_scale.initial_power),
        "The dynamic loss scale starts at 2 to this power")
      .in({.highest = 127});
  t.add("fp16.loss_scale_window", integer, 1000, INTO(precision.loss_scale.window),
        "Steps without an overflow after which the loss scale doubles");
  t.add("fp16.hysteresis", integer, 2, INTO(precision.loss_scale.hysteresis),
        "Number of overflows after which the loss scale is first halved");
  t.add("fp16.consecutive_hysteresis", boolean, false,
        INTO(precision.loss_scale.consecutive_hysteresis),
        "Every step without an overflow resets the hysteresis");
  t.add("fp16.min_loss_scale", number, 1.0, INTO(precision.loss_scale.minimum),
        "Lowest loss scale; an overflow at this scale is an error");
  t.add("fp16.auto_cast", boolean, false, kNoField,
        "an input is always cast when an operator uses it with a parameter")
      .is(idle);
  t.block("torch_autocast");
  t.add("torch_autocast.enabled", boolean, false, INTO(precision.autocast),
        "Run the forward pass under LibTorch's autocast");
  t.choice("torch_autocast.dtype",
           {"bfloat16", "float16", "bf16", "fp16", "torch.bfloat16", "torch.float16"}, kNone,
           {store_autocast_type, "precision.autocast_type"},
           "Type for autocast; if absent, the device's default. With float16, the `fp16` block's "
           "loss scale applies");
  t.without_effect(idle, "communication_data_type decides for all gradients",
                   {"torch_autocast.lower_precision_safe_modules"});
  t.without_effect(idle, "gradients always accumulate as they arrive",
                   {"bf16.immediate_grad_update"});
  t.without_effect(idle, "gradients are summed in fp32 and divided afterwards",
                   {"prescale_gradients", "gradient_predivide_factor"});
  t.without_effect(refused, {},
                   {"bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states",
                    "data_types.buffer_dtype", "amp", "fp16.fp16_master_weights_and_grads"});
  t.without_effect(refused, "remove it, or use deepshard.fp8",
                   {"quantization", "hifloat8", "low_precision"});
}

void add_zero(Table& t) {
  t.taken_by("zero");
  t.block("zero_optimization");
  t.add("zero_optimization.stage", integer, 0, INTO(zero.stage),
        "ZeRO stage: 1 shards the optimizer state, 2 also the gradients, and 3 also the parameters")
      .in({.highest = 3});
  t.add(
      "zero_optimization.overlap_comm", boolean, false, INTO(zero.overlap_comm),
      "Overlap the reduction of gradients with backward; true by default at stage 3 and on a GPU");
  t.add("zero_optimization.zero_hpz_partition_size", integer, 1, INTO(zero.hpz_partition_size),
        "Hybrid sharding: shard among this many data-parallel ranks, usually one host's, and "
        "replicate across such groups; 1 shards among all");
  t.add("zero_optimization.reduce_bucket_size", integer, 500'000'000, INTO(zero.reduce_bucket_size),
        "Maximum number of elements in a bucket");
  t.add("zero_optimization.allgather_bucket_size", integer, 500'000'000,
        INTO(zero.allgather_bucket_size),
        "A second limit on the elements in a bucket, at stages 1 and 2");
  t.add("zero_optimization.contiguous_gradients", boolean, true, kNoField,
        "gradients are always stored in flat buffers")
      .is(idle);
  t.add("zero_optimization.reduce_scatter", boolean, true, kNoField,
        "buckets are always reduce-scattered")
      .is(idle);
  const Names devices{"none", "cpu", "nvme"};
  t.block("zero_optimization.offload_optimizer");
  t.choice(
      "zero_optimization.offload_optimizer.device", devices, "none",
      INTO(zero.offload_optimizer.device),
      "Where to offload optimizer state and gradient shards; `cpu` has no effect on a CPU device");
  t.add("zero_optimization.offload_optimizer.nvme_path", folder, kNone,
        INTO(zero.offload_optimizer.path), "An existing folder for the files of `nvme` offload");
  t.block("zero_optimization.offload_param");
  t.choice("zero_optimization.offload_param.device", devices, "none",
           INTO(zero.offload_param.device),
           "Where to offload parameter shards at stage 3; `cpu` has no effect on a CPU device");
  t.add("zero_optimization.offload_param.nvme_path", folder, kNone, INTO(zero.offload_param.path),
        "An existing folder for the files of `nvme` offload");
  t.add("zero_optimization.sub_group_size", integer, 1'000'000'000, INTO(zero.sub_group_size),
        "Maximum number of elements that the optimizer updates at once");
  t.add("zero_optimization.stage3_param_persistence_threshold", integer, 100'000,
        INTO(zero.param_persistence_threshold),
        "Parameters of up to this many elements stay gathered on every rank");
  t.add("zero_optimization.stage3_model_persistence_threshold", integer, kNone,
        INTO(zero.model_persistence_threshold),
        "Maximum total number of elements in the parameters that stay gathered");
  t.add("zero_optimization.stage3_prefetch_bucket_size", integer, 50'000'000,
        INTO(zero.prefetch_bucket_size),
        "Number of parameter elements to gather ahead of their use");
  t.add("zero_optimization.stage3_max_live_parameters", integer, 1'000'000'000,
        INTO(zero.max_live_parameters),
        "Maximum number of gathered elements, beyond those in use; 25,000,000 by default with "
        "`offload_param` on `nvme`");
  t.add("zero_optimization.stage3_max_reuse_distance", integer, 1'000'000'000,
        INTO(zero.max_reuse_distance),
        "Keep a parameter gathered if it is needed again within this many elements");
  t.block("zero_optimization.leaf_module",
          "Stage 3 gathers all parameters of a leaf module together, so the ranks may use "
          "different parts of it");
  t.add("zero_optimization.leaf_module.classes", names, Json::array(),
        INTO(zero.leaf_module.classes),
        "Class names of leaf modules; namespaces and `Impl` are ignored");
  t.add("zero_optimization.leaf_module.names", names, Json::array(), INTO(zero.leaf_module.names),
        "Full names of leaf modules, as in `named_modules()`");
  t.add("zero_optimization.leaf_module.name_suffixes", names, Json::array(),
        INTO(zero.leaf_module.name_suffixes), "Suffixes of the names of leaf modules");
  t.without_effect(
      idle, "reads and writes always overlap with the step, in buffers that are sized as needed",
      {"zero_optimization.offload_optimizer.buffer_count",
       "zero_optimization.offload_optimizer.pipeline_read",
       "zero_optimization.offload_optimizer.pipeline_write",
       "zero_optimization.offload_optimizer.fast_init",
       "zero_optimization.offload_param.buffer_count",
       "zero_optimization.offload_param.buffer_size",
       "zero_optimization.offload_param.max_in_cpu"});
  t.without_effect(
      idle,
      "stage 3 gathers parameters as operators use them, and entire modules only with leaf_module",
      {"zero_optimization.stage3_module_granularity_threshold",
       "zero_optimization.memory_efficient_linear", "zero_optimization.override_module_apply"});
  t.without_effect(idle, "sparse gradients always work, and are reduced as dense ones",
                   {"sparse_gradients"});
  t.without_effect(idle, "every bucket is split evenly among the ranks",
                   {"zero_optimization.round_robin_gradients",
                    "zero_optimization.use_multi_rank_bucket_allreduce"});
  t.without_effect(idle, "the gradient's norm is always computed, in the pass that reduces it",
                   {"zero_optimization.compute_grad_norm"});
  t.without_effect(idle, "the engine chooses the layout and the place of its own buffers",
                   {"zero_optimization.parameter_alignment",
                    "zero_optimization.retain_gpu_grad_partition_until_step"});
  t.without_effect(
      idle,
      "every checkpoint has all the parameters; only the Trainer and accelerate read this key",
      {"zero_optimization.stage3_gather_16bit_weights_on_model_save"});
  t.without_effect(idle, "unused parameters are always allowed",
                   {"zero_optimization.ignore_unused_parameters"});
  t.without_effect(idle, "DeepSpeed does not use it either",
                   {"zero_optimization.allgather_partitions", "disable_allgather",
                    "zero_optimization.cpu_offload_use_pin_memory"});
  t.without_effect(idle, "an accelerator's offloaded state is always pinned, and a CPU's never is",
                   {"zero_optimization.offload_optimizer.pin_memory",
                    "zero_optimization.offload_param.pin_memory"});
  t.without_effect(
      refused, {},
      {"zero_optimization.zero_quantized_weights", "zero_optimization.zero_quantized_gradients",
       "zero_optimization.zero_quantized_nontrainable_weights",
       "zero_optimization.zeropp_loco_param", "zero_optimization.zenflow"});
  t.without_effect(
      ignored, {},
      {"zero_optimization.offload_optimizer.super_offload",
       "zero_optimization.offload_optimizer.ratio",
       "zero_optimization.offload_optimizer.cpuadam_cores_perc",
       "zero_optimization.stage3_use_all_reduce_for_fetch_params",
       "zero_optimization.stage3_allgather_sequential", "zero_optimization.load_from_fp32_weights",
       "zero_optimization.elastic_checkpoint", "zero_optimization.legacy_stage1",
       "zero_optimization.pipeline_loading_checkpoint",
       "zero_optimization.log_trace_cache_warnings", "zero_optimization.enable_sanity_checks",
       "zero_optimization.save_muon_momentum_buffer_in_memory"});
  t.without_effect(
      ignored, "zero_hpz_partition_size turns on hybrid sharding",
      {"zero_optimization.mics_shard_size", "zero_optimization.mics_hierarchical_params_gather"});
  // Reflow overlaps the offloaded optimizer step with backward, and gives the same results.
  t.opaque("zero_optimization.reflow", ignored,
           {"num_threads", "enable_cpu_affinity", "main_thread_cores", "main_thread_core_type",
            "pin_main_thread", "worker_core_type", "bucketwise_worker_affinity",
            "bucketwise_cores_per_worker", "h2d_chunk_size_mib", "state_update_cores",
            "state_update_backward_cores"});
}

void add_monitors(Table& t) {
  t.taken_by("monitors");
  t.block("tensorboard");
  t.add("tensorboard.enabled", boolean, false, INTO(tensorboard.enabled),
        "Write TensorBoard's event files");
  t.add("tensorboard.output_path", folder, "", INTO(tensorboard.output_path),
        "Folder for the event files; if empty, `runs`");
  t.add("tensorboard.job_name", text, "DeepSpeedJobName", INTO(tensorboard.job_name),
        "Subfolder of `output_path` for this run");
  t.block("csv_monitor");
  t.add("csv_monitor.enabled", boolean, false, INTO(csv_monitor.enabled),
        "Write a CSV file for each metric");
  t.add("csv_monitor.output_path", folder, "", INTO(csv_monitor.output_path),
        "Folder for the CSV files; if empty, `csv_monitor`");
  t.add("csv_monitor.job_name", text, "DeepSpeedJobName", INTO(csv_monitor.job_name),
        "Subfolder of `output_path` for this run");
  t.block("comms_logger");
  t.add("comms_logger.enabled", boolean, false, INTO(comms_logger.enabled),
        "Log a summary of rank 0's collectives at the end");
  t.add("comms_logger.verbose", boolean, false, INTO(comms_logger.verbose),
        "Also log each collective");
  t.add("comms_logger.prof_all", boolean, true, INTO(comms_logger.prof_all),
        "Record all collectives; if false, only those in `prof_ops`");
  t.add("comms_logger.prof_ops", names, Json::array(), INTO(comms_logger.prof_ops),
        "Collectives to record, out of all_reduce, all_gather, reduce_scatter, broadcast, "
        "send_receive and barrier");
  t.add("comms_logger.debug", boolean, false, INTO(comms_logger.debug),
        "Also distinguish collectives by their purpose");
  t.block("flops_profiler");
  t.add("flops_profiler.enabled", boolean, false, INTO(flops_profiler.enabled),
        "Count the floating-point operations of one step");
  t.add("flops_profiler.profile_step", integer, 1, INTO(flops_profiler.profile_step),
        "Number of steps before the profiled step");
  t.add("flops_profiler.module_depth", integer, -1, INTO(flops_profiler.module_depth),
        "Depth of the module tree in the report; -1 means no limit")
      .in({.lowest = -1});
  t.add("flops_profiler.top_modules", integer, 1, INTO(flops_profiler.top_modules),
        "How many of the costliest modules to name at each depth");
  t.add("flops_profiler.detailed", boolean, true, INTO(flops_profiler.detailed),
        "List every module in the report");
  t.add("flops_profiler.output_file", folder, kNone, INTO(flops_profiler.output_file),
        "File for the report; if absent, it goes to the log");
  t.without_effect(idle, "recomputation is counted as it runs",
                   {"flops_profiler.recompute_fwd_factor"});
}

void add_pipeline(Table& t) {
  t.taken_by("engine");
  t.block("pipeline");
  t.add("pipeline.stages", integer, 1, INTO(pipeline.stages),
        "Number of pipeline stages; 0 and 1 mean no pipeline parallelism")
      .in({.highest = 4096});
  t.taken_by("parallel");
  t.choice("pipeline.partition", {"best", "uniform", "parameters", "time", "memory"}, "best",
           INTO(pipeline.partition),
           "What to balance across the stages; `best` uses the layers' declared costs, or else "
           "their parameter counts");
  t.add("pipeline.activation_checkpoint_interval", integer, 0, INTO(pipeline.checkpoint_interval),
        "Layers per checkpointed region; with 0, `number_checkpoints` decides, or else each layer "
        "is a region");
  t.without_effect(idle, "every layer of a pipeline has a seed of its own",
                   {"pipeline.seed_layers"});
  t.without_effect(idle, "activation checkpointing has one implementation, and it keeps the graph",
                   {"pipeline.use_reentrant"});
}

void add_other_deepspeed_keys(Table& t) {
  t.taken_by("engine");
  t.block("tensor_parallel");
  t.add("tensor_parallel.autotp_size", integer, 0, INTO(tensor_parallel),
        "Number of ranks that split each layer; 0 and 1 mean no tensor parallelism");
  t.add("sequence_parallel_size", integer, 1, INTO(sequence.parallel_size),
        "Number of ranks that split each sample's tokens")
      .in(kPositive);
  t.block("expert_parallel");
  t.add("expert_parallel.enabled", boolean, false, INTO(experts.is_parallel),
        "Divide each layer's experts among the data-parallel ranks");
  t.add("expert_parallel.autoep_size", integer, 1, INTO(experts.parallel_size),
        "Number of ranks that divide the experts")
      .in(kPositive);
  t.without_effect(idle, "there is one implementation of the experts, and it needs no preset",
                   {"expert_parallel.preset_model", "expert_parallel.use_grouped_mm",
                    "expert_parallel.disable_triton_grouped_mm", "expert_parallel.async_split_plan",
                    "expert_parallel.combine_impl", "expert_parallel.row_weighting_impl",
                    "expert_parallel.gate_up_impl", "expert_parallel.overlap_weight_grad",
                    "expert_parallel.comm_backend"});
  t.without_effect(
      refused, {},
      {"expert_parallel.load_balance_coeff", "expert_parallel.expert_tensor_parallel_size",
       "expert_parallel.route_norm", "expert_parallel.route_scale",
       "expert_parallel.routed_scaling_factor", "expert_parallel.score_func",
       "expert_parallel.score_apply", "expert_parallel.top_k", "expert_parallel.num_expert_groups",
       "expert_parallel.num_limited_groups", "expert_parallel.expert_activation",
       "expert_parallel.moe_layer_pattern"});
  t.choice("gradient_allreduce_op", {"mean", "sum"}, "mean", kNoField,
           "How gradients are combined across ranks; `sum` is refused");
  t.add("managed_gradient_accumulation", boolean, true, kNoField,
        "The engine manages gradient accumulation; false is refused");
  t.without_effect(
      refused, {},
      {"compression_training", "curriculum_learning", "data_efficiency", "elasticity",
       "progressive_layer_drop", "quantize_training", "sparse_attention", "weight_quantization"});
  t.without_effect(ignored, {},
                   {"tensor_parallel.tp",
                    "tensor_parallel.tensor_parallel",
                    "tensor_parallel.tp_overlap_comm",
                    "tensor_parallel.keep_module_on_host",
                    "tensor_parallel.preset_model",
                    "tensor_parallel.partition_config",
                    "tensor_parallel.injection_policy_tuple",
                    "tensor_parallel.replace_with_kernel_inject",

                    "pipeline.pipe_partitioned",
                    "pipeline.grad_partitioned",

                    "autotuning",
                    "data_parallel_size",
                    "datastates_ckpt",
                    "dump_state",
                    "graph_harvesting",
                    "log_level",
                    "memory_breakdown",
                    "nebula",
                    "seq_parallel_communication_data_type",
                    "use_data_before_expert_parallelism",
                    "vocabulary_size"});

  t.without_effect(
      idle, "the model decides, and the built-in ones always split their vocabulary",
      {"tensor_parallel.vocab_parallel_lm_head", "tensor_parallel.vocab_parallel_ce_backend",
       "tensor_parallel.vocab_parallel_embedding"});
  t.without_effect(idle, "the engine leaves Python's garbage collector alone",
                   {"disable_python_gc"});

  t.opaque("wandb", ignored, {"enabled", "group", "team", "project"});
  t.opaque("comet", ignored,
           {"enabled", "samples_log_interval", "project", "workspace", "api_key", "experiment_name",
            "experiment_key", "online", "mode"});

  t.opaque("aio", ignored,
           {"block_size", "queue_depth", "intra_op_parallelism", "single_submit", "overlap_events",
            "use_gds"});
  t.opaque("checkpoint", ignored,
           {"tag_validation", "load_universal", "use_node_local_storage", "parallel_write",
            "checkpoint_serialization", "writer", "universal_skip_expert_fp32"});
  t.opaque(
      "hybrid_engine", ignored,
      {"enabled", "max_out_tokens", "inference_tp_size", "release_inference_cache",
       "pin_parameters", "tp_gather_partition_size", "enable_cuda_graph", "enable_graph_capture"});
  t.opaque("timers", ignored, {"throughput"});
  t.opaque("compile", ignored,
           {"deepcompile", "free_activation", "free_activation_threshold", "offload_activation",
            "offload_opt_states", "offload_parameters", "double_buffer", "symmetric_memory",
            "debug_log", "sync_before_reduce", "sync_after_reduce", "sync_before_allgather",
            "sync_after_allgather", "keep_int_input_tensors", "keep_all_input_tensors", "passes",
            "autoep_non_moe", "offload_activation_pin_memory"});
}

void add_deepshard_keys(Table& t) {
  t.taken_by("engine");
  t.block("deepshard");
  t.choice("deepshard.transport", {"auto", "shared_memory", "mpi", "nccl"}, "auto", INTO(transport),
           "How ranks exchange tensors; `auto` uses NCCL between GPUs, shared memory within a "
           "host, and MPI between hosts");
  t.add("deepshard.timeout_seconds", number, 1800.0, INTO(timeout_seconds),
        "How long a rank waits for another before it fails")
      .in({.lowest = 0.001, .highest = 1e7});
  t.add(
      "deepshard.replica_check_interval", integer, 100, INTO(replica_check_interval),
      "Number of steps between comparisons of the ranks' copies of the parameters; 0 means never");
  t.add("deepshard.megatron_sequence_parallel", boolean, true, INTO(sequence.in_tensor_group),
        "Under tensor parallelism, built-in models split the tokens around norms and dropout; "
        "`partition_activations` turns it off");
  t.add("deepshard.sequence_tiles", integer, kNone, INTO(sequence.tiles),
        "Number of tiles of tokens in which each MLP is computed; if absent, 8 with both sequence "
        "parallelism and activation checkpointing, and otherwise 1")
      .in({.lowest = 1, .highest = 1024});
  t.add("deepshard.router_aux_loss_coef", number, kNone, INTO(experts.aux_loss_coef),
        "Weight of the experts' balancing loss; if absent, the model's own");
  t.add("deepshard.local_buffers", names, Json::array(), INTO(local_buffers),
        "Name patterns of the buffers that stay local to each rank; all others are averaged");
  t.add("deepshard.sync_batch_norm", boolean, false, INTO(sync_batch_norm),
        "BatchNorm takes its statistics from the samples of all data-parallel ranks");
  t.add("deepshard.tf32", boolean, false, INTO(tf32),
        "A GPU's fp32 matmuls and convolutions use TF32 while the engine exists");
  t.add("deepshard.overlap_param_gather", boolean, kNone, INTO(zero.overlap_param_gather),
        "On a GPU at stages 1 and 2, gather the updated parameters during the next forward pass; "
        "true by default for the command's built-in models");
  t.add("deepshard.memory_budget", Type::size, kNone, INTO(activations.budget),
        "Memory limit per rank. To fit it, the engine keeps, recomputes or offloads the "
        "activations of each checkpointed region")
      .in({.lowest = 1e6});
  t.taken_by("checkpoints");
  t.add("deepshard.save_buffer_bytes", integer, int64_t{1} << 30, INTO(save_buffer_bytes),
        "Maximum bytes that a rank copies so that training can continue while a checkpoint is "
        "written; 0 by default with a memory budget");
  t.taken_by("monitors");
  t.block("deepshard.timeline");
  t.add("deepshard.timeline.path", folder, kNone, INTO(timeline.path),
        "Write a timeline for Perfetto to this file");
  t.add("deepshard.timeline.steps", integer, 10, INTO(timeline.steps),
        "Number of steps in the timeline, from the first")
      .in({.lowest = 1, .highest = 10'000});
  t.taken_by("zero");
  t.add("deepshard.parameter_groups", groups, Json::array(), {store_groups, "parameter_groups"},
        "Learning-rate scale and weight decay by parameter name; the first matching group applies");
  t.add("deepshard.decay_biases_and_norms", boolean, true, INTO(decay_biases_and_norms),
        "If false, parameters of fewer than two dimensions get no weight decay, unless their group "
        "sets one");
  t.taken_by("config_schemas");
  t.block("deepshard.scheduler");
  t.choice(
      "deepshard.scheduler.name", {"linear", "cosine", "constant", "constant_with_warmup"}, kNone,
      INTO(scheduler.trainer_type),
      "A learning-rate schedule of Hugging Face's Trainer, in the place of a `scheduler` block");
  t.add("deepshard.scheduler.warmup_steps", integer, kNone, INTO(scheduler.warmup_steps),
        "Number of steps in which the learning rate rises linearly from 0; if absent, none");
  t.add("deepshard.scheduler.total_steps", integer, kNone, INTO(scheduler.total_steps),
        "Number of steps after which a `linear` or `cosine` schedule has reached 0")
      .in(kPositive);
  t.taken_by("activation");
  t.add("deepshard.activation_offload_path", folder, kNone, INTO(activations.offload_path),
        "On a CPU device, offload checkpointed inputs to an unnamed file in this folder");
  t.add("deepshard.selective_recompute", boolean, false, INTO(activations.selective),
        "Selective activation checkpointing: save the outputs of matmuls, convolutions and "
        "attention, and "
        "recompute only the rest");
  t.taken_by("parallel");
  t.block("deepshard.pipeline");
  t.choice("deepshard.pipeline.schedule", {"1f1b", "gpipe"}, "1f1b", INTO(pipeline.schedule),
           "The order of a stage's forward and backward passes");
  t.choice("deepshard.pipeline.checkpoint", {"always", "except_last", "never"}, "never",
           INTO(pipeline.checkpoint),
           "Which micro-batches use activation checkpointing; `always` by default with a "
           "checkpoint interval, a memory budget or an `activation_checkpointing` block");
  t.add("deepshard.pipeline.balance", counts, kNone, INTO(pipeline.balance),
        "Number of layers in each stage; it overrides `pipeline.partition`")
      .in({.lowest = 1, .highest = 1e9});
  t.add("deepshard.pipeline.deferred_batch_norm", boolean, false,
        INTO(pipeline.deferred_batch_norm),
        "Update BatchNorm's running statistics once per batch, not once per micro-batch");
  t.taken_by("engine");
  t.block("deepshard.fp8");
  t.add("deepshard.fp8.enabled", boolean, false, INTO(fp8.enabled),
        "Run the matmuls of linear layers in FP8");
  t.taken_by("precision");
  t.choice("deepshard.fp8.format", {"hybrid", "e4m3", "e5m2"}, "hybrid", INTO(fp8.format),
           "The FP8 format; `hybrid` uses E4M3 for inputs and weights, and E5M2 for gradients");
  t.choice("deepshard.fp8.scaling", {"delayed", "current"}, "delayed", INTO(fp8.scaling),
           "Whether a scale comes from earlier steps (`delayed`) or from the tensor itself");
  t.choice("deepshard.fp8.amax_compute_algo", {"max", "most_recent"}, "max", INTO(fp8.amax),
           "Which entry of the amax history gives a delayed scale");
  t.add("deepshard.fp8.margin", integer, 0, INTO(fp8.margin),
        "Scales are divided by 2 to this power")
      .in({.highest = 8});
  t.taken_by("engine");
  t.add("deepshard.fp8.amax_history_len", integer, 1024, INTO(fp8.history),
        "Number of steps whose largest magnitudes (amax) delayed scaling keeps")
      .in({.lowest = 1, .highest = 65'536});
  t.add("deepshard.fp8.exclude", names, Json::array(), INTO(fp8.exclude),
        "Name patterns of the weights whose layers do not use FP8; `*` matches any text");
  t.block("deepshard.adascale");
  t.add("deepshard.adascale.enabled", boolean, false, INTO(adascale.enabled),
        "Use AdaScale: a gain computed from the gradients' variance multiplies the learning rate "
        "and advances the schedule");
  t.add("deepshard.adascale.scale", number, kNone, INTO(adascale.scale),
        "The batch size, as a multiple of the one that the learning rate was tuned for; if absent, "
        "that base is one micro-batch")
      .in({.lowest = 1, .highest = 1e9});
  t.add("deepshard.adascale.smoothing", number, kNone, INTO(adascale.smoothing),
        "Fraction of AdaScale's running estimates that each step keeps; if absent, 1 - n / 1000 "
        "for n micro-batches on all ranks")
      .in(kFraction);
  t.block("deepshard.cpu");
  t.add(
       "deepshard.cpu.threads", integer, kNone, INTO(cpu.threads),
       "Threads per rank; if absent, the rank's share of the cores. `OMP_NUM_THREADS` overrides it")
      .in({.lowest = 1, .highest = 4096});
  t.add("deepshard.cpu.caching_allocator", boolean, true, INTO(cpu.caching_allocator),
        "Cache and reuse the memory of tensors, on huge pages");
  t.taken_by("zero");
  t.add("deepshard.cpu.fused_kernels", boolean, true, INTO(cpu.fused_kernels),
        "Use deepshard's kernels for the optimizer and the loss (also on a GPU), and for norms, "
        "activations, dropout and attention; false uses LibTorch's");
  t.add("deepshard.cpu.gradients_in_place", boolean, true, INTO(cpu.gradients_in_place),
        "Write matrix and embedding gradients straight into their bucket");
  t.taken_by("engine");
  t.choice("deepshard.cpu.matrix_library", {"auto", "libtorch", "builtin"}, "auto",
           INTO(cpu.matrix_library),
           "The library for fp32 and bf16 matrix multiplication and convolution");
}

#undef INTO

}  // namespace rows
}  // namespace

std::span<const Key> keys() {
  static const std::vector<Key> all = [] {
    using namespace rows;
    Table table;
    for (auto* add :
         {add_basics, add_activations, add_optimizer, add_scheduler, add_precision, add_zero,
          add_monitors, add_pipeline, add_other_deepspeed_keys, add_deepshard_keys}) {
      add(table);
    }
    return table.take();
  }();
  return all;
}

const Key* find_key(std::string_view path, std::string_view block_type) {
  for (const Key& key : keys()) {
    if (key.path == path &&
        (key.only_for.empty() || std::ranges::count(key.only_for, block_type) > 0)) {
      return &key;
    }
  }
  return nullptr;
}

}  // namespace deepshard::config

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace deepshard {

// The defaults are in the table of keys (keys.cpp). Each enum has the order of its key's choices.

enum class DataType { fp32, bf16, fp16 };
enum class OptimizerType { adam, adamw, sgd, adagrad, lion, lamb, muon };
enum class NewtonSchulz { gram, standard };
enum class SchedulerType { warmup, warmup_decay, warmup_cosine, range_test, one_cycle };
enum class TrainerSchedule { linear, cosine, constant, constant_with_warmup };
enum class WarmupType { log, linear };
enum class TransportType { automatic, shared_memory, mpi, nccl };
enum class OffloadDevice { none, cpu, nvme };
enum class MatrixLibrary { automatic, libtorch, builtin };
enum class PipelinePartition { best, uniform, parameters, time, memory };
enum class PipelineSchedule { one_f_one_b, gpipe };
enum class PipelineCheckpoint { always, except_last, never };
enum class Fp8Format { hybrid, e4m3, e5m2 };
enum class Fp8Scaling { delayed, current };
enum class AmaxRule { max, most_recent };

struct BatchSizes {
  int64_t global{};
  int64_t micro{};
  int64_t accumulation{};

  bool operator==(const BatchSizes&) const = default;
};

struct OptimizerConfig {
  OptimizerType type{};
  double lr{};
  double weight_decay{};
  double beta1{};
  double beta2{};
  double eps{};
  bool bias_correction{};
  bool adam_w_mode{};
  double momentum{};
  double dampening{};
  bool nesterov{};
  double lr_decay{};
  double initial_accumulator_value{};
  double min_coeff{};
  double max_coeff{};
  bool eps_inside_sqrt{};
  /// With Muon, `lr` is that of the matrices, and this is that of the other parameters.
  double adam_lr{};
  NewtonSchulz ns_method{};

  bool operator==(const OptimizerConfig&) const = default;
};

struct SchedulerConfig {
  std::optional<SchedulerType> type;
  int64_t last_batch_iteration{};
  double min_lr{};
  double max_lr{};
  bool max_lr_from_optimizer{};  ///< `max_lr` defaults to the optimizer's lr
  // The three warm-up schedules
  int64_t warmup_steps{};
  int64_t total_steps{};
  WarmupType warmup_type{};
  double warmup_min_ratio{};
  double cos_min_ratio{};
  // LRRangeTest
  int64_t step_size{};
  double step_rate{};
  bool staircase{};
  // OneCycle
  int64_t first_steps{};
  int64_t second_steps{};
  int64_t first_stairs{};
  int64_t second_stairs{};
  int64_t decay_steps{};
  double decay_lr_rate{};
  bool cycle_momentum{};
  double min_momentum{};
  double max_momentum{};
  double decay_momentum_rate{};
  /// One of the schedules of Hugging Face's Trainer, in the place of `type`. It uses `warmup_steps`
  /// and `total_steps`.
  std::optional<TrainerSchedule> trainer_type;

  bool operator==(const SchedulerConfig&) const = default;
};

struct LossScaleConfig {
  double fixed{};  ///< 0 means dynamic
  int64_t initial_power{};
  int64_t window{};
  int64_t hysteresis{};
  bool consecutive_hysteresis{};
  double minimum{};

  bool operator==(const LossScaleConfig&) const = default;
};

struct PrecisionConfig {
  bool bf16{};
  bool fp16{};
  LossScaleConfig loss_scale;
  bool autocast{};
  std::optional<DataType> autocast_type;
  bool check_grad_overflow{};
  std::optional<DataType> accumulation;
  std::optional<DataType> communication;
  std::vector<std::string> keep_in_fp32;  ///< wildcard patterns of parts of parameter names

  bool operator==(const PrecisionConfig&) const = default;
};

struct Fp8Config {
  bool enabled{};
  Fp8Format format{};
  Fp8Scaling scaling{};
  int64_t history{};
  AmaxRule amax{};
  int64_t margin{};
  std::vector<std::string> exclude;  ///< wildcard patterns of parameter names

  bool operator==(const Fp8Config&) const = default;
};

struct AdaScaleConfig {
  bool enabled{};
  std::optional<double> scale;
  std::optional<double> smoothing;

  bool operator==(const AdaScaleConfig&) const = default;
};

struct OffloadConfig {
  OffloadDevice device{};
  std::string path;

  bool operator==(const OffloadConfig&) const = default;
};

/// The modules whose parameters ZeRO stage 3 gathers together.
struct LeafModuleConfig {
  std::vector<std::string> classes;
  std::vector<std::string> names;
  std::vector<std::string> name_suffixes;

  bool operator==(const LeafModuleConfig&) const = default;
};

/// The `zero_optimization` block. Its sizes count elements, not bytes.
struct ZeroConfig {
  int64_t stage{};
  bool overlap_comm{};
  bool overlap_comm_on_gpu{};  ///< true unless the config turns `overlap_comm` off
  std::optional<bool> overlap_param_gather;
  int64_t hpz_partition_size{};  ///< 0 and 1 both mean all data-parallel ranks
  int64_t reduce_bucket_size{};
  int64_t allgather_bucket_size{};
  int64_t sub_group_size{};
  OffloadConfig offload_optimizer;
  // Stage 3
  OffloadConfig offload_param;
  int64_t param_persistence_threshold{};
  std::optional<int64_t> model_persistence_threshold;
  int64_t prefetch_bucket_size{};
  int64_t max_live_parameters{};
  int64_t max_reuse_distance{};
  LeafModuleConfig leaf_module;

  bool operator==(const ZeroConfig&) const = default;
};

/// The optimizer settings of the parameters whose names match one of the wildcard patterns in
/// `match`.
struct ParameterGroup {
  std::vector<std::string> match;
  double lr_scale = 1;
  std::optional<double> weight_decay;

  bool operator==(const ParameterGroup&) const = default;
};

/// The settings of activation checkpointing.
struct ActivationConfig {
  bool enabled{};  ///< the config has the block, or a budget
  bool partition{};
  bool offload{};
  bool contiguous{};
  int64_t regions{};  ///< 0 if not given
  bool synchronize{};
  bool profile{};
  bool selective{};
  std::string offload_path;
  int64_t budget{};  ///< in bytes; 0 if not given

  bool operator==(const ActivationConfig&) const = default;
};

struct PipelineConfig {
  int64_t stages{};  ///< 0 and 1 both mean one
  PipelinePartition partition{};
  std::vector<int64_t> balance;  ///< layers by stage; empty if not given
  PipelineSchedule schedule{};
  PipelineCheckpoint checkpoint{};
  int64_t checkpoint_interval{};
  bool deferred_batch_norm{};

  int depth() const { return stages > 1 ? static_cast<int>(stages) : 1; }
  bool operator==(const PipelineConfig&) const = default;
};

/// The settings that divide a sample's tokens.
struct SequenceConfig {
  int64_t parallel_size{};
  bool in_tensor_group{};  ///< Megatron's sequence parallelism
  int64_t tiles{};

  bool operator==(const SequenceConfig&) const = default;
};

struct ExpertConfig {
  bool is_parallel{};
  int64_t parallel_size{};
  std::optional<double> aux_loss_coef;

  int ranks() const { return is_parallel ? static_cast<int>(parallel_size) : 1; }
  bool operator==(const ExpertConfig&) const = default;
};

struct CpuConfig {
  std::optional<int64_t> threads;
  bool caching_allocator{};
  bool fused_kernels{};
  bool gradients_in_place{};
  MatrixLibrary matrix_library{};

  bool operator==(const CpuConfig&) const = default;
};

/// The settings of a monitor that writes files: TensorBoard or CSV.
struct SinkConfig {
  bool enabled{};
  std::string output_path;
  std::string job_name;

  bool operator==(const SinkConfig&) const = default;
};

struct CommsLoggerConfig {
  bool enabled{};
  bool verbose{};
  bool prof_all{};
  bool debug{};
  std::vector<std::string> prof_ops;

  bool operator==(const CommsLoggerConfig&) const = default;
};

struct FlopsProfilerConfig {
  bool enabled{};
  int64_t profile_step{};
  int64_t module_depth{};
  int64_t top_modules{};
  bool detailed{};
  std::string output_file;

  bool operator==(const FlopsProfilerConfig&) const = default;
};

struct TimelineConfig {
  std::string path;
  int64_t steps{};

  bool operator==(const TimelineConfig&) const = default;
};

/// A resolved ds_config.json, with the defaults filled in and the batch sizes derived.
struct Config {
  BatchSizes batch;
  OptimizerConfig optimizer;
  std::vector<ParameterGroup> parameter_groups;
  bool decay_biases_and_norms{};
  SchedulerConfig scheduler;
  double gradient_clipping{};
  PrecisionConfig precision;
  Fp8Config fp8;
  AdaScaleConfig adascale;
  ZeroConfig zero;
  ActivationConfig activations;
  int64_t tensor_parallel{};  ///< 0 and 1 both mean none
  PipelineConfig pipeline;
  SequenceConfig sequence;
  ExpertConfig experts;
  std::optional<int64_t> steps_per_print;
  bool wall_clock_breakdown{};
  TransportType transport{};
  double timeout_seconds{};
  int64_t replica_check_interval{};
  std::vector<std::string> local_buffers;  ///< wildcard patterns of buffers' names
  bool sync_batch_norm{};
  bool deterministic{};
  bool tf32{};
  bool drop_last{};
  int64_t save_buffer_bytes{};
  CpuConfig cpu;
  SinkConfig tensorboard;
  SinkConfig csv_monitor;
  CommsLoggerConfig comms_logger;
  FlopsProfilerConfig flops_profiler;
  TimelineConfig timeline;

  bool operator==(const Config&) const = default;
};

}  // namespace deepshard

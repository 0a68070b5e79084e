#include <ATen/Parallel.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/keys.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/ranks.h>
#include <deepshard/launcher/train/run_summary.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

namespace deepshard::launcher {
namespace {

std::string describe_recompute(const ActivationConfig& config, const Workload& work) {
  if (!config.enabled || !work.shape) return "";
  const auto layers = static_cast<int64_t>(work.shape(1).layers);
  return fmt::format(", activation checkpointing {} {} regions",
                     config.budget > 0 ? "planned for" : "in",
                     config.regions > 0 ? std::min(config.regions, layers) : layers);
}

std::string describe_pipeline(const PipelineConfig& config) {
  constexpr std::array kModes{"always", "except_last", "never"};
  return fmt::format(", a {} pipeline of {} with checkpoint {}",
                     config.schedule == PipelineSchedule::gpipe ? "GPipe" : "1F1B", config.depth(),
                     kModes[static_cast<size_t>(config.checkpoint)]);
}

std::string describe_lr(const Config& config) {
  const SchedulerConfig& s = config.scheduler;
  if (s.type) return "with the scheduler's lr";
  std::string text = fmt::format("lr {:g}", config.optimizer.lr);
  if (config.optimizer.type == OptimizerType::muon)
    text += fmt::format(" for matrices and {:g} for the rest", config.optimizer.adam_lr);
  if (s.trainer_type && s.warmup_steps > 0)
    text += fmt::format(" after {} steps of warm-up", s.warmup_steps);
  if (s.trainer_type == TrainerSchedule::linear) text += " with a linear decay";
  if (s.trainer_type == TrainerSchedule::cosine) text += " with a cosine decay";
  return text;
}

std::string describe_count(double count, int decimals) {
  return count < 1e5 ? fmt::format("{:.0f}", count)
                     : fmt::format("{:.{}f}M", count / 1e6, decimals);
}

std::string describe_lora(const Workload& work) {
  const nlohmann::json& lora = work.record.lora;
  const auto targets = lora["target_modules"].get<std::vector<std::string>>();
  return fmt::format("LoRA: {} parameters train, with rank {}, alpha {:g} and dropout {:g}, on {}",
                     describe_count(work.shape(1).trained(), 2), lora["r"].dump(),
                     lora["lora_alpha"].get<double>(), lora["lora_dropout"].get<double>(),
                     targets.size() > 8 ? fmt::format("{} layers", targets.size())
                                        : printable(fmt::format("{}", fmt::join(targets, ", "))));
}

std::string describe_optimizer(const Config& config) {
  const auto& names = config::find_key("optimizer.type", {})->choices;
  return fmt::format("optimizer: {}, {}, weight decay {:g}{}, {}",
                     names.at(static_cast<size_t>(config.optimizer.type)), describe_lr(config),
                     config.optimizer.weight_decay,
                     config.optimizer.weight_decay > 0 && !config.decay_biases_and_norms
                         ? " but not on biases and norms"
                         : "",
                     config.gradient_clipping > 0
                         ? fmt::format("gradients clipped at {:g}", config.gradient_clipping)
                         : "no clipping");
}

std::string describe_checkpoints(const CheckpointArguments& wanted) {
  if (wanted.never) return "checkpoints: none";
  const std::string folder = wanted.output.value_or("a new folder");
  const std::string when =
      wanted.minutes > 0 ? fmt::format("every {:g} minutes", wanted.minutes) : "not by time";
  // Only mpirun knows what it does with Ctrl-C, and Open MPI's kills the ranks.
  const std::string stop =
      is_started_rank() || !comm::detect_launch()
          ? "Ctrl-C saves and stops"
          : fmt::format("to save and stop, run `kill -USR1 {}` on {}, as Ctrl-C would not save",
                        getpid(), comm::host_name());
  return fmt::format("checkpoints: in {}, {}; {}", folder, when, stop);
}

}  // namespace

std::string describe_samples(const Job& job) {
  const Workload& work = job.work;
  if (!work.is_language_model()) return "samples";
  if (work.layout == Workload::Layout::uniform)
    return fmt::format("samples of {} {}", work.length, work.unit);
  return fmt::format("{} samples of up to {} tokens",
                     work.layout == Workload::Layout::packed ? "packed" : "padded", work.length);
}

void print_run_summary(const Job& job, const TrainArguments& arguments, bool resumes,
                       Progress& progress) {
  const Config& config = job.engine->config();
  const Mesh& mesh = job.engine->mesh();
  const Group& ranks = mesh.world();
  const bool split = mesh.tensor().size() > 1;
  int64_t parameters = 0;
  for (const at::Tensor& parameter : job.engine->model()->parameters())
    parameters += parameter.numel();
  progress.print(fmt::format(
      "model: {}, {} {}parameters{} in {}{}", arguments.model,
      describe_count(static_cast<double>(parameters), 1), resumes ? "loaded " : job.work.weights,
      mesh.pipeline().size() > 1 ? " on rank 0"
      : split                    ? " per rank"
                                 : "",
      config.precision.bf16   ? "bf16"
      : config.precision.fp16 ? "fp16"
                              : "fp32",
      job.is_pipeline() ? "" : describe_recompute(config.activations, job.work)));
  if (!job.work.record.lora.is_null()) progress.print(describe_lora(job.work));
  progress.print(fmt::format("data: {}, {} {}, and {} held out",
                             arguments.data.files.empty()
                                 ? "the plug-in's"
                                 : fmt::format("{}", fmt::join(arguments.data.files, " ")),
                             job.training_samples, describe_samples(job), job.held_out_samples));
  if (!job.device.is_cpu()) progress.print("rank 0's device: " + describe_device(job.device));
  const Group& busiest = job.device.is_cpu()                   ? ranks
                         : mesh.data_and_sequence().size() > 1 ? mesh.data_and_sequence()
                         : split                               ? mesh.tensor()
                                                               : mesh.pipeline();
  std::string groups;
  for (const MeshAxis axis : {MeshAxis::tensor, MeshAxis::sequence, MeshAxis::expert}) {
    if (mesh[axis].size() > 1)
      groups += fmt::format(", {} groups of {}", name_of(axis), mesh[axis].size());
  }
  const int threads = job.engine->forward(at::get_num_threads);
  progress.print(fmt::format("ranks: {} ({}), threads per rank: {}, ZeRO stage {}{}{}",
                             ranks.size(), busiest.transport(job.device), threads,
                             config.zero.stage, groups,
                             job.is_pipeline() ? describe_pipeline(config.pipeline) : ""));
  progress.print(fmt::format(
      "batch: {} = micro-batch {} x accumulation {} x data-parallel ranks {}", config.batch.global,
      config.batch.micro, config.batch.accumulation, mesh.data().size()));
  progress.print(describe_optimizer(config));
  progress.print(describe_checkpoints(arguments.saves));
}

}  // namespace deepshard::launcher

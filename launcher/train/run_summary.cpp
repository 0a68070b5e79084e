#include <ATen/Parallel.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/config_schemas/keys.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/ranks.h>
#include <deepshard/launcher/train/run_summary.h>
#include <fmt/format.h>
#include <unistd.h>

namespace deepshard::launcher {
namespace {

std::string describe_recompute(const ActivationConfig& config, const Workload& work) {
  if (!config.enabled || !work.shape) return "";
  const auto layers = static_cast<int64_t>(work.shape->layers);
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

std::string describe_optimizer(const Config& config) {
  const auto& names = config::find_key("optimizer.type", {})->choices;
  return fmt::format("optimizer: {}, {}, weight decay {:g}, {}",
                     names.at(static_cast<size_t>(config.optimizer.type)),
                     config.scheduler.type ? "with the scheduler's lr"
                                           : fmt::format("lr {:g}", config.optimizer.lr),
                     config.optimizer.weight_decay,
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
  return job.work.unit.empty() ? "samples"
                               : fmt::format("samples of {} {}", job.work.length, job.work.unit);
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
  progress.print(
      fmt::format("model: {}, {:.1f}M {}parameters{} in {}{}", arguments.model,
                  static_cast<double>(parameters) / 1e6, resumes ? "loaded " : job.work.weights,
                  mesh.pipeline().size() > 1 ? " on rank 0"
                  : split                    ? " per rank"
                                             : "",
                  config.precision.bf16   ? "bf16"
                  : config.precision.fp16 ? "fp16"
                                          : "fp32",
                  job.is_pipeline() ? "" : describe_recompute(config.activations, job.work)));
  progress.print(fmt::format("data: {}, {} {}, and {} held out",
                             arguments.data.file.empty() ? "the plug-in's" : arguments.data.file,
                             job.training_samples, describe_samples(job), job.held_out_samples));
  if (!job.device.is_cpu()) progress.print("rank 0's device: " + describe_device(job.device));
  const Group& busiest = job.device.is_cpu()      ? ranks
                         : mesh.data().size() > 1 ? mesh.data()
                         : split                  ? mesh.tensor()
                                                  : mesh.pipeline();
  const int threads = job.engine->forward(at::get_num_threads);
  progress.print(
      fmt::format("ranks: {} ({}), threads per rank: {}, ZeRO stage {}{}{}", ranks.size(),
                  busiest.transport(job.device), threads, config.zero.stage,
                  split ? fmt::format(", tensor groups of {}", mesh.tensor().size()) : "",
                  job.is_pipeline() ? describe_pipeline(config.pipeline) : ""));
  progress.print(fmt::format(
      "batch: {} = micro-batch {} x accumulation {} x data-parallel ranks {}", config.batch.global,
      config.batch.micro, config.batch.accumulation, mesh.data().size()));
  progress.print(describe_optimizer(config));
  progress.print(describe_checkpoints(arguments.saves));
}

}  // namespace deepshard::launcher

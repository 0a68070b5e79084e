#include <ATen/Context.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/train/job.h>
#include <deepshard/launcher/train/memory_check.h>
#include <deepshard/launcher/train/passes.h>
#include <deepshard/launcher/train/resumption.h>
#include <deepshard/launcher/train/run_summary.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>
#include <set>

namespace deepshard::launcher {
namespace {

namespace fs = std::filesystem;

/// Only rank 0 has the job's standard input.
ConfigSource read_config(const std::string& file, const Group& world) {
  std::string text;
  comm::fail_together(world, [&] {
    if (file != "-" || world.rank() == 0) text = config::read_text(file);
  });
  if (file == "-") text = comm::gather_text(world, text, "the config").front();
  return ConfigSource::from_text(std::move(text), file);
}

/// Returns the length for which a micro-batch of equal samples needs as much memory as the largest
/// that is to be expected. Packing gives the longest example few companions.
int64_t planning_length(const Job& job, int64_t micro) {
  if (job.work.layout != Workload::Layout::packed) return job.work.length;
  int64_t tokens = 0;
  for (int64_t sample = 0; sample < job.training_samples; ++sample)
    tokens += job.work.length_of(sample);
  return std::min(job.work.length, tokens / job.training_samples + job.work.length / micro);
}

void require_room_here(const Job& job, const Config& config, bool verified,
                       const std::vector<std::string>& hosts, int rank) {
  const int64_t sequence = planning_length(job, config.batch.micro);
  const engine::Deployment deployment{std::ssize(hosts),
                                      std::ssize(std::set(hosts.begin(), hosts.end())), sequence,
                                      !job.device.is_cpu(), verified};
  require_memory(config, job.work.shape(sequence), deployment,
                 std::ranges::count(hosts, hosts[rank]), memory_limit());
}

void check_evaluation_flags(const TrainArguments& arguments) {
  const EvaluationArguments& eval = arguments.eval;
  if (!eval.has_data() &&
      (eval.every > 0 || eval.load_best || eval.strategy == "steps" || eval.strategy == "epoch"))
    fail("there is nothing to evaluate on; pass --eval-data or --eval-fraction");
  if (eval.strategy == "steps" && eval.every == 0) fail("--eval_strategy steps needs --eval_steps");
  if (eval.load_best && (!arguments.saves.output || eval.strategy == "no"))
    fail("--load-best needs --output, and evaluations during the run");
}

void hold_out(Job& job, double fraction) {
  const int64_t samples = std::max<int64_t>(0, job.work.plugin->samples());
  job.held_out_samples =
      job.work.eval_samples + std::llround(fraction * static_cast<double>(samples));
  if (fraction > 0 && samples > 0)
    job.held_out_samples = std::max<int64_t>(1, job.held_out_samples);
  job.training_samples = samples - job.held_out_samples;
  if (fraction > 0)
    job.work.eval_data = fmt::format("the last {} of {}", job.held_out_samples, samples);
}

void require_samples(const Job& job, const TrainArguments& arguments, int64_t needed) {
  if (job.training_samples >= needed) return;
  const bool is_text = job.work.is_language_model();
  fail(
      "{} is too short: it gives {} training {}, and one step needs {}; use more data, or lower "
      "{}{}train_batch_size",
      is_text ? "the data file " + arguments.data.file() : "the plug-in's data",
      job.training_samples, describe_samples(job), needed, is_text ? "--seq-len or " : "",
      arguments.eval.fraction > 0 ? "--eval-fraction or " : "");
}

/// Finds the run's length, and returns the config with that length filled in.
PreparedConfig plan_steps(Job& job, const TrainArguments& arguments, const Resumption& from,
                          const ConfigSource& written, int ranks) {
  RunArguments run = static_cast<const RunArguments&>(arguments);
  if (job.work.shape)
    run.flags.model_width = static_cast<int64_t>(job.work.shape(job.work.length).width);
  job.step = from.step;
  job.position = from.position;
  // The batch size does not depend on the number of steps.
  job.steps = run.flags.steps.emplace(arguments.flags.steps.value_or(1));
  PreparedConfig prepared = prepare_config(written, run, ranks);
  const Resolution resolution = resolve(prepared.source, prepared.options);
  if (!resolution.valid()) return prepared;
  const int64_t batch = resolution.config.batch.global;
  const bool ends_epochs = arguments.epochs || job.work.layout != Workload::Layout::uniform;
  require_samples(job, arguments, ends_epochs ? 1 : batch);
  if (ends_epochs) job.epochs = {job.training_samples, batch};
  if (!arguments.epochs) return prepared;
  run.flags.steps = job.steps =
      job.step + Epochs{job.training_samples, batch}.steps_until(*arguments.epochs, job.position);
  return prepare_config(written, run, ranks);
}

void refuse_overwriting_inputs(const TrainArguments& arguments, std::string_view setting,
                               const fs::path& output) {
  if (output.empty()) return;
  std::vector<fs::path> inputs{arguments.config, arguments.model, arguments.data.tokenizer,
                               arguments.data.chat_template};
  std::error_code absent;
  for (const auto& names : {arguments.data.files, arguments.eval.files, {arguments.lora.adapter}}) {
    for (const std::string& name : names) {
      inputs.emplace_back(name);
      if (names_a_plugin(arguments.model)) continue;
      for (const auto& entry : fs::recursive_directory_iterator(name, absent))
        inputs.push_back(entry.path());
    }
  }
  for (const auto& entry : fs::directory_iterator(arguments.model, absent)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".safetensors" || file.filename() == "config.json" ||
        file.stem().extension() == ".index" || data::TokenizerFiles::is_one(file.filename())) {
      inputs.push_back(file);
    }
  }
  for (const fs::path& input : inputs) {
    if (fs::equivalent(input, output, absent)) {
      fail("{} would overwrite the input {}; name another file", setting, input.string());
    }
  }
  if (output.has_parent_path() &&
      checkpoints::has_serial(fs::weakly_canonical(output).parent_path()))
    fail("{} lies inside a checkpoint; name another file", setting);
}

std::string describe_job(const TrainArguments& arguments, const Job& job) {
  const RunRecord& record = job.work.record;
  std::string text =
      fmt::format("--steps {}\n--verify {}\n--save-every {}\n{} --output\n--no-save {}\n",
                  job.steps, arguments.verify, arguments.saves.every,
                  arguments.saves.output ? "an" : "no", arguments.saves.never);
  text += fmt::format("--eval-data {}\n--eval-every {} {}\n--no-packing {}\nLoRA {} on {}\n",
                      job.work.eval_data, arguments.eval.every, arguments.eval.strategy,
                      arguments.no_packing, record.lora.dump(), record.base.checksum);
  for (const std::string& option : arguments.model_options)
    text += fmt::format("--model-option {}\n", option);
  for (const nlohmann::json* part : {&record.data, &record.model}) {
    for (const auto& [key, value] : part->items())
      text += fmt::format("{} {}\n", key, value.dump());
  }
  return text;
}

}  // namespace

Job set_up(const TrainArguments& arguments, const Resumption& from, const Group& world,
           Progress& progress) {
  const bool resumes = !from.checkpoint.empty();
  if (!from.restored_flags.empty())
    progress.print(
        printable(fmt::format("from the checkpoint: {}", fmt::join(from.restored_flags, " "))));
  Job job;
  job.device = choose_device(arguments.device, world);
  const ConfigSource written = read_config(arguments.config, world);
  const std::vector<std::string> hosts = comm::gather_text(world, comm::host_name(), "the hosts");
  std::optional<PreparedConfig> prepared;
  Config config;
  comm::fail_together(world, [&] { check_evaluation_flags(arguments); });
  const bool is_plugin = names_a_plugin(arguments.model);
  // Ranks that disagree on this would wait for each other.
  comm::require_same(world, is_plugin ? "--model is a plug-in" : "--model is not a plug-in",
                     "the job");
  const Inputs inputs =
      is_plugin ? Inputs() : locate_inputs(arguments, from.run(), world, progress);
  at::manual_seed(arguments.seed);  // a plug-in may draw its data
  comm::fail_together(world, [&] {
    job.work = is_plugin
                   ? open_plugin(arguments)
                   : open_language_model(arguments, inputs, from.run(), from.took_bytes, progress);
    job.work.record.data.update({{"--seed", arguments.seed},
                                 {"--no-shuffle", arguments.no_shuffle},
                                 {"--eval-fraction", arguments.eval.fraction}});
    hold_out(job, arguments.eval.fraction);
    prepared = plan_steps(job, arguments, from, written, world.size());
    const Resolution resolution = resolve(prepared->source, prepared->options);
    if (!resolution.valid()) return;  // the engine will report why
    config = resolution.config;
    if (!is_plugin && !job.device.is_cpu())
      overlap_param_gather_by_default(prepared->source, config);
    job.follows_recipe = prepared->follows_recipe;
    refuse_overwriting_inputs(arguments, "--metrics", arguments.metrics.value_or(""));
    refuse_overwriting_inputs(arguments, "deepshard.timeline.path",
                              resolution.config.timeline.path);
    refuse_overwriting_inputs(arguments, "flops_profiler.output_file",
                              resolution.config.flops_profiler.output_file);
    if (!arguments.ignore_estimate && job.work.shape)
      require_room_here(job, config, arguments.verify > 0, hosts, world.rank());
  });
  comm::require_same(world, describe_job(arguments, job), "the job");
  for (data::WatchedFile& file : job.work.sources) file.measure(world);
  std::string checksum;
  for (data::WatchedFile& file : job.work.data) checksum += file.measure(world);
  if (!checksum.empty()) job.work.record.data["--data's checksum"] = checksum;
  job.folder = std::make_unique<RunFolder>(arguments.saves, from, world);

  // NOLINTBEGIN(bugprone-unchecked-optional-access): fail_together has filled them, or thrown
  at::manual_seed(arguments.seed);
  job.engine = std::make_unique<Engine>(
      [&](const Mesh& mesh) {
        // Build on the CPU, so that a seed gives the same initial weights on any device.
        auto model = job.work.plugin->build(mesh, config);
        if (model && !job.device.is_cpu()) model->to(job.device);
        auto* const layers = model ? model->as<Pipeline>() : nullptr;
        const PipelinePartition measure = config.pipeline.partition;
        if (layers != nullptr && !layers->has_sample() &&
            (measure == PipelinePartition::time || measure == PipelinePartition::memory)) {
          Samples samples(std::min(config.batch.micro, job.training_samples));
          std::iota(samples.begin(), samples.end(), 0);
          layers->set_sample(micro_batch_of(*job.work.plugin, samples));
        }
        return model;
      },
      prepared->source,
      Options{.world = world,
              .auto_values = prepared->options.auto_values,
              .default_optimizer = prepared->options.default_optimizer,
              .log = [&progress](const std::string& line) { progress.print(line); },
              .verbose = arguments.verbose});
  // NOLINTEND(bugprone-unchecked-optional-access)
  // Each data-parallel rank gets different dropout masks. The generator reads only the seed's low
  // 32 bits.
  at::manual_seed(arguments.seed + uint64_t{0x9E3779B9} * (job.engine->mesh().data().rank() + 1));

  if (resumes) resume(job, arguments, from);

  comm::fail_together(world, [&] {
    if (arguments.metrics && world.rank() == 0)
      job.metrics.emplace(*arguments.metrics, from.metrics_line);
  });
  if (job.metrics && !job.metrics->copy().empty())
    progress.print(fmt::format("the earlier lines of {} are kept in {}",
                               arguments.metrics.value_or(""), job.metrics->copy()));
  if (!job.work.is_language_model()) progress.count_in("samples");
  progress.count_to(job.steps);
  if (job.epochs) progress.count_epochs_to(job.epochs->reached(job.position, job.steps - job.step));
  print_run_summary(job, arguments, resumes, progress);
  if (resumes) {
    progress.print(fmt::format("resumed {} after step {}", from.checkpoint, job.step));
  } else if (arguments.saves.resume_if_present) {
    progress.print("there is no checkpoint to resume, so the run starts afresh");
  }
  return job;
}

}  // namespace deepshard::launcher

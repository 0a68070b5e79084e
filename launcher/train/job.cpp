#include <ATen/Context.h>
#include <deepshard/checkpoints/catalog.h>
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
#include <deepshard/launcher/train/run_summary.h>
#include <deepshard/launcher/train/saved_flags.h>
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

void require_room_here(const Config& config, const engine::ModelShape& model, int64_t sequence,
                       bool accelerator, bool verified, const std::vector<std::string>& hosts,
                       int rank) {
  const engine::Deployment deployment{std::ssize(hosts),
                                      std::ssize(std::set(hosts.begin(), hosts.end())), sequence,
                                      accelerator, verified};
  require_memory(config, model, deployment, std::ranges::count(hosts, hosts[rank]), memory_limit());
}

void hold_out(Job& job, double fraction) {
  const int64_t samples = std::max<int64_t>(0, job.work.plugin->samples());
  job.held_out_samples = std::llround(fraction * static_cast<double>(samples));
  if (fraction > 0 && samples > 0)
    job.held_out_samples = std::max<int64_t>(1, job.held_out_samples);
  job.training_samples = samples - job.held_out_samples;
}

void require_samples(const Job& job, const TrainArguments& arguments, int64_t batch) {
  if (job.training_samples >= batch) return;
  fail(
      "{} is too short: it gives {} training {}, and one step needs {}; use more data, or lower "
      "{}{}train_batch_size",
      job.work.unit.empty() ? "the plug-in's data" : "the data file " + arguments.data.file,
      job.training_samples, describe_samples(job), batch,
      job.work.unit.empty() ? "" : "--seq-len or ",
      job.held_out_samples > 0 ? "--eval-fraction or " : "");
}

void refuse_overwriting_inputs(const TrainArguments& arguments, std::string_view setting,
                               const fs::path& output) {
  if (output.empty()) return;
  std::vector<fs::path> inputs{arguments.config, arguments.model, arguments.data.file,
                               arguments.data.tokenizer};
  std::error_code absent;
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

std::string describe_job(const TrainArguments& arguments, const RunRecord& record) {
  std::string text =
      fmt::format("--steps {}\n--verify {}\n--save-every {}\n{} --output\n--no-save {}\n",
                  arguments.steps(), arguments.verify, arguments.saves.every,
                  arguments.saves.output ? "an" : "no", arguments.saves.never);
  for (const std::string& option : arguments.model_options)
    text += fmt::format("--model-option {}\n", option);
  for (const nlohmann::json* part : {&record.data, &record.model}) {
    for (const auto& [key, value] : part->items())
      text += fmt::format("{} {}\n", key, value.dump());
  }
  return text;
}

void with_resume_hint(const std::function<void()>& read_checkpoint) {
  try {
    read_checkpoint();
  } catch (const comm::AllRanksError& fault) {
    if (std::string_view(fault.what()).find("The last good ") == std::string_view::npos) throw;
    fail<comm::AllRanksError>("{}, with --resume-from instead of any other resume flag",
                              fault.what());
  }
}

void resume(Job& job, const TrainArguments& arguments, const Origin& origin) {
  const std::string& checkpoint = origin.checkpoint;
  Loaded loaded{};
  with_resume_hint([&] { loaded = job.engine->load(checkpoint, {.fork = origin.fork}); });
  job.step = loaded.step;
  job.samples = loaded.samples;
  comm::fail_together(job.engine->mesh().world(), [&] {
    const std::optional<RunRecord> saved = RunRecord::parse(loaded.state.text);
    if (!saved)
      fail(
          "{} was written by another application, so its position in the data is unknown; export "
          "it, and pass that as --model",
          checkpoint);
    job.work.record.require_model_of(*saved, checkpoint);
    if (!arguments.saves.ignore_changes) job.work.record.require_data_of(*saved, checkpoint);
    job.work.record.bad_steps = saved->bad_steps;
    // Tokenized data needs no --tokenizer, but the run's later checkpoints should still have it.
    for (const auto& [name, bytes] : loaded.state.tensors) {
      if (name.starts_with(RunRecord::kFile) && arguments.data.tokenizer.empty())
        job.work.files.try_emplace(name.substr(std::strlen(RunRecord::kFile)),
                                   checkpoints::text_of(bytes));
    }
    if (job.step > arguments.steps())
      fail("{} is already at step {}, beyond --steps {}, which counts from the run's start",
           checkpoint, job.step, arguments.steps());
  });
}

const char* missing_flag(const TrainArguments& arguments) {
  if (arguments.config.empty()) return "--config";
  if (arguments.model.empty()) return "--model";
  return arguments.steps() > 0 ? nullptr : "--steps";
}

}  // namespace

Resumption prepare_resumption(TrainArguments& arguments, const Group& world) {
  Resumption from{Origin::find(arguments.saves, world), {}, {}, {}};
  if (from.checkpoint.empty()) {
    if (const char* flag = missing_flag(arguments))
      fail<comm::AllRanksError>("{} is required, because there is no checkpoint to resume", flag);
    return from;
  }
  checkpoints::Manifest manifest;
  try {
    comm::fail_together(world, [&] { manifest = checkpoints::Manifest::read(from.checkpoint); });
  } catch (const comm::AllRanksError&) {
    with_resume_hint([&] { checkpoints::require_intact(from.checkpoint, world); });
    throw;
  }
  comm::fail_together(world, [&] {
    from.restored_flags = restore_flags(manifest, world.size(), from.fork, arguments);
    if (const char* flag = missing_flag(arguments))
      fail("{} is required, because {} does not record it", flag, from.checkpoint);
    if (const nlohmann::json metadata = metadata_of(manifest); metadata.contains("byte_tokens"))
      from.took_bytes = metadata["byte_tokens"] == true;
    from.metrics_line = metadata_of(manifest).value(
        "metrics", fmt::format(R"({{"step":{},)", manifest.counters.step));
  });
  return from;
}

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
  at::manual_seed(arguments.seed);  // a plug-in may draw its data
  comm::fail_together(world, [&] {
    job.work = names_a_plugin(arguments.model)
                   ? open_plugin(arguments)
                   : open_language_model(arguments, resumes, from.took_bytes, progress);
    job.work.record.data.update({{"--seed", arguments.seed},
                                 {"--no-shuffle", arguments.no_shuffle},
                                 {"--eval-fraction", arguments.eval_fraction}});
    hold_out(job, arguments.eval_fraction);
    RunArguments run = static_cast<const RunArguments&>(arguments);
    if (job.work.shape) run.flags.model_width = static_cast<int64_t>(job.work.shape->width);
    prepared = prepare_config(written, run, world.size());
    const Resolution resolution = resolve(prepared->source, prepared->options);
    if (!resolution.valid()) return;  // the engine will report why
    config = resolution.config;
    require_samples(job, arguments, config.batch.global);
    refuse_overwriting_inputs(arguments, "--metrics", arguments.metrics.value_or(""));
    refuse_overwriting_inputs(arguments, "deepshard.timeline.path",
                              resolution.config.timeline.path);
    refuse_overwriting_inputs(arguments, "flops_profiler.output_file",
                              resolution.config.flops_profiler.output_file);
    if (!arguments.ignore_estimate && job.work.shape)
      require_room_here(config, *job.work.shape, job.work.length, !job.device.is_cpu(),
                        arguments.verify > 0, hosts, world.rank());
  });
  comm::require_same(world, describe_job(arguments, job.work.record), "the job");
  for (data::WatchedFile& file : job.work.data)
    job.work.record.data["--data's checksum"] = file.measure(world);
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
          std::vector<int64_t> samples(config.batch.micro);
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
  if (job.work.unit.empty()) progress.count_in("samples");
  print_run_summary(job, arguments, resumes, progress);
  if (resumes) {
    progress.print(fmt::format("resumed {} after step {}", from.checkpoint, job.step));
  } else if (arguments.saves.resume_if_present) {
    progress.print("there is no checkpoint to resume, so the run starts afresh");
  }
  return job;
}

}  // namespace deepshard::launcher

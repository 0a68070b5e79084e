#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/import.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/resumption.h>
#include <deepshard/launcher/train/saved_flags.h>

namespace deepshard::launcher {
namespace {

void with_resume_hint(const std::function<void()>& read_checkpoint) {
  try {
    read_checkpoint();
  } catch (const comm::AllRanksError& fault) {
    if (std::string_view(fault.what()).find("The last good ") == std::string_view::npos) throw;
    fail<comm::AllRanksError>("{}, with --resume-from instead of any other resume flag",
                              fault.what());
  }
}

const char* missing_flag(const TrainArguments& arguments) {
  if (arguments.config.empty()) return "--config";
  if (arguments.model.empty()) return "--model";
  return arguments.flags.steps || arguments.epochs ? nullptr : "--steps or --epochs";
}

}  // namespace

Resumption prepare_resumption(TrainArguments& arguments, const Group& world) {
  Resumption from{Origin::find(arguments.saves, world), {}, {}, {}, {}};
  if (from.checkpoint.empty()) {
    if (const char* flag = missing_flag(arguments))
      fail<comm::AllRanksError>("{} is required, because there is no checkpoint to resume", flag);
    return from;
  }
  checkpoints::Manifest manifest;
  try {
    comm::fail_together(world, [&] {
      const checkpoints::Reader reader(from.checkpoint);
      manifest = reader.manifest();
      from.record = RunRecord::of(reader);
      from.step = manifest.counters.step;
      from.position = from.record ? from.record->position.value_or(0) : manifest.counters.samples;
      if (!from.record && !checkpoints::is_imported(manifest))
        fail(
            "{} was written by another application, so its position in the data is unknown; export "
            "it, and pass that as --model",
            from.checkpoint);
    });
  } catch (const comm::AllRanksError&) {
    with_resume_hint([&] { checkpoints::require_intact(from.checkpoint, world); });
    throw;
  }
  comm::fail_together(world, [&] {
    if (from.record)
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

void resume(Job& job, const TrainArguments& arguments, const Resumption& from) {
  const std::string& checkpoint = from.checkpoint;
  RunRecord& record = job.work.record;
  Loaded loaded{};
  with_resume_hint([&] {
    loaded =
        job.engine->load(checkpoint, {.fork = from.fork,
                                      .base = record.base.checksum,
                                      .rename = from.record ? nullptr : job.work.name_in_model});
  });
  comm::fail_together(job.engine->mesh().world(), [&] {
    if (job.step > job.steps)
      fail("{} is already at step {}, beyond --steps {}, which counts from the run's start",
           checkpoint, job.step, job.steps);
    if (!from.record) return;
    const RunRecord& saved = *from.record;
    record.require_model_of(saved, checkpoint);
    if (!arguments.saves.ignore_changes) record.require_data_of(saved, checkpoint);
    record.bad_steps = saved.bad_steps;
    if (!from.fork && saved.best && saved.best->data == job.work.eval_data) {
      record.best = saved.best;
    } else if (!from.fork && saved.best && !arguments.saves.ignore_changes) {
      fail(
          "the run's best checkpoint, of step {}, was chosen on other held-out data; resume with "
          "the same, "
          "or export it and pass --ignore-changes, with which a new best one replaces it",
          saved.best->step);
    }
    // Tokenized data needs no --tokenizer, but the run's later checkpoints should still have it.
    for (const auto& [name, bytes] : loaded.state.tensors) {
      if (name.starts_with(RunRecord::kFile) && arguments.data.tokenizer.empty())
        job.work.files.try_emplace(name.substr(std::strlen(RunRecord::kFile)),
                                   checkpoints::text_of(bytes));
    }
  });
}

}  // namespace deepshard::launcher

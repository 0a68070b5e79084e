#pragma once

#include <deepshard/data/watched_file.h>
#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/plugin.h>
#include <deepshard/launcher/train/run_record.h>

namespace deepshard::launcher {

/// What --model and --data stand for. The built-in models have a plug-in's interface too.
struct Workload {
  std::unique_ptr<Plugin> plugin;
  RunRecord record;
  std::string weights;  ///< "loaded " or "random ", if that is known
  /// For a language model: a sample is so many "bytes" or "tokens".
  int64_t length = 1;
  std::string unit{};
  std::optional<engine::ModelShape> shape{};
  std::map<std::string, std::string> files{};  ///< for saves to keep
  bool byte_tokens = false;
  std::vector<data::WatchedFile> data{};  ///< the samples are read from the last one
};

/// These throw Error. `took_bytes` is that of the resumed run, if its save records it.
Workload open_language_model(const TrainArguments& arguments, bool resumes,
                             std::optional<bool> took_bytes, Progress& progress);
Workload open_plugin(const TrainArguments& arguments);

bool names_a_plugin(const std::string& model);

}  // namespace deepshard::launcher

#pragma once

#include <deepshard/data/watched_file.h>
#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/plugin.h>
#include <deepshard/launcher/train/run_record.h>

namespace deepshard::launcher {

/// A workload is the model and the data that --model and --data name. The built-in models also
/// implement the Plugin interface.
struct Workload {
  std::unique_ptr<Plugin> plugin;
  RunRecord record;
  std::string weights;  ///< "loaded " or "random ", if that is known
  /// For a language model: a sample's length, in `unit`, which is "bytes" or "tokens".
  int64_t length = 1;
  std::string unit{};
  std::optional<engine::ModelShape> shape{};
  std::map<std::string, std::string> files{};  ///< stored in each checkpoint
  bool byte_tokens = false;
  std::vector<data::WatchedFile> data{};  ///< the samples are read from the last one
};

/// Opens a built-in model and its data, or throws Error. `took_bytes` is whether the resumed run
/// read text without a tokenizer, if its checkpoint records that.
Workload open_language_model(const TrainArguments& arguments, bool resumes,
                             std::optional<bool> took_bytes, Progress& progress);
/// Loads the plug-in that --model names, or throws Error.
Workload open_plugin(const TrainArguments& arguments);

bool names_a_plugin(const std::string& model);

}  // namespace deepshard::launcher

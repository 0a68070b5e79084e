#pragma once

#include <deepshard/data/watched_file.h>
#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/launcher/plugin.h>
#include <deepshard/launcher/train/inputs.h>

namespace deepshard::launcher {

/// A workload is the model and the data that --model and --data name. The built-in models also
/// implement the Plugin interface.
struct Workload {
  /// How the samples of a micro-batch are laid out. Only examples differ in length.
  enum class Layout { uniform, packed, padded };

  std::unique_ptr<Plugin> plugin;
  RunRecord record;
  /// Returns a second plug-in, which only builds the model and computes its loss.
  std::function<std::unique_ptr<Plugin>()> make_second{};
  std::string weights{};                     ///< "loaded " or "random ", if that is known
  std::vector<data::WatchedFile> data{};     ///< the training samples are read from these
  std::vector<data::WatchedFile> sources{};  ///< these must not change during the run either
  /// The plug-in's last samples are those of --eval-data, which `eval_data` identifies.
  int64_t eval_samples = 0;
  std::string eval_data{};

  // The rest is for a language model.
  int64_t length = 1;  ///< the most that a sample may have, in `unit`
  std::string unit{};  ///< "bytes" or "tokens"
  Layout layout = Layout::uniform;
  std::function<int64_t(int64_t sample)> length_of = [](int64_t) { return 1; };
  std::function<engine::ModelShape(int64_t sequence)> shape{};
  std::map<std::string, std::string> files{};  ///< stored in each checkpoint
  bool byte_tokens = false;
  /// Maps the names in an imported checkpoint, as LoadOptions::rename does.
  std::function<std::string(const std::string&)> name_in_model{};

  bool is_language_model() const { return !unit.empty(); }
};

/// Returns the length of the samples that are cut from a text, unless --seq-len gives it.
inline int64_t default_text_length(int64_t positions) { return std::min<int64_t>(positions, 1024); }

/// Turns `deepshard.overlap_param_gather` on where it applies, unless the config sets it. The
/// command reads a built-in model's parameters only through the engine, so that is safe.
inline void overlap_param_gather_by_default(ConfigSource& source, const Config& config) {
  if (!config.zero.overlap_param_gather && (config.zero.stage == 1 || config.zero.stage == 2))
    source.set("deepshard.overlap_param_gather=true");
}

/// Opens a built-in model and its data, or throws Error. `resumed` is null for a new run.
/// `took_bytes` is whether that run read text without a tokenizer, if its checkpoint records that.
Workload open_language_model(const TrainArguments& arguments, const Inputs& inputs,
                             const RunRecord* resumed, std::optional<bool> took_bytes,
                             Progress& progress);
/// Loads the plug-in that --model names, or throws Error.
Workload open_plugin(const TrainArguments& arguments);

bool names_a_plugin(const std::string& model);

}  // namespace deepshard::launcher

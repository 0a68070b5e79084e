#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/corpus.h>
#include <deepshard/data/prepared_data.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/launcher/train/inputs.h>
#include <deepshard/models/model_source.h>
#include <fmt/ranges.h>

#include <future>
#include <thread>

namespace deepshard::launcher {
namespace {

/// Collective. Runs `work` on the ranks that have some. It may take longer than a collective may
/// wait, so all ranks keep meeting, and sleep in between.
void wait_for_work(const Group& world, bool has_work, const std::function<void()>& work) {
  std::future<void> task = has_work ? std::async(std::launch::async, work) : std::future<void>();
  for (std::chrono::milliseconds pause(1);;
       pause = std::min(2 * pause, std::chrono::milliseconds(200))) {
    std::this_thread::sleep_for(pause);
    const bool is_busy =
        has_work && task.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
    if (comm::max_numbers<1>(world, {is_busy ? 1 : 0}, "preparing the inputs")[0] == 0) break;
  }
  comm::fail_together(world, [&] {
    if (has_work) task.get();
  });
}

bool is_prepared(const std::vector<std::string>& files) {
  return files.size() == 1 && data::PreparedData::is_one(files.front());
}

class InputLocator {
 public:
  InputLocator(const TrainArguments& arguments, const RunRecord* resumed, Progress& progress)
      : arguments_(arguments), resumed_(resumed), python_(progress) {}

  Inputs locate() {
    Inputs inputs{locate_base(), locate_adapter(arguments_.lora.adapter, python_), {}, {}};
    const models::ModelSource source(inputs.model, models::ModelSource::Weights::random);
    if (arguments_.data.files.empty()) fail("--data is required, except for a plug-in");
    const data::TokenizerFiles files = tokenizer_files(inputs.model, arguments_.data);
    require_template_of_adapter(inputs.adapter, files);
    // A run goes on reading its data in the way that it began.
    std::optional<bool> as_examples;
    if (resumed_ != nullptr && !arguments_.saves.ignore_changes)
      as_examples = resumed_->has_examples();
    inputs.training = folder_for(arguments_.data, as_examples, source.architecture(), files);
    if (arguments_.eval.files.empty()) return inputs;
    inputs.evaluation = folder_for(evaluation_data(arguments_),
                                   inputs.training.empty() ? std::nullopt : std::optional(true),
                                   source.architecture(), files);
    return inputs;
  }

 private:
  std::string locate_base() {
    const bool has_lora = resumed_ != nullptr && !resumed_->base.checksum.empty();
    // The Hub may have moved on to other weights.
    if (has_lora && resumed_->base.name == arguments_.model &&
        std::filesystem::exists(resumed_->base.folder))
      return resumed_->base.folder;
    const bool reads_weights = resumed_ != nullptr ? has_lora : !arguments_.from_scratch;
    return locate_model(arguments_.model, reads_weights ? ModelPart::weights : ModelPart::tokenizer,
                        python_);
  }

  /// An adapter's folder may have the template that it was trained with.
  void require_template_of_adapter(const std::string& adapter,
                                   const data::TokenizerFiles& files) const {
    const data::DataArguments& data = arguments_.data;
    if (adapter.empty() || resumed_ != nullptr || !data.tokenizer.empty() ||
        !data.chat_template.empty())
      return;
    const std::string own = data::TokenizerFiles::find(adapter, "").chat_template();
    if (!own.empty() && own != files.chat_template())
      fail(
          "the adapter {} has another chat template than the model; choose one, by passing its "
          "folder as --tokenizer",
          arguments_.lora.adapter);
  }

  /// Returns whether the run is a fine-tune, for which even a plain text is read as examples.
  bool wants_examples() const {
    return arguments_.epochs || arguments_.lora.rank || !arguments_.lora.adapter.empty() ||
           (resumed_ != nullptr && !resumed_->lora.is_null());
  }

  std::string folder_for(const data::DataArguments& data, std::optional<bool> as_examples,
                         const models::Architecture& model, const data::TokenizerFiles& files) {
    const bool asks = !data.chat_template.empty() || data.eos_token || data.skip_bad_records;
    if (is_prepared(data.files)) {
      const bool prepares_none =
          is_prepared(arguments_.data.files) &&
          (arguments_.eval.files.empty() || is_prepared(arguments_.eval.files));
      if (prepares_none && (asks || data.text_field))
        fail("{} is prepared already; give the flags for reading its records to deepshard prepare",
             data.file());
      return data.file();
    }
    if (data::Corpus::holds_tokens(data) || as_examples == false) return "";
    const bool is_stream =
        !as_examples && !asks && !arguments_.packing && !arguments_.no_packing &&
        (!files.has_vocabulary() || (!wants_examples() && data::Corpus::holds_plain_text(data) &&
                                     is_native_tokenizer(files, model)));
    if (is_stream) return "";
    if (std::error_code absent; data.files.size() == 1 &&
                                data.file().find_first_of("*?[") == std::string::npos &&
                                !std::filesystem::exists(data.file(), absent))
      fail("cannot read {}: it does not exist{}", data.file(),
           std::filesystem::path(data.file()).has_extension()
               ? ""
               : ". A data set on the Hub must be downloaded first");
    return prepare_data(data, model, files, "", python_);
  }

  const TrainArguments& arguments_;
  const RunRecord* resumed_;
  PythonProcess python_;
};

}  // namespace

data::DataArguments evaluation_data(const TrainArguments& arguments) {
  data::DataArguments data = arguments.data;
  data.files = arguments.eval.files;
  return data;
}

Inputs locate_inputs(const TrainArguments& arguments, const RunRecord* resumed, const Group& world,
                     Progress& progress) {
  Inputs inputs;
  const auto locate = [&] { inputs = InputLocator(arguments, resumed, progress).locate(); };
  wait_for_work(world, world.rank() == 0, locate);
  if (world.size() == 1) return inputs;

  const auto from_first = [&](const std::string& text) {
    return comm::gather_text(world, text, "the inputs").front();
  };
  const std::string names =
      fmt::format("{}\n{}\n{}\n{}", arguments.model, arguments.lora.adapter,
                  fmt::join(arguments.data.files, "\n"), fmt::join(arguments.eval.files, "\n"));
  bool sees_them = from_first(names) == names;
  for (std::string* place :
       {&inputs.model, &inputs.adapter, &inputs.training, &inputs.evaluation}) {
    *place = from_first(*place);
    std::error_code absent;
    sees_them = sees_them && (!place->starts_with('/') || std::filesystem::exists(*place, absent));
  }
  // The caches' locks let only one rank of each host do the work.
  wait_for_work(world, !sees_them, locate);
  return inputs;
}

}  // namespace deepshard::launcher

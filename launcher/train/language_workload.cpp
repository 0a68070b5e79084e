#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/corpus.h>
#include <deepshard/data/examples.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/launcher/train/lora_setup.h>
#include <deepshard/launcher/train/workload.h>
#include <fmt/ranges.h>

namespace deepshard::launcher {
namespace {

using DatasetPointer = std::unique_ptr<data::Dataset>;

class NextToken final : public Plugin {
 public:
  /// `evaluation` may be null. Its samples follow those of `training`.
  NextToken(models::ModelSource source, DatasetPointer training, DatasetPointer evaluation,
            int64_t length)
      : source_(std::move(source)),
        training_(std::move(training)),
        evaluation_(std::move(evaluation)),
        length_(length) {}

  std::shared_ptr<torch::nn::Module> build(const Mesh& mesh, const Config& config) override {
    source_.architecture().require_splits(config);
    source_.cast_frozen_for(config.precision);
    if (mesh.pipeline().size() > 1) return std::move(source_).build_pipeline(mesh, length_);
    model_ = std::move(source_).build(mesh);
    model_->set_recompute(config.activations.enabled);
    return model_;
  }

  int64_t samples() const override {
    return training_->samples() + (evaluation_ ? evaluation_->samples() : 0);
  }

  int64_t length_of(int64_t sample) const {
    const int64_t first = training_->samples();
    return sample < first ? training_->length_of(sample) : evaluation_->length_of(sample - first);
  }

  std::vector<at::Tensor> batch(std::span<const int64_t> samples) override {
    const bool trains = samples.front() < training_->samples();
    std::vector<int64_t> own(samples.begin(), samples.end());
    for (int64_t& sample : own) sample -= trains ? 0 : training_->samples();
    const auto [inputs, targets, lengths] = (trains ? training_ : evaluation_)->read(own);
    return lengths.defined() ? std::vector{inputs, lengths, targets} : std::vector{inputs, targets};
  }

  at::Tensor loss(const std::vector<at::Tensor>& batch) override {
    return model_->loss_of_examples(batch.front(), batch.size() > 2 ? batch[1] : at::Tensor(),
                                    batch.back());
  }

 private:
  models::ModelSource source_;
  DatasetPointer training_;
  DatasetPointer evaluation_;
  int64_t length_;
  std::shared_ptr<models::LanguageModel> model_;
};

std::string name_of(const data::DataArguments& data) {
  return fmt::format("{}", fmt::join(data.files, " "));
}

/// The training or the evaluation data.
struct Split {
  DatasetPointer samples;
  std::string fingerprint;
  std::vector<data::WatchedFile> files;
};

class WorkloadBuilder {
 public:
  WorkloadBuilder(const TrainArguments& arguments, const Inputs& inputs, const RunRecord* resumed,
                  std::optional<bool> took_bytes, Progress& progress)
      : arguments_(arguments),
        inputs_(inputs),
        resumed_(resumed),
        took_bytes_(took_bytes),
        progress_(progress),
        source_(inputs.model, reads_weights() ? Weights::stored : Weights::random),
        files_(tokenizer_files(inputs.model, arguments.data)) {}

  Workload build() && {
    if (!arguments_.model_options.empty())
      fail("--model-option is for plug-ins, and {} is not one", arguments_.model);
    set_up_lora(arguments_.lora, inputs_.adapter, resumed_, source_);
    work_.record.model = model().json();
    work_.weights = source_.has_weights() ? "loaded " : "random ";
    work_.shape = [architecture = model()](int64_t sequence) {
      return architecture.shape(sequence);
    };
    if (const auto& lora = model().lora()) record_lora(*lora);

    const std::optional<data::PreparedData> training =
        open_prepared(inputs_.training, arguments_.data);
    const data::DataArguments eval_data = evaluation_data(arguments_);
    const std::optional<data::PreparedData> evaluation =
        open_prepared(inputs_.evaluation, eval_data);
    if (training && evaluation) evaluation->require_flags_of(*training);
    work_.length = choose_length(training, evaluation);
    Split trained =
        training ? open_examples(*training, arguments_.data) : open_stream(arguments_.data);
    describe_training(training, trained);
    Split held_out;
    if (!eval_data.files.empty()) {
      held_out = evaluation ? open_examples(*evaluation, eval_data) : open_stream(eval_data);
      describe_evaluation(held_out, eval_data);
    }
    if (training && evaluation) warn_of_overlap(*training, *evaluation);
    if (training) describe_export(*training);

    work_.make_second = [architecture = model(), length = work_.length] {
      return std::make_unique<NextToken>(models::ModelSource(architecture, {}, ""), nullptr,
                                         nullptr, length);
    };
    work_.name_in_model = [architecture = model()](const std::string& name) {
      return architecture.config().tied && name == "lm_head.weight" ? ""
                                                                    : architecture.param_name(name);
    };
    auto plugin = std::make_unique<NextToken>(std::move(source_), std::move(trained.samples),
                                              std::move(held_out.samples), work_.length);
    work_.length_of = std::bind_front(&NextToken::length_of, plugin.get());
    work_.plugin = std::move(plugin);
    work_.files = files_.contents;
    return std::move(work_);
  }

 private:
  using Weights = models::ModelSource::Weights;

  bool reads_weights() const {
    return resumed_ != nullptr ? !resumed_->base.checksum.empty() : !arguments_.from_scratch;
  }
  const models::Architecture& model() const { return source_.architecture(); }

  /// Random base weights are in no file, so the checkpoints then hold them too.
  void record_lora(const models::LoraConfig& lora) {
    work_.record.lora = lora.json();
    if (!reads_weights() || (!source_.has_weights() && resumed_ == nullptr)) return;
    const std::string folder = std::filesystem::absolute(inputs_.model).lexically_normal();
    work_.record.base = {arguments_.model == inputs_.model ? folder : arguments_.model, folder,
                         source_.checksum()};
    if (resumed_ != nullptr)
      require_base(resumed_->base, work_.record.base.checksum, arguments_.model, "--model");
  }

  std::optional<data::PreparedData> open_prepared(const std::string& folder,
                                                  const data::DataArguments& data) {
    if (folder.empty()) return std::nullopt;
    data::PreparedData prepared(folder);
    prepared.require_model(data::PreparedData::checksums_of(files_, model().end_tokens()));
    const bool is_training = &data == &arguments_.data;
    for (const std::string& line : prepared.summary(name_of(data), /*with_example=*/is_training))
      progress_.print(line);
    if (is_training && model().lora() && resumed_ == nullptr)
      refuse_untrained_tokens(source_, prepared);
    return prepared;
  }

  int64_t choose_length(const std::optional<data::PreparedData>& training,
                        const std::optional<data::PreparedData>& evaluation) const {
    const int64_t positions = model().config().positions;
    if (arguments_.seq_len > positions)
      fail("--seq-len is {}, but the model has only {} positions", arguments_.seq_len.value_or(0),
           positions);
    if (arguments_.seq_len) return *arguments_.seq_len;
    if (resumed_ != nullptr && !training)
      return std::min(positions, resumed_->data.value("--seq-len", positions));
    if (!training) return default_text_length(positions);
    if (training->is_plain_text())
      return std::min(training->longest(), default_text_length(positions));
    return std::min(
        positions,
        std::max(training->longest(),
                 evaluation && !evaluation->is_plain_text() ? evaluation->longest() : 0));
  }

  Split open_examples(const data::PreparedData& prepared, const data::DataArguments& data) const {
    Split split{
        nullptr, prepared.tokens().fingerprint() + "-" + prepared.labels().fingerprint(), {}};
    for (const char* name : data::PreparedData::kArrays)
      split.files.emplace_back(prepared.folder() / name);
    // Held-out examples need not fit a length that was chosen for cutting texts.
    const bool follows_length = arguments_.seq_len || prepared.is_plain_text();
    const models::DecoderConfig& c = model().config();
    auto examples = std::make_unique<data::Examples>(
        name_of(data), prepared,
        data::Examples::Options{follows_length ? work_.length : c.positions, c.positions,
                                c.vocabulary, !arguments_.no_packing,
                                arguments_.drop_long_examples});
    if (examples->dropped() > 0)
      progress_.print(fmt::format("warning: {} examples of {} are too long, and are left out",
                                  examples->dropped(), name_of(data)));
    split.samples = std::move(examples);
    return split;
  }

  Split open_stream(const data::DataArguments& data) {
    const data::Corpus corpus(data, model(), files_,
                              resumed_ != nullptr && !arguments_.saves.ignore_changes);
    if (source_.has_weights() || took_bytes_ == false)
      corpus.refuse_unasked_bytes(arguments_.model);
    if (took_bytes_ == true && corpus.has_tokenizer() && data.tokenizer.empty())
      fail(
          "the checkpoint was trained on bytes, but {} now has a tokenizer; pass --byte-tokens to "
          "continue as before, or --tokenizer to use it",
          arguments_.model);
    if (corpus.joins_texts() && &data == &arguments_.data)
      progress_.print(
          fmt::format("note: the texts of {} are joined into one stream, so they attend to each "
                      "other; --packing keeps them apart",
                      printable(data.file())));
    // In a corpus, of source code for one, they may be meant.
    if (corpus.has_carriage_returns())
      progress_.print(
          fmt::format("warning: {} has Windows line ends, whose carriage returns count as text; "
                      "convert them, or pass --packing, which drops them",
                      printable(data.file())));
    if (&data == &arguments_.data) {
      work_.unit = corpus.unit();
      work_.byte_tokens = corpus.takes_bytes();
    }
    const data::WatchedFile text(data.file());
    // Any rank may be the one that tokenizes the data.
    const data::TokenFile tokens =
        corpus.open([&](const std::string& line) { progress_.print_from_any_rank(line); });
    corpus.refuse_second_bos(tokens);
    if (tokens.name() != data.file()) work_.sources.push_back(text);
    return {std::make_unique<data::TokenStream>(data.file(), tokens, work_.length,
                                                model().config().vocabulary),
            tokens.fingerprint(),
            {data::WatchedFile(tokens.name(), tokens.header())}};
  }

  void describe_training(const std::optional<data::PreparedData>& prepared, const Split& split) {
    work_.data = split.files;
    work_.record.data = {{"--data", split.fingerprint}};
    // The length changes the samples only where it cuts or drops some.
    if (!prepared || prepared->longest() > work_.length)
      work_.record.data["--seq-len"] = work_.length;
    if (!prepared) {
      if (arguments_.drop_long_examples ||
          (resumed_ == nullptr && (arguments_.packing || arguments_.no_packing)))
        fail(
            "--packing, --no-packing and --drop-long-examples are for examples, but {} is read as "
            "one stream of tokens; drop the flag",
            name_of(arguments_.data));
      return;
    }
    work_.record.data["examples"] = split.samples->samples();
    work_.unit = "tokens";
    work_.layout = arguments_.no_packing ? Workload::Layout::padded : Workload::Layout::packed;
  }

  void describe_evaluation(const Split& split, const data::DataArguments& data) {
    work_.eval_samples = split.samples->samples();
    if (work_.eval_samples <= 0)
      fail("{} is too short for one sample of {} tokens; use more data, or lower --seq-len",
           name_of(data), work_.length);
    work_.eval_data = fmt::format("{} {}", split.fingerprint, work_.eval_samples);
    work_.sources.insert(work_.sources.end(), split.files.begin(), split.files.end());
  }

  /// Makes the export write turns as the data has them, and stop where they end.
  void describe_export(const data::PreparedData& training) {
    training.amend(files_);
    // If there is such a file, Transformers does not look into config.json.
    if (!files_.generation_config().empty() && files_.generation_end_tokens().empty() &&
        !model().end_tokens().empty())
      files_.set_generation_end_tokens(model().end_tokens());
  }

  void warn_of_overlap(const data::PreparedData& training,
                       const data::PreparedData& evaluation) const {
    const std::vector<std::string> trained = training.sources();
    for (const std::string& file : evaluation.sources()) {
      if (std::ranges::count(trained, file) > 0)
        progress_.print(fmt::format("warning: {} is also trained on, so its loss is not held out",
                                    printable(file)));
    }
  }

  const TrainArguments& arguments_;
  const Inputs& inputs_;
  const RunRecord* resumed_;
  std::optional<bool> took_bytes_;
  Progress& progress_;
  models::ModelSource source_;
  data::TokenizerFiles files_;
  Workload work_;
};

}  // namespace

Workload open_language_model(const TrainArguments& arguments, const Inputs& inputs,
                             const RunRecord* resumed, std::optional<bool> took_bytes,
                             Progress& progress) {
  return WorkloadBuilder(arguments, inputs, resumed, took_bytes, progress).build();
}

}  // namespace deepshard::launcher

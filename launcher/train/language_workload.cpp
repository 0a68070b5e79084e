#include <deepshard/common/fail.h>
#include <deepshard/data/corpus.h>
#include <deepshard/data/dataset.h>
#include <deepshard/launcher/train/workload.h>
#include <deepshard/models/model_source.h>

namespace deepshard::launcher {
namespace {

class NextToken final : public Plugin {
 public:
  NextToken(models::ModelSource source, data::Dataset data, int64_t length)
      : source_(std::move(source)), data_(std::move(data)), length_(length) {}

  std::shared_ptr<torch::nn::Module> build(const Mesh& mesh, const Config& config) override {
    if (mesh.pipeline().size() > 1)
      return std::move(source_).build_pipeline(mesh.tensor(), length_);
    model_ = std::move(source_).build(mesh.tensor());
    model_->set_recompute(config.activations.enabled);
    return model_;
  }

  int64_t samples() const override { return data_.samples(); }

  std::vector<at::Tensor> batch(std::span<const int64_t> samples) override {
    const auto [inputs, targets] = data_.read(samples);
    return {inputs, targets};
  }

  at::Tensor loss(const std::vector<at::Tensor>& batch) override {
    return model_->loss(batch[0], batch[1]);
  }

 private:
  models::ModelSource source_;
  data::Dataset data_;
  int64_t length_;
  std::shared_ptr<models::LanguageModel> model_;
};

}  // namespace

Workload open_language_model(const TrainArguments& arguments, bool resumes,
                             std::optional<bool> took_bytes, Progress& progress) {
  using enum models::ModelSource::Weights;
  models::ModelSource source(arguments.model, arguments.from_scratch || resumes ? random : stored);
  if (arguments.data.file.empty()) fail("--data is required, except for a plug-in");
  if (!arguments.model_options.empty())
    fail("--model-option is for plug-ins, and {} is not one", arguments.model);
  const models::Architecture model = source.architecture();
  const int64_t length = arguments.seq_len.value_or(model.sizes().positions);
  if (length > model.sizes().positions)
    fail("--seq-len is {}, but the model has only {} positions", length, model.sizes().positions);

  const data::TokenizerFiles files =
      arguments.data.byte_tokens
          ? data::TokenizerFiles()
          : data::TokenizerFiles::find(arguments.model, arguments.data.tokenizer);
  const data::Corpus corpus(arguments.data, model, files,
                            resumes && !arguments.saves.ignore_changes);
  const bool pretrained = source.has_weights();
  if (pretrained || took_bytes == false) corpus.refuse_unasked_bytes(arguments.model);
  if (took_bytes == true && corpus.has_tokenizer() && arguments.data.tokenizer.empty())
    fail(
        "the checkpoint was trained on bytes, but {} now has a tokenizer; pass --byte-tokens to "
        "continue as before, or --tokenizer to use it",
        arguments.model);

  std::vector<data::WatchedFile> data{data::WatchedFile(arguments.data.file)};
  // Any rank may be the one that tokenizes the data.
  const data::TokenFile tokens =
      corpus.open([&](const std::string& line) { progress.print_from_any_rank(line); });
  if (tokens.name() == arguments.data.file) data.clear();
  data.emplace_back(tokens.name(), tokens.header());
  return {std::make_unique<NextToken>(
              std::move(source),
              data::Dataset(arguments.data.file, tokens, length, model.sizes().vocabulary), length),
          {model.json(), {{"--data", tokens.fingerprint()}, {"--seq-len", length}}},
          pretrained ? "loaded " : "random ",
          length,
          std::string(corpus.unit()),
          model.shape(length),
          files.contents,
          corpus.takes_bytes(),
          std::move(data)};
}

}  // namespace deepshard::launcher

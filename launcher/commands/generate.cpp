#include <ATen/Context.h>
#include <ATen/ops/tensor.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/commands/sampling.h>
#include <deepshard/launcher/commands/saved_model.h>
#include <deepshard/launcher/commands/text_codec.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/launcher/train/saved_flags.h>
#include <deepshard/models/model_source.h>
#include <unistd.h>

#include <iostream>

namespace deepshard::launcher {
namespace {

struct TrainedModel {
  models::ModelSource source;
  data::TokenizerFiles files;
  bool took_bytes = false;
};

TrainedModel open_for_generation(const GenerateArguments& arguments, PythonProcess& python) {
  if (!has_save(arguments.model)) {
    if (!arguments.base.empty())
      fail("--base is for a checkpoint of a run with LoRA, and {} is not one", arguments.model);
    const std::string folder = locate_model(arguments.model, ModelPart::weights, python);
    models::ModelSource source(folder);
    if (!source.has_weights())
      fail("{} has no weights; name a folder that has them, or a checkpoint", arguments.model);
    return {std::move(source), data::TokenizerFiles::find(folder, "")};
  }
  const std::filesystem::path checkpoint = choose_checkpoint(arguments.model, false);
  checkpoints::require_intact(checkpoint, Group());
  const checkpoints::Reader reader(checkpoint);
  const std::optional<SavedModel> saved = SavedModel::of(reader, checkpoint);
  if (!saved)
    fail("{} is a checkpoint of a plug-in or of another application, not of a built-in model",
         checkpoint.string());
  MergedWeights weights(*saved, reader, saved->open_base(arguments.base, "--base", python));
  storage::Tensors tensors;
  for (const auto& entry : weights.shapes()) tensors[entry.first] = weights.get(entry.first);
  return {models::ModelSource(saved->architecture, std::move(tensors), checkpoint),
          saved->tokenizer, metadata_of(reader.manifest()).value("byte_tokens", false)};
}

void show_text(std::string_view bytes) {
  std::fwrite(bytes.data(), 1, bytes.size(), stdout);
  std::fflush(stdout);
}

class TextGenerator {
 public:
  TextGenerator(const GenerateArguments& arguments, TrainedModel trained, at::Device where,
                PythonProcess& python)
      : arguments_(arguments), where_(where) {
    const models::Architecture architecture = trained.source.architecture();
    const int64_t vocabulary = architecture.config().vocabulary;
    if (!arguments.tokenizer.empty())
      trained.files = data::TokenizerFiles::find("", arguments.tokenizer);
    const bool takes_bytes =
        arguments.byte_tokens || (arguments.tokenizer.empty() && trained.took_bytes);
    if (!takes_bytes && trained.files.has_vocabulary()) {
      codec_ = TextCodec::of_tokenizer(trained.files, architecture, arguments.chat, python);
      ends_ = architecture.end_tokens();
      std::ranges::copy(trained.files.generation_end_tokens(), std::back_inserter(ends_));
    } else if (takes_bytes || vocabulary <= 256) {
      codec_ = TextCodec::of_bytes(vocabulary);
    } else {
      fail(
          "the model has {} tokens but no tokenizer.json; pass --tokenizer, or --byte-tokens if it "
          "was trained on bytes",
          vocabulary);
    }
    model_ = std::move(trained.source).build();
    model_->to(where);
    model_->eval();
    at::manual_seed(arguments.seed);
  }

  void continue_text() {
    TextCodec::Tokens tokens = codec_->encode(arguments_.prompt);
    // A new text starts where another has ended.
    if (tokens.empty() && !ends_.empty()) tokens.push_back(ends_.front());
    if (tokens.empty()) fail("--prompt is needed, because the model has no token to start from");
    extend(tokens, arguments_.prompt);
  }

  /// Answers --prompt, or else each line of standard input.
  void chat() {
    config::Json messages = config::Json::array();
    const auto add = [&](const char* role, const std::string& text) {
      messages.push_back({{"role", role}, {"content", text}});
    };
    const auto answer = [&](const std::string& text) {
      add("user", text);
      add("assistant", extend(codec_->encode_chat(messages), ""));
    };
    if (arguments_.system) add("system", *arguments_.system);
    if (!arguments_.prompt.empty()) return answer(arguments_.prompt);
    for (std::string line;;) {
      if (isatty(STDIN_FILENO) != 0) show_text("> ");
      if (!std::getline(std::cin, line)) return;
      if (line.ends_with('\r')) line.pop_back();
      if (!trimmed(line).empty()) answer(line);
    }
  }

 private:
  /// Prints `prompt` and what the model writes after its `tokens`, and returns the latter.
  std::string extend(TextCodec::Tokens tokens, std::string_view prompt) {
    const int64_t given = std::ssize(tokens);
    if (given > model_->positions())
      fail("the prompt has {} tokens, but the model has only {} positions", given,
           model_->positions());
    if (const int64_t highest = std::ranges::max(tokens); highest >= model_->vocabulary())
      fail("the prompt has the token {}, but the model has only {} tokens", highest,
           model_->vocabulary());
    const int64_t wanted = arguments_.tokens.value_or(arguments_.chat ? 512 : 64);
    const int64_t capacity = model_->positions() + 1 - given;
    models::KVCache cache;
    std::string text;
    show_text(prompt);
    while (std::ssize(tokens) - given < std::min(wanted, capacity)) {
      const at::Tensor unseen = at::tensor(tokens).slice(0, cache.length).unsqueeze(0).to(where_);
      // Only tokens that stand for some text are sampled.
      const at::Tensor logits = model_->next_logits(unseen, cache)[0].slice(0, 0, codec_->size());
      if (!logits.isfinite().all().item<bool>()) fail("the model's logits are not finite");
      const auto token = token_probabilities(logits, arguments_).multinomial(1).item<int64_t>();
      if (std::ranges::count(ends_, token) > 0) break;
      tokens.push_back(token);
      const std::string longer = codec_->decode(tokens, given);
      if (longer.size() <= text.size()) continue;
      show_text(std::string_view(longer).substr(text.size()));
      text = longer;
    }
    show_text("\n");
    if (std::ssize(tokens) - given == capacity && capacity < wanted)
      fmt::print(stderr, "deepshard: note: the text has filled the model's {} positions\n",
                 model_->positions());
    return text;
  }

  const GenerateArguments& arguments_;
  at::Device where_;
  std::unique_ptr<TextCodec> codec_;
  std::vector<int64_t> ends_;
  std::shared_ptr<models::LanguageModel> model_;
};

}  // namespace

int generate(const GenerateArguments& arguments) {
  if (const auto launch = comm::detect_launch(); launch && launch->size > 1)
    fail("generate needs only one process; start it without mpirun");
  const at::Device where = choose_device(arguments.device, Group());
  // The text is all that goes to a pipe.
  Progress progress(isatty(STDOUT_FILENO) != 0 ? ProgressStyle::automatic : ProgressStyle::silent);
  PythonProcess python(progress);
  const at::NoGradGuard no_grad;
  TextGenerator generator(arguments, open_for_generation(arguments, python), where, python);
  if (arguments.chat) {
    generator.chat();
  } else {
    generator.continue_text();
  }
  return 0;
}

}  // namespace deepshard::launcher

#include <ATen/Context.h>
#include <ATen/ops/tensor.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/tokenizer/json.h>
#include <deepshard/launcher/commands/sampling.h>
#include <deepshard/launcher/commands/saved_model.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/train/saved_flags.h>
#include <deepshard/models/model_source.h>

namespace deepshard::launcher {
namespace {

std::pair<models::ModelSource, data::TokenizerFiles> open_for_generation(const std::string& name) {
  if (!has_save(name)) {
    models::ModelSource source(name);
    if (!source.has_weights())
      fail("{} has no weights; name a folder that has them, or a checkpoint", name);
    return {std::move(source), data::TokenizerFiles::find(name, "")};
  }
  const std::filesystem::path checkpoint = checkpoints::find(name);
  checkpoints::require_intact(checkpoint, Group());
  const checkpoints::Reader reader(checkpoint);
  const std::optional<SavedModel> saved = SavedModel::of(reader, checkpoint);
  if (!saved)
    fail("{} is a checkpoint of a plug-in or of another application, not of a built-in model",
         checkpoint.string());
  storage::Tensors tensors;
  for (const checkpoints::TensorRecord& record : reader.manifest().tensors)
    tensors[record.name()] = reader.full(record, "value");
  return {models::ModelSource(saved->architecture, std::move(tensors), checkpoint),
          saved->tokenizer};
}

bool was_trained_on_bytes(const std::string& name) {
  return has_save(name) && metadata_of(checkpoints::Manifest::read(checkpoints::find(name)))
                               .value("byte_tokens", false);
}

std::vector<int64_t> prompt_tokens(const std::string& prompt, data::Tokenizer* tokenizer,
                                   const models::Architecture& model) {
  std::vector<int64_t> tokens;
  if (tokenizer == nullptr) {
    for (const char byte : prompt.empty() ? "\n" : prompt)
      tokens.push_back(static_cast<unsigned char>(byte));
    if (std::ranges::max(tokens) >= model.sizes().vocabulary)
      fail("--prompt has a byte beyond the model's {} tokens", model.sizes().vocabulary);
    return tokens;
  }
  if (valid_utf8_length(prompt) < prompt.size()) fail("--prompt is not UTF-8");
  for (const data::Token token : tokenizer->encode(prompt)) tokens.push_back(token);
  // A new text starts where another has ended.
  if (tokens.empty() && !model.end_tokens().empty()) tokens.push_back(model.end_tokens().front());
  if (tokens.empty()) fail("--prompt is needed, because the model has no token to start from");
  return tokens;
}

/// Returns the model's end tokens, including those that chat models add in generation_config.json.
std::vector<int64_t> all_end_tokens(const models::Architecture& model,
                                    const data::TokenizerFiles& files) {
  std::vector<int64_t> tokens = model.end_tokens();
  const auto file = files.contents.find("generation_config.json");
  if (file == files.contents.end()) return tokens;
  config::Json settings;
  try {
    settings = data::parse_json(without_byte_order_mark(file->second));
  } catch (const Error& fault) {
    fail("generation_config.json: {}", fault.what());
  }
  for (const config::Json& token : config::lookup(settings, "eos_token_id")) {
    if (token.is_number_integer()) tokens.push_back(token);
  }
  return tokens;
}

void show_text(std::string_view bytes) {
  std::fwrite(bytes.data(), 1, bytes.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

int generate(const GenerateArguments& arguments) {
  if (const auto launch = comm::detect_launch(); launch && launch->size > 1)
    fail("generate needs only one process; start it without mpirun");
  const at::Device where = choose_device(arguments.device, Group());
  auto [source, files] = open_for_generation(arguments.model);
  if (!arguments.tokenizer.empty()) files = data::TokenizerFiles::find("", arguments.tokenizer);
  const models::Architecture architecture = source.architecture();
  const bool takes_bytes = arguments.byte_tokens ||
                           (arguments.tokenizer.empty() && was_trained_on_bytes(arguments.model));
  const auto tokenizer = takes_bytes ? nullptr : files.open(architecture.sizes().vocabulary);
  if (!tokenizer && !takes_bytes && architecture.sizes().vocabulary > 256) {
    fail(
        "the model has {} tokens but no tokenizer.json; pass --tokenizer, or --byte-tokens if it "
        "was trained on bytes",
        architecture.sizes().vocabulary);
  }
  std::vector<int64_t> new_tokens = prompt_tokens(arguments.prompt, tokenizer.get(), architecture);
  const int64_t positions = architecture.sizes().positions;
  if (std::ssize(new_tokens) > positions)
    fail("--prompt has {} tokens, but the model has only {} positions", new_tokens.size(),
         positions);

  const at::NoGradGuard no_grad;
  const auto model = std::move(source).build();
  model->to(where);
  model->eval();
  at::manual_seed(arguments.seed);
  const std::vector<int64_t> ends =
      tokenizer ? all_end_tokens(architecture, files) : std::vector<int64_t>();
  const int64_t capacity = positions + 1 - std::ssize(new_tokens);
  models::KVCache cache;
  show_text(arguments.prompt);
  int64_t generated = 0;
  for (; generated < std::min(arguments.tokens, capacity); ++generated) {
    // Only tokens that stand for some text are sampled.
    const at::Tensor logits =
        model->next_logits(at::tensor(new_tokens).unsqueeze(0).to(where), cache)[0].slice(
            0, 0, tokenizer ? tokenizer->size() : 256);
    if (!logits.isfinite().all().item<bool>()) fail("the model's logits are not finite");
    new_tokens = {token_probabilities(logits, arguments).multinomial(1).item<int64_t>()};
    if (std::ranges::count(ends, new_tokens[0]) > 0) break;
    show_text(tokenizer ? std::string(tokenizer->decode(new_tokens[0]))
                        : std::string(1, static_cast<char>(new_tokens[0])));
  }
  show_text("\n");
  if (generated == capacity && capacity < arguments.tokens)
    fmt::print(stderr, "deepshard: note: the text has filled the model's {} positions\n",
               positions);
  return 0;
}

}  // namespace deepshard::launcher

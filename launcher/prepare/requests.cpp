#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/corpus.h>
#include <deepshard/data/prepared_data.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/models/model_source.h>

#include <regex>

namespace deepshard::launcher {
namespace {

/// A path that is only mistyped is not sent to the Hub if its first folder exists.
bool is_hub_name(const std::string& name) {
  static const std::regex pattern(R"(\w[\w.-]{0,95}/\w[\w.-]{0,95}(@[\w./-]{1,100})?)");
  std::error_code absent;
  return std::regex_match(name, pattern) &&
         !std::filesystem::exists(name.substr(0, name.find('/')), absent);
}

std::string fetch_from_hub(const std::string& name, const char* part, PythonProcess& python) {
  return python.call({{"do", "fetch"}, {"name", name}, {"part", part}},
                     fmt::format("{} is not a folder here, and fetching it", name));
}

config::Json read_chat_template(const std::string& name) {
  if (name.empty()) return nullptr;
  if (name == "none") return "";
  std::string text(without_byte_order_mark(config::read_text(name)));
  if (valid_utf8_length(text) < text.size() || text.find("messages") == std::string::npos ||
      config::Json::accept(text))
    fail(
        "{} is not a chat template; give --chat-template a UTF-8 file of Jinja, such as a model's "
        "chat_template.jinja",
        name);
  return text;
}

}  // namespace

std::string locate_model(const std::string& name, ModelPart part, PythonProcess& python) {
  if (!is_hub_name(name)) return name;
  std::string folder = fetch_from_hub(name, "config", python);
  // A model that cannot be trained is refused before its weights are fetched.
  std::ignore = models::ModelSource(folder, models::ModelSource::Weights::random);
  if (part == ModelPart::config) return folder;
  return fetch_from_hub(name, part == ModelPart::tokenizer ? "tokenizer" : "weights", python);
}

std::string locate_adapter(const std::string& name, PythonProcess& python) {
  return is_hub_name(name) ? fetch_from_hub(name, "adapter", python) : name;
}

data::TokenizerFiles tokenizer_files(const std::string& model,
                                     const data::DataArguments& arguments) {
  return arguments.byte_tokens ? data::TokenizerFiles()
                               : data::TokenizerFiles::find(model, arguments.tokenizer);
}

bool is_native_tokenizer(const data::TokenizerFiles& files, const models::Architecture& model) {
  try {
    if (const auto tokenizer = files.open(model.config().vocabulary))
      files.require_applied_settings(*tokenizer);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string prepare_data(const data::DataArguments& arguments, const models::Architecture& model,
                         const data::TokenizerFiles& files, const std::string& output,
                         PythonProcess& python) {
  if (!files.has_vocabulary())
    fail(
        "preparing {} needs a tokenizer, but the model has none; pass --tokenizer, or use a model "
        "that has one",
        arguments.file());
  if (arguments.format == "bin" || arguments.format == "npy" || !arguments.token_type.empty())
    fail("only one file of tokens can be read at a time, and it needs no preparing");
  const auto or_null = [](const std::optional<std::string>& text) {
    return text ? config::Json(*text) : config::Json();
  };
  std::vector<int64_t> stops = files.generation_end_tokens();
  if (stops.empty()) stops = model.end_tokens();
  std::erase_if(stops,
                [&](int64_t token) { return token < 0 || token >= model.config().vocabulary; });
  return python.call({{"do", "prepare"},
                      {"data", arguments.files},
                      {"tokenizer", python.stage(files, model.json())},
                      {"checksums", data::PreparedData::checksums_of(files, model.end_tokens())},
                      {"vocabulary", model.config().vocabulary},
                      {"end_tokens", model.end_tokens()},
                      {"stop_tokens", stops},
                      {"format", arguments.format},
                      {"text_field", or_null(arguments.text_field)},
                      {"chat_template", read_chat_template(arguments.chat_template)},
                      {"eos_token", or_null(arguments.eos_token)},
                      {"skip_bad_records", arguments.skip_bad_records},
                      {"drop_unknown_bytes", arguments.drop_unknown_bytes},
                      {"cache", output.empty() ? data::cache_folder("prepared").string() : ""},
                      {"output", output}},
                     "preparing " + arguments.file());
}

}  // namespace deepshard::launcher

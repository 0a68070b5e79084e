#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/tokenizer/json.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/storage/mapped_file.h>

namespace deepshard::data {
namespace {

constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr std::array kOlderForms{"vocab.json", "merges.txt", "tokenizer.model"};
constexpr std::array kCompanions{"tokenizer.json",          "tokenizer_config.json",
                                 "special_tokens_map.json", "added_tokens.json",
                                 kGenerationConfig,         kTemplateFile};

std::string read_tokenizer_file(const std::filesystem::path& path) {
  constexpr size_t kLargest = size_t{128} << 20;
  const storage::MappedFile file(path);
  if (file.bytes().size() > kLargest) fail("{} is larger than 128 MiB", path.string());
  return std::string(file.bytes());
}

config::Json settings_in(const std::map<std::string, std::string>& contents,
                         const std::string& name) {
  try {
    return contents.contains(name) ? parse_json(without_byte_order_mark(contents.at(name)))
                                   : config::Json::object();
  } catch (const Error& fault) {
    fail("{}: {}", name, fault.what());
  }
}

}  // namespace

TokenizerFiles TokenizerFiles::find(const std::string& model, const std::string& tokenizer) {
  namespace files = std::filesystem;
  const files::path folder = tokenizer.empty() ? model : tokenizer;
  TokenizerFiles found{folder / "tokenizer.json", {}};
  const auto take = [&](const files::path& from, std::span<const char* const> names) {
    for (const char* name : names) {
      if (files::is_directory(from) && files::exists(files::symlink_status(from / name)))
        found.contents[name] = read_tokenizer_file(from / name);
    }
  };
  take(model, std::array{kGenerationConfig});
  if (!tokenizer.empty() && !files::is_directory(tokenizer)) {
    found.origin = tokenizer;
    found.contents["tokenizer.json"] = read_tokenizer_file(tokenizer);
  }
  take(folder, kCompanions);
  if (!found.contents.contains("tokenizer.json")) take(folder, kOlderForms);
  if (!tokenizer.empty() && !found.has_vocabulary()) fail("{} is absent", found.origin);
  return found;
}

bool TokenizerFiles::has_vocabulary() const { return !checksum().empty(); }

std::string TokenizerFiles::checksum() const {
  for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json"}) {
    if (contents.contains(name)) return fmt::format("{:08x}", storage::checksum(contents.at(name)));
  }
  return "";
}

config::Json TokenizerFiles::generation_config() const {
  return settings_in(contents, kGenerationConfig);
}

std::vector<int64_t> TokenizerFiles::generation_end_tokens() const {
  const config::Json settings = generation_config();
  std::vector<int64_t> tokens;
  for (const config::Json& token : config::lookup(settings, "eos_token_id")) {
    if (token.is_number_integer()) tokens.push_back(token);
  }
  return tokens;
}

void TokenizerFiles::set_generation_end_tokens(const config::Json& tokens) {
  config::Json settings = generation_config();
  settings["eos_token_id"] = tokens;
  // With this mark, Transformers might rebuild the settings from config.json.
  settings.erase("_from_model_config");
  contents[kGenerationConfig] = settings.dump(2) + "\n";
}

std::string TokenizerFiles::chat_template() const {
  if (contents.contains(kTemplateFile)) return contents.at(kTemplateFile);
  const config::Json settings = settings_in(contents, "tokenizer_config.json");
  // It is a text, or a list of named templates.
  for (const config::Json& entry : config::lookup(settings, "chat_template")) {
    const config::Json& text =
        config::lookup(entry, "name") == "default" ? config::lookup(entry, "template") : entry;
    if (text.is_string()) return text;
  }
  return "";
}

void TokenizerFiles::set_chat_template(const std::string& text) {
  contents[kTemplateFile] = text;
  if (text.empty()) contents.erase(kTemplateFile);
  if (config::Json settings = settings_in(contents, "tokenizer_config.json");
      settings.erase("chat_template") > 0)
    contents["tokenizer_config.json"] = settings.dump(2) + "\n";
}

void TokenizerFiles::require_applied_settings(Tokenizer& tokenizer) const {
  const config::Json settings = settings_in(contents, "tokenizer_config.json");
  const bool adds_tokens = !tokenizer.encode("").empty();
  for (const auto& [key, applies] :
       {std::pair{"add_prefix_space", tokenizer.encode("a") == tokenizer.encode(" a")},
        {"add_bos_token", adds_tokens},
        {"add_eos_token", adds_tokens}}) {
    if (applies || config::lookup(settings, key) != true) continue;
    fail(
        "tokenizer_config.json sets {}, which {} does not apply; use deepshard prepare, "
        "or name that file with --tokenizer to use it alone",
        key, origin);
  }
}

bool TokenizerFiles::is_one(const std::string& name) {
  return std::ranges::count(kCompanions, name) + std::ranges::count(kOlderForms, name) > 0;
}

std::unique_ptr<Tokenizer> TokenizerFiles::open(int64_t vocabulary) const {
  if (!contents.contains("tokenizer.json")) {
    for (const char* name : kOlderForms) {
      if (contents.contains(name))
        fail(
            "{} is absent, and a tokenizer in the form of {} needs deepshard prepare; use that, or "
            "pass "
            "--tokenizer or --byte-tokens",
            origin, name);
    }
    return nullptr;
  }
  auto tokenizer =
      std::make_unique<Tokenizer>(origin, without_byte_order_mark(contents.at("tokenizer.json")));
  if (tokenizer->size() > vocabulary)
    fail("{} has {} tokens, but the model has only {}", origin, tokenizer->size(), vocabulary);
  return tokenizer;
}

}  // namespace deepshard::data

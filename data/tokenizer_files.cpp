#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/tokenizer/json.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/storage/mapped_file.h>

namespace deepshard::data {
namespace {

constexpr std::array kOlderForms{"vocab.json", "merges.txt", "tokenizer.model"};
constexpr std::array kCompanions{"tokenizer.json",          "tokenizer_config.json",
                                 "special_tokens_map.json", "added_tokens.json",
                                 "generation_config.json",  "chat_template.jinja"};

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
  if (!tokenizer.empty() && !files::is_directory(tokenizer))
    return {tokenizer, {{"tokenizer.json", read_tokenizer_file(tokenizer)}}};
  const files::path folder = tokenizer.empty() ? model : tokenizer;
  TokenizerFiles found{folder / "tokenizer.json", {}};
  const auto take = [&](std::span<const char* const> names) {
    for (const char* name : names) {
      if (files::exists(files::symlink_status(folder / name)))
        found.contents[name] = read_tokenizer_file(folder / name);
    }
  };
  if (files::is_directory(folder)) take(kCompanions);
  if (files::is_directory(folder) && !found.contents.contains("tokenizer.json")) take(kOlderForms);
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
  return settings_in(contents, "generation_config.json");
}

std::vector<int64_t> TokenizerFiles::generation_end_tokens() const {
  const config::Json settings = generation_config();
  std::vector<int64_t> tokens;
  for (const config::Json& token : config::lookup(settings, "eos_token_id")) {
    if (token.is_number_integer()) tokens.push_back(token);
  }
  return tokens;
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

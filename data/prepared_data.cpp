#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/data/prepared_data.h>
#include <deepshard/storage/checksum.h>
#include <fmt/ranges.h>

#include <sstream>

namespace deepshard::data {
namespace {

constexpr const char* kDescription = "prepared.json";

config::Json read_description(const std::filesystem::path& file) {
  config::Json description = config::read_object(file);
  if (const config::Json& version = config::lookup(description, "version"); version != 1)
    fail("{} has version {}, but this deepshard reads version 1; prepare the data again",
         file.string(), config::show(version));
  return description;
}

std::string text_or_empty(const config::Json& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace

bool PreparedData::is_one(const std::filesystem::path& folder) {
  std::error_code absent;
  return std::filesystem::exists(folder / kDescription, absent);
}

PreparedData::PreparedData(const std::filesystem::path& folder)
    : folder_(folder),
      description_(read_description(folder / kDescription)),
      tokens_(TokenFile::of_npy(folder / kArrays[0])),
      labels_(TokenFile::of_npy(folder / kArrays[1])) {
  const TokenFile offsets = TokenFile::of_npy(folder / kArrays[2]);
  offsets_.resize(offsets.size());
  offsets.read(0, offsets_);
  bool fits = offsets_.size() >= 2 && offsets_.front() == 0 && offsets_.back() == tokens_.size() &&
              labels_.size() == tokens_.size();
  for (size_t i = 1; fits && i < offsets_.size(); ++i) {
    fits = offsets_[i] > offsets_[i - 1] + 1 && offsets_[i] <= tokens_.size();
    if (fits) longest_ = std::max(longest_, offsets_[i] - offsets_[i - 1]);
  }
  if (!fits)
    fail(
        "{} is damaged: it needs a label for each token, and offsets that rise from 0 to the "
        "number of tokens "
        "in steps of 2 or more; prepare the data again",
        folder.string());
}

std::string PreparedData::place_of_longest() const {
  return printable(text_or_empty(field("longest.place")));
}

std::vector<std::string> PreparedData::sources() const {
  std::vector<std::string> files;
  for (const config::Json& file : field("sources")) files.push_back(text_or_empty(file));
  return files;
}

std::vector<PreparedData::AddedToken> PreparedData::added_tokens() const {
  std::vector<AddedToken> tokens;
  for (const config::Json& token : field("added_tokens"))
    tokens.push_back({token.at("id"), token.at("text"), token.at("new")});
  return tokens;
}

std::vector<std::string> PreparedData::summary(const std::string& name, bool with_example) const {
  std::vector<std::string> lines{
      fmt::format("{}: {} examples with {} tokens", name, offsets_.size() - 1, tokens_.size())};
  if (const config::Json& trained = field("trained_tokens"); trained.is_number())
    lines[0] += fmt::format(", of which {:.1f}% are trained",
                            100 * trained.get<double>() / static_cast<double>(tokens_.size()));
  if (field("skipped.records") > 0)
    lines.push_back(fmt::format("warning: {} bad records are left out; the first is {}",
                                field("skipped.records").dump(),
                                text_or_empty(field("skipped.first"))));
  if (!field("unused_fields").empty())
    lines.push_back("note: these fields of the records are not used: " +
                    field("unused_fields").dump());
  if (field("dropped_reasoning") > 0)
    lines.push_back(
        fmt::format("note: the chat template leaves out the reasoning of {} answers "
                    "before the last turns",
                    field("dropped_reasoning").dump()));
  std::string marked;
  for (const config::Json& part : field("first_example"))
    marked += part.at("trained") == true ? "[[" + text_or_empty(part.at("text")) + "]]"
                                         : text_or_empty(part.at("text"));
  if (!with_example) marked.clear();
  if (!marked.empty()) lines.emplace_back("the first example, with its trained tokens in [[ ]]:");
  std::istringstream example(marked);
  for (std::string line; std::getline(example, line);) lines.push_back("  | " + line);
  std::ranges::transform(lines, lines.begin(), printable);
  return lines;
}

config::Json PreparedData::checksums_of(const TokenizerFiles& files,
                                        const std::vector<int64_t>& end_tokens) {
  if (!files.has_vocabulary()) return config::Json::object();
  const std::vector<int64_t> stops = files.generation_end_tokens();
  const std::string framing =
      fmt::format("{}\n{}\n{}", fmt::join(end_tokens, " "),
                  fmt::join(stops.empty() ? end_tokens : stops, " "), files.chat_template());
  return {{"tokenizer_checksum", files.checksum()},
          {"template_checksum", fmt::format("{:08x}", storage::checksum(framing))}};
}

void PreparedData::require_model(const config::Json& checksums) const {
  for (const auto& [key, what] : {std::pair{"tokenizer_checksum", "tokenizer"},
                                  {"template_checksum", "chat template or eos_token_id"}}) {
    if (!field(key).is_null() && checksums.contains(key) && field(key) != checksums[key])
      fail(
          "{} was prepared with another {} than this model's; prepare the data again for this "
          "model",
          folder_.string(), what);
  }
}

void PreparedData::require_flags_of(const PreparedData& training) const {
  if (field("chat_template") != training.field("chat_template") ||
      field("stop_tokens") != training.field("stop_tokens"))
    fail(
        "--data and --eval-data were prepared with different --chat-template or --eos-token; give "
        "both the same");
}

void PreparedData::amend(TokenizerFiles& files) const {
  if (const config::Json& text = field("chat_template"); text.is_string())
    files.set_chat_template(text);
  if (!field("stop_tokens").empty()) files.set_generation_end_tokens(field("stop_tokens"));
}

}  // namespace deepshard::data

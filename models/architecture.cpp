#include <deepshard/common/fail.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/families.h>
#include <fmt/ranges.h>

#include <set>

namespace deepshard::models {
namespace {

std::string with_module_renamed(std::string name, const std::string& from, const std::string& to) {
  if (const size_t at = name.find("." + from + "."); at != std::string::npos)
    name.replace(at + 1, from.size(), to);
  return name;
}

}  // namespace

Architecture::Architecture(config::Json json, const std::string& file)
    : json_(std::move(json)), config_(read_family(file, json_)) {
  const ConfigReader in(file, json_);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (!std::all_of(in[key].begin(), in[key].end(), std::mem_fn(&config::Json::is_number)))
      in.refuse(key, "a token id, or a list of them");
  }
}

std::vector<int64_t> Architecture::end_tokens() const {
  constexpr int64_t kGpt2End = 50256;
  const config::Json& given = config::lookup(json_, "eos_token_id");
  if (given.is_null() && json_["model_type"] == "gpt2" && config_.vocabulary == kGpt2End + 1)
    return {kGpt2End};
  std::vector<int64_t> tokens;
  // A number reads as a list of one. Small models often keep a default from beyond their
  // vocabulary.
  for (const config::Json& token : given) {
    if (token.is_number_integer() && token >= 0 && token < config_.vocabulary)
      tokens.push_back(token);
  }
  return tokens;
}

void Architecture::add_lora(LoraConfig lora) {
  const std::vector<LinearShape> linears = config_.all_linears();
  std::set<std::string> known;
  for (const LinearShape& linear : linears)
    known.insert(linear.name.substr(linear.name.rfind('.') + 1));
  if (lora.targets.empty() || lora.targets == std::vector<std::string>{"all-linear"})
    lora.targets.assign(known.begin(), known.end());
  for (const std::string& target : lora.targets) {
    const LoraConfig alone{.targets = {target}};
    if (std::ranges::any_of(linears,
                            [&](const LinearShape& linear) { return alone.adapts(linear.name); }))
      continue;
    const bool is_table =
        alone.adapts("lm_head") || alone.adapts(published_name(config_.names.embedding));
    fail("the LoRA target {} is {}; choose among {}", config::show(target),
         is_table ? "not supported, because the embedding and the head may share one weight, which "
                    "a merge would change for both"
                  : "not a linear layer of this model's blocks",
         fmt::join(known, ", "));
  }
  std::ranges::sort(lora.targets);
  lora.targets.erase(std::unique(lora.targets.begin(), lora.targets.end()), lora.targets.end());
  config_.training.lora = std::move(lora);
}

void Architecture::require_splits(int64_t ranks) const {
  if (config_.key_heads % ranks == 0 && config_.inner % ranks == 0) return;
  fail(
      "tensor_parallel.autotp_size is {}, but must divide the model's {} {} and its inner width, "
      "{}",
      ranks, config_.key_heads,
      config_.key_heads == config_.heads ? "heads" : "key and value heads", config_.inner);
}

void Architecture::require_splits(const Config& config) const {
  const int64_t tensor_ranks = std::max<int64_t>(1, config.tensor_parallel);
  require_splits(tensor_ranks);
  if (config.sequence.parallel_size > config_.heads / tensor_ranks)
    fail("sequence_parallel_size is {}, but must be at most the model's {} attention heads{}",
         config.sequence.parallel_size, config_.heads / tensor_ranks,
         tensor_ranks > 1 ? " on each tensor-parallel rank" : "");
  if (config_.experts % config.experts.ranks() != 0)
    fail("expert_parallel.autoep_size is {}, but must divide the model's {} experts",
         config.experts.ranks(), config_.experts);
}

std::string Architecture::published_name(const std::string& param) const {
  if (param.starts_with("lm_head.")) return param;
  return config_.names.prefix + with_module_renamed(param, "mlp", config_.names.mixture);
}

std::string Architecture::param_name(const std::string& published) const {
  const std::string& prefix = config_.names.prefix;
  return with_module_renamed(published.substr(published.starts_with(prefix) ? prefix.size() : 0),
                             config_.names.mixture, "mlp");
}

std::shared_ptr<LanguageModel> Architecture::make(const ModelGroups& groups) const {
  require_splits(groups.tensor.size());
  return make_module(config_, groups, {});
}

}  // namespace deepshard::models

#include <deepshard/common/fail.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/families.h>
#include <fmt/ranges.h>

#include <set>

namespace deepshard::models {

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

std::string Architecture::published_name(const std::string& param) const {
  return param.starts_with("lm_head.") ? param : config_.names.prefix + param;
}

std::string Architecture::param_name(const std::string& published) const {
  return published.substr(published.starts_with(config_.names.prefix) ? config_.names.prefix.size()
                                                                      : 0);
}

std::shared_ptr<LanguageModel> Architecture::make(const Group& tensor_group) const {
  require_splits(tensor_group.size());
  return make_module(config_, tensor_group, {});
}

}  // namespace deepshard::models

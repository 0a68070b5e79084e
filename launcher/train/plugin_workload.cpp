#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/train/workload.h>
#include <dlfcn.h>

namespace deepshard::launcher {
namespace {

void refuse_language_flags(const TrainArguments& arguments) {
  const data::DataArguments& data = arguments.data;
  const LoraArguments& lora = arguments.lora;
  for (const auto& [flag, given] :
       {std::pair{"--seq-len", arguments.seq_len.has_value()},
        {"--data-format", data.format != "auto"},
        {"--text-field", data.text_field.has_value()},
        {"--token-type", !data.token_type.empty()},
        {"--tokenizer", !data.tokenizer.empty()},
        {"--byte-tokens", data.byte_tokens},
        {"--drop-unknown-bytes", data.drop_unknown_bytes},
        {"A second --data", data.files.size() > 1},
        {"--chat-template", !data.chat_template.empty()},
        {"--eos-token", data.eos_token.has_value()},
        {"--skip-bad-records", data.skip_bad_records},
        {"--packing", arguments.packing},
        {"--no-packing", arguments.no_packing},
        {"--drop-long-examples", arguments.drop_long_examples},
        {"--eval-data", !arguments.eval.files.empty()},
        {"LoRA", lora.rank || lora.alpha || lora.dropout || !lora.targets.empty()},
        {"--adapter", !lora.adapter.empty()},
        {"--from-scratch", arguments.from_scratch}}) {
    if (given)
      fail("{} is for the built-in models; pass a plug-in its settings with --model-option", flag);
  }
}

std::unique_ptr<Plugin> load_plugin(const std::string& file, const PluginArguments& arguments) {
  // It is never unloaded, because its code may be in tensors and graphs until the end.
  void* const library = dlopen(std::filesystem::absolute(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the plug-in: {}", dlerror());
  using Abi = const char* (*)();
  using Make = Plugin* (*)(const PluginArguments&);
  const auto abi = reinterpret_cast<Abi>(dlsym(library, "deepshard_plugin_abi"));
  const auto make = reinterpret_cast<Make>(dlsym(library, "deepshard_make_plugin"));
  if (abi == nullptr || make == nullptr)
    fail("{} is not a plug-in; add DEEPSHARD_PLUGIN(YourClass) to its source", file);
  if (std::string_view(abi()) != DEEPSHARD_PLUGIN_ABI)
    fail("{} was built for {}, but this is {}; build it again", file, abi(), DEEPSHARD_PLUGIN_ABI);
  return std::unique_ptr<Plugin>(make(arguments));
}

}  // namespace

bool names_a_plugin(const std::string& model) {
  const std::string name = std::filesystem::path(model).filename();
  return !std::filesystem::is_directory(model) &&
         (name.ends_with(".so") || name.find(".so.") != std::string::npos);
}

Workload open_plugin(const TrainArguments& arguments) {
  refuse_language_flags(arguments);
  PluginArguments given{arguments.data.file(), {}};
  RunRecord record{{{"model_type", RunRecord::kPlugin}}, {}};
  for (const std::string& option : arguments.model_options) {
    const size_t sign = option.find('=');
    if (sign == 0 || sign == std::string::npos)
      fail("--model-option is {}, but must be KEY=VALUE", printable(option));
    given.options[option.substr(0, sign)] = option.substr(sign + 1);
  }
  std::vector<data::WatchedFile> data;
  if (std::error_code absent; std::filesystem::is_regular_file(given.data, absent))
    data.emplace_back(given.data);
  std::unique_ptr<Plugin> plugin = load_plugin(arguments.model, given);
  record.data = {{"a sample count of", plugin->samples()},
                 {"--model-option", nlohmann::json::object()}};
  for (const auto& [key, value] : given.options)
    record.data["--model-option"][printable(key)] = printable(value);
  return {.plugin = std::move(plugin),
          .record = record,
          .make_second = [file = arguments.model, given] { return load_plugin(file, given); },
          .data = std::move(data)};
}

}  // namespace deepshard::launcher

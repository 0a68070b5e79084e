#include <deepshard/launcher/flags.h>

namespace deepshard::launcher {

CLI::Validator not_empty() {
  return {[](const std::string& text) { return text.empty() ? "is empty" : ""; }, ""};
}

void add_device_option(CLI::App& command, std::string& to) {
  command.add_option("--device", to, "By default, auto: a GPU for each rank if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
}

void add_progress_option(CLI::App& command, ProgressStyle& to) {
  command
      .add_option_function<std::string>(
          "--progress",
          [&to](const std::string& style) {
            to = style == "bar" ? ProgressStyle::bar : ProgressStyle::lines;
          },
          "By default, a bar on a terminal and lines elsewhere")
      ->check(CLI::IsMember({"bar", "lines"}));
}

CLI::App& add_data_options(CLI::App& command, data::DataArguments& to) {
  CLI::App& group = *command.add_option_group("Data");
  group.add_option(
      "--data,--train_file", to.files,
      "Files or a folder: JSON Lines, JSON, CSV, Parquet, text, or tokens in a .bin or .npy file");
  group.add_option("--data-format", to.format, "By default, from the file's extension")
      ->check(CLI::IsMember({"auto", "text", "jsonl", "json", "csv", "parquet", "bin", "npy"}));
  group.add_option("--text-field,--dataset_text_field", to.text_field,
                   "Train on this field of each record, as plain text");
  group
      .add_option("--token-type", to.token_type,
                  "The type of a .bin file's tokens; by default, the smallest for the vocabulary")
      ->check(CLI::IsMember({"uint16", "uint32", "int64"}));
  CLI::Option* tokenizer = group.add_option("--tokenizer", to.tokenizer, kTokenizerHelp);
  group.add_flag("--byte-tokens", to.byte_tokens, "Ignore the model's tokenizer files")
      ->excludes(tokenizer);
  group.add_flag("--drop-unknown-bytes", to.drop_unknown_bytes,
                 "Leave out the bytes for which the tokenizer has no token");
  return group;
}

void add_record_options(CLI::App& group, data::DataArguments& to) {
  group
      .add_option("--chat-template", to.chat_template,
                  "A Jinja file to use instead of the model's template, or none")
      ->check(not_empty());
  group.add_option("--eos-token,--eos_token", to.eos_token,
                   "The token that ends an answer, if generation does not yet stop at it");
  group.add_flag("--skip-bad-records", to.skip_bad_records,
                 "Count bad records and leave them out, instead of stopping at the first");
}

void add_lora_options(CLI::App& command, LoraArguments& to) {
  CLI::App& group = *command.add_option_group("LoRA");
  whole_number(group.add_option("--lora-rank,--lora_r,--lora_rank", to.rank,
                                "Freeze the model, and train an adapter of this rank"),
               1, 1 << 16);
  group
      .add_option("--lora-alpha,--lora_alpha", to.alpha,
                  "The adapter is scaled by alpha / rank; by default, twice the rank")
      ->check(real_number(1e6))
      ->check(above_zero());
  group
      .add_option("--lora-dropout,--lora_dropout", to.dropout,
                  "Dropout on the adapter's input; by default, 0")
      ->check(real_number(1))
      ->check(below_one());
  group
      .add_option("--lora-targets,--lora_target_modules", to.targets,
                  "Layers such as q_proj,v_proj; by default, all the blocks' linear layers")
      ->delimiter(',');
  group
      .add_option("--adapter", to.adapter,
                  "A PEFT adapter to start from, as a folder or a name on the Hub")
      ->check(not_empty());
}

CLI::Validator above_zero() {
  return {[](const std::string& text) {
            return std::strtod(text.c_str(), nullptr) > 0 ? "" : "must be above 0";
          },
          ""};
}

CLI::Validator below_one() {
  return {[](const std::string& text) {
            return std::strtod(text.c_str(), nullptr) < 1 ? "" : "must be below 1";
          },
          "in [0, 1)"};
}

}  // namespace deepshard::launcher

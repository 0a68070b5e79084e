#include <deepshard/checkpoints/export.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/commands/saved_model.h>
#include <deepshard/models/expert_files.h>
#include <deepshard/storage/safetensors_writer.h>
#include <unistd.h>

namespace deepshard::launcher {
namespace {

using OptionalType = std::optional<at::ScalarType>;

void write_all_tensors(const checkpoints::Reader& checkpoint, const std::filesystem::path& file,
                       OptionalType type,
                       const std::function<std::string(const std::string&)>& rename,
                       const models::DecoderConfig& model = {}) {
  storage::write_safetensors(
      file, models::unstack_experts(model, checkpoints::export_tensors(checkpoint, type, rename)));
  for (const checkpoints::TensorRecord& record : checkpoint.manifest().tensors) {
    if (record.is_opaque())
      fmt::print("warning: {} is left out, because safetensors cannot hold its kind of tensor\n",
                 printable(record.name()));
  }
}

void write_adapter(const checkpoints::Reader& checkpoint, const SavedModel& model,
                   const models::LoraConfig& lora, const std::filesystem::path& folder,
                   OptionalType type) {
  if (model.base.checksum.empty())
    fail("the adapter was trained on random weights, which nothing else has; drop --adapter");
  write_all_tensors(
      checkpoint, folder / "adapter_model.safetensors", type, [&](const std::string& name) {
        return std::string(models::kPeftPrefix) + model.architecture.published_name(name);
      });
  config::Json json = lora.json();
  json.update({{"base_model_name_or_path", model.base.name},
               {"fan_in_fan_out", model.architecture.config().transposed},
               {"inference_mode", true}});
  storage::write_file(folder / "adapter_config.json", json.dump(2) + "\n");
}

void write_merged(const checkpoints::Reader& checkpoint, const SavedModel& model,
                  const std::filesystem::path& file, const ExportArguments& arguments,
                  at::ScalarType type) {
  Progress progress(ProgressStyle::automatic);
  PythonProcess python(progress);
  MergedWeights weights(model, checkpoint, model.open_base(arguments.base, "--base", python));
  std::vector<storage::LazyTensor> tensors;
  for (const auto& entry : weights.shapes()) {
    tensors.push_back({model.architecture.published_name(entry.first), type, entry.second,
                       [&weights, name = entry.first, type] { return weights.get(name, type); }});
  }
  storage::write_safetensors(
      file, models::unstack_experts(model.architecture.config(), std::move(tensors)));
  if (weights.rounding_error() > 1.0 / 3)
    fail(
        "rounding to {} would erase or blur the adapter's change to the weights, as its error is "
        "{:.0f}% of "
        "that change; export in fp32, which is the default, or with --adapter",
        arguments.dtype, 100 * weights.rounding_error());
}

void write_folder(const checkpoints::Reader& checkpoint, const std::filesystem::path& folder,
                  const ExportArguments& arguments) {
  const std::map<std::string, std::pair<OptionalType, const char*>> types{
      {"", {std::nullopt, "float32"}},
      {"fp32", {at::kFloat, "float32"}},
      {"bf16", {at::kBFloat16, "bfloat16"}},
      {"fp16", {at::kHalf, "float16"}}};
  const auto& [type, type_name] = types.at(arguments.dtype);
  const std::optional<SavedModel> model = SavedModel::of(checkpoint, "the checkpoint");
  if ((arguments.adapter || !arguments.base.empty()) && !(model && model->lora))
    fail("--adapter and --base are for a run with LoRA, but the checkpoint has no adapter");
  const std::filesystem::path weights = folder / "model.safetensors";
  if (!model) {
    write_all_tensors(checkpoint, weights, type, std::identity());
    if (!checkpoint.manifest().base.empty())
      fmt::print(
          "warning: the frozen parameters are absent, because the checkpoint leaves them out\n");
    return fmt::print("note: there is no config.json, because the model is not a built-in one\n");
  }
  for (const auto& [name, bytes] : model->tokenizer.contents)
    storage::write_file(folder / name, bytes);
  if (model->lora && arguments.adapter)
    return write_adapter(checkpoint, *model, *model->lora, folder, type);
  if (model->lora) {
    write_merged(checkpoint, *model, weights, arguments, type.value_or(at::kFloat));
  } else {
    write_all_tensors(checkpoint, weights, type,
                      std::bind_front(&models::Architecture::published_name, &model->architecture),
                      model->architecture.config());
  }
  config::Json json = model->architecture.json();
  // Transformers 5 has renamed the key.
  if (json.contains("dtype")) json["dtype"] = type_name;
  if (json.contains("torch_dtype") || !json.contains("dtype")) json["torch_dtype"] = type_name;
  storage::write_file(folder / "config.json", json.dump(2) + "\n");
}

}  // namespace

int export_checkpoint(const ExportArguments& arguments) {
  namespace files = std::filesystem;
  if (const auto launch = comm::detect_launch(); launch && launch->size > 1)
    fail("export needs only one process; start it without mpirun");
  if (arguments.output.empty()) fail("the output folder has no name");
  const files::path output = arguments.output;
  if (files::exists(output) && !(files::is_directory(output) && files::is_empty(output)))
    fail("{} exists, and is not an empty folder; name another", arguments.output);
  const files::path checkpoint = choose_checkpoint(arguments.checkpoint, arguments.best);
  const checkpoints::Reader reader = [&] {
    try {
      checkpoints::require_intact(checkpoint, Group());
      return checkpoints::Reader(checkpoint);
    } catch (const Error&) {
      if (files::exists(checkpoint)) throw;
      fail("its run has just removed {}; try again, or give that run a higher --keep-last",
           checkpoint.string());
    }
  }();
  // An existing folder is filled rather than replaced: it may be a mount, or the working directory.
  const files::path unfinished = output / fmt::format("{}.partial", getpid());
  const bool existed = files::exists(output);
  try {
    storage::make_folder(unfinished);
    write_folder(reader, unfinished, arguments);
    // A config.json without weights would read as a model that starts from random values.
    std::vector<files::path> written(files::directory_iterator(unfinished), {});
    std::ranges::partition(
        written, [](const files::path& file) { return file.filename() != "config.json"; });
    for (const files::path& file : written) storage::publish(file, output / file.filename());
    files::remove(unfinished);
  } catch (...) {
    std::error_code ignored;
    files::remove_all(unfinished, ignored);
    if (!existed) files::remove(output, ignored);
    throw;
  }
  fmt::print("exported step {} of {} to {}\n", reader.manifest().counters.step, checkpoint.string(),
             arguments.output);
  return 0;
}

}  // namespace deepshard::launcher

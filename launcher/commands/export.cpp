#include <deepshard/checkpoints/export.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/commands/saved_model.h>
#include <unistd.h>

namespace deepshard::launcher {
namespace {

void write_folder(const checkpoints::Reader& checkpoint, const std::filesystem::path& folder,
                  const std::string& dtype) {
  const std::map<std::string, std::pair<std::optional<at::ScalarType>, const char*>> types{
      {"", {std::nullopt, "float32"}},
      {"fp32", {at::kFloat, "float32"}},
      {"bf16", {at::kBFloat16, "bfloat16"}},
      {"fp16", {at::kHalf, "float16"}}};
  const auto& [type, type_name] = types.at(dtype);
  const std::optional<SavedModel> model = SavedModel::of(checkpoint, "the checkpoint");
  const auto rename = [&](const std::string& name) {
    return model ? model->architecture.published_name(name) : name;
  };
  for (const std::string& name :
       checkpoints::export_tensors(checkpoint, folder / "model.safetensors", type, rename))
    fmt::print("warning: {} is left out, because safetensors cannot hold its kind of tensor\n",
               printable(name));
  if (!model)
    return fmt::print("note: there is no config.json, because the model is not a built-in one\n");
  config::Json json = model->architecture.json();
  json["torch_dtype"] = type_name;
  storage::write_file(folder / "config.json", json.dump(2) + "\n");
  for (const auto& [name, bytes] : model->tokenizer.contents)
    storage::write_file(folder / name, bytes);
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
  const files::path checkpoint = checkpoints::find(arguments.checkpoint);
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
    write_folder(reader, unfinished, arguments.dtype);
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

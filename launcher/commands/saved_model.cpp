#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/commands/saved_model.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/launcher/train/lora_setup.h>
#include <deepshard/launcher/train/saved_flags.h>

namespace deepshard::launcher {

std::filesystem::path choose_checkpoint(const std::filesystem::path& path, bool best) {
  std::filesystem::path newest = checkpoints::find(path);
  const std::optional<std::filesystem::path> lowest = find_best(path);
  if (best && !lowest)
    fail(
        "{} is not the folder of a run that has kept its best checkpoint; train with --eval-data "
        "for that",
        path.string());
  if (!lowest || lowest == newest) return newest;
  if (best ||
      config::lookup(metadata_of(checkpoints::Manifest::read(newest)), "flags.--load-best") == true)
    return *lowest;
  fmt::print(
      stderr,
      "deepshard: note: this takes the newest checkpoint, but {} has the lowest held-out loss\n",
      lowest->string());
  return newest;
}

std::optional<SavedModel> SavedModel::of(const checkpoints::Reader& reader,
                                         const std::string& name) {
  const std::optional<RunRecord> record = RunRecord::of(reader);
  if (!record || record->model["model_type"] == RunRecord::kPlugin) return std::nullopt;
  SavedModel saved{models::Architecture(record->model, name),
                   {name + "'s tokenizer.json", {}},
                   {},
                   record->base};
  for (const auto& [file, bytes] :
       reader.all_of_rank(0, std::string("tensor/") + RunRecord::kFile)) {
    if (data::TokenizerFiles::is_one(file))
      saved.tokenizer.contents[file] =
          checkpoints::text_of(bytes);  // known names only, so never a path
  }
  if (!record->lora.is_null()) saved.lora = models::LoraConfig::read(name, record->lora);
  return saved;
}

storage::Tensors SavedModel::open_base(const std::string& given, std::string_view flag,
                                       PythonProcess& python) const {
  if (base.checksum.empty()) {
    if (!given.empty())
      fail("{} is for a checkpoint that holds only an adapter, but this one has all weights", flag);
    return {};
  }
  const bool is_in_place = std::filesystem::exists(base.folder);
  if (given.empty() && !is_in_place && base.name == base.folder)
    fail(
        "the checkpoint holds only an adapter for {}, which is gone; name that model's new place "
        "with {}",
        base.name, flag);
  const std::string name = !given.empty() ? given : is_in_place ? base.folder : base.name;
  const models::ModelSource source(locate_model(name, ModelPart::weights, python));
  require_base(base, source.checksum(), name, flag);
  return source.weights();
}

MergedWeights::MergedWeights(const SavedModel& model, const checkpoints::Reader& reader,
                             storage::Tensors base)
    : reader_(reader),
      base_(std::move(base)),
      scale_(model.lora ? model.lora->scale() : 0),
      transposed_(model.architecture.config().transposed) {
  for (const auto& [name, tensor] : base_) shapes_[name] = tensor.sizes().vec();
  for (const checkpoints::TensorRecord& record : reader.manifest().tensors) {
    if (!models::is_lora_parameter(record.name())) shapes_[record.name()] = record.shape;
  }
}

at::Tensor MergedWeights::stored(const std::string& name) const {
  if (const checkpoints::TensorRecord* record = reader_.find(name))
    return reader_.full(*record, "value").to(at::kFloat);
  at::Tensor copy = base_.at(name).to(at::kFloat, false, /*copy=*/true);
  storage::release_pages(base_.at(name));
  return copy;
}

at::Tensor MergedWeights::get(const std::string& name, at::ScalarType type) {
  const at::Tensor weight = stored(name);
  const std::string module = name.substr(0, name.rfind('.'));
  const bool is_adapted =
      name.ends_with(".weight") && reader_.find(module + ".lora_A.weight") != nullptr;
  at::Tensor change =
      is_adapted ? stored(module + ".lora_B.weight").mm(stored(module + ".lora_A.weight")) * scale_
                 : at::Tensor();
  if (is_adapted && transposed_) change = change.t();
  const at::Tensor exact = is_adapted ? weight + change : weight;
  at::Tensor merged = exact.to(type).contiguous();
  if (!merged.isfinite().all().item<bool>())
    fail("{} has values beyond the range of {}; choose a wider type", name, c10::toString(type));
  if (is_adapted) {
    changes_ += change.square().sum(at::kDouble).item<double>();
    errors_ += (merged - exact).square().sum(at::kDouble).item<double>();
  }
  return merged;
}

}  // namespace deepshard::launcher

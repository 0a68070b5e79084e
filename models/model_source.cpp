#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/models/expert_files.h>
#include <deepshard/models/model_source.h>
#include <deepshard/models/presets.h>
#include <deepshard/parallel/tensor/deferred_shard.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <deepshard/precision/casts.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/zero/params/sharded_init.h>
#include <fmt/ranges.h>

#include <ranges>
#include <set>

namespace deepshard::models {
namespace {

namespace fs = std::filesystem;

/// A broken link counts, so that it is reported rather than taken for a folder without weights.
bool is_listed(const fs::path& file) { return fs::exists(fs::symlink_status(file)); }

/// Refuses weights in a format that is not read, because starting from random values would
/// surprise.
void refuse_unread_weights(const fs::path& folder) {
  static const std::set<fs::path> extensions{".safetensors", ".bin",     ".pt",   ".pth", ".ckpt",
                                             ".h5",          ".msgpack", ".onnx", ".gguf"};
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path& file = entry.path();
    const bool is_weights =
        file.extension() != ".bin" || file.stem().string().find("model") != std::string::npos;
    if (extensions.contains(file.extension()) && is_weights) {
      fail(
          "{} looks like weights, but only model.safetensors and model.safetensors.index.json are "
          "read; convert it, or pass --from-scratch to start from random values",
          file.string());
    }
  }
}

/// Refuses a folder with tokenizer files but no weights. Such files come with a pretrained model,
/// so its download has most likely stopped early.
void refuse_missing_weights(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "tokenizer.model",
                           "vocab.json", "generation_config.json"}) {
    if (!is_listed(folder / name)) continue;
    fail(
        "{} has a {}, but no model.safetensors; download the weights. To start from random values, "
        "pass --from-scratch to the command, or in an application name a folder with only "
        "config.json",
        folder.string(), name);
  }
}

void refuse_adapter(const fs::path& folder) {
  for (const char* name :
       {"adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"}) {
    if (!is_listed(folder / name)) continue;
    fail(
        "{} is part of an adapter, which would not be applied; deepshard train takes an adapter as "
        "--adapter, in a "
        "folder without the base model, and deepshard export merges the two",
        (folder / name).string());
  }
}

std::shared_ptr<Pipeline> pipeline_of(ModelSource source, const ModelGroups& groups) {
  const int64_t sequence = source.architecture().config().positions;
  return std::move(source).build_pipeline(groups, sequence);
}

Architecture architecture_of(const std::string& name) {
  if (fs::is_directory(name)) {
    const fs::path file = fs::path(name) / "config.json";
    if (!is_listed(file)) {
      refuse_adapter(name);
      if (!checkpoints::list(name).empty() ||
          is_listed(fs::path(name) / checkpoints::kManifestName))
        fail("{} holds checkpoints, and no config.json; deepshard export makes a model of them",
             name);
    }
    return Architecture(config::read_object(file), file);
  }
  if (presets().contains(name)) return Architecture(presets().at(name));
  fail("the model {} is neither a folder with a config.json nor a preset ({})", name,
       fmt::join(std::views::keys(presets()), ", "));
}

}  // namespace

std::shared_ptr<LanguageModel> load(const std::string& name, const Group& tensor_group) {
  return ModelSource(name).build(tensor_group);
}

std::shared_ptr<LanguageModel> load(const std::string& name, const Mesh& mesh) {
  return ModelSource(name).build(mesh);
}

std::shared_ptr<Pipeline> load_pipeline(const std::string& name, const Group& tensor_group) {
  return pipeline_of(ModelSource(name), tensor_group);
}

std::shared_ptr<Pipeline> load_pipeline(const std::string& name, const Mesh& mesh) {
  return pipeline_of(ModelSource(name), mesh);
}

ModelSource::ModelSource(Architecture architecture, storage::Tensors weights, std::string origin)
    : architecture_(std::move(architecture)),
      weights_file_(std::move(origin)),
      stored_(std::move(weights)) {}

ModelSource::ModelSource(const std::string& name, Weights weights)
    : architecture_(architecture_of(name)), mapped_(true) {
  const fs::path folder = name;
  if (!fs::is_directory(folder) || weights == Weights::random) return;
  refuse_adapter(folder);
  if (is_listed(folder / "model.safetensors")) {
    weights_file_ = folder / "model.safetensors";
    take(storage::read_safetensors(weights_file_));
  } else if (is_listed(folder / "model.safetensors.index.json")) {
    weights_file_ = folder / "model.safetensors.index.json";
    take(storage::read_sharded_safetensors(weights_file_));
  } else {
    refuse_unread_weights(folder);
    refuse_missing_weights(folder);
  }
}

void ModelSource::take(const storage::Tensors& published) {
  for (const auto& [name, value] : published) {
    // Older files store the causal mask or the rotary frequencies.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
        name.ends_with(".rotary_emb.inv_freq"))
      continue;
    if (!stored_.emplace(architecture_.param_name(name), value).second) refuse_surplus(name);
  }
  // A file may keep tied weights under either name, or under both.
  const DecoderConfig& c = architecture_.config();
  const auto head = stored_.find("lm_head.weight");
  if (!c.tied || head == stored_.end()) return;
  const auto [embedding, added] = stored_.emplace(c.names.embedding + ".weight", head->second);
  if (added || head->second.to(embedding->second.dtype()).equal(embedding->second))
    stored_.erase(head);
}

std::string ModelSource::checksum() const {
  uint64_t sum = 0;
  for (const auto& [name, value] : stored_) {
    const std::string_view bytes(static_cast<const char*>(value.const_data_ptr()), value.nbytes());
    sum += mix(storage::checksum(name), storage::checksum(bytes));
    if (mapped_) storage::release_pages(value);
  }
  return fmt::format("{:016x}", sum);
}

void ModelSource::add_adapter(const Adapter& adapter) {
  adapter_file_ = adapter.file;
  for (const auto& [name, value] : adapter.tensors)
    adapter_[architecture_.param_name(name)] = value;
  // PEFT passes over a target that names no module, as long as another names one.
  const std::vector<LinearShape> linears = architecture_.config().all_linears();
  LoraConfig fitting = adapter.config;
  std::erase_if(fitting.targets, [&](const std::string& target) {
    const LoraConfig alone{.targets = {target}};
    return std::ranges::none_of(
        linears, [&](const LinearShape& linear) { return alone.adapts(linear.name); });
  });
  add_lora(fitting.targets.empty() ? adapter.config : fitting);
}

std::shared_ptr<LanguageModel> ModelSource::build(const ModelGroups& groups) && {
  const DecoderConfig c = config_for(groups);
  return make_module(c, groups, std::move(*this).loader());
}

std::shared_ptr<Pipeline> ModelSource::build_pipeline(const ModelGroups& groups,
                                                      int64_t sequence) && {
  const DecoderConfig c = config_for(groups);
  return make_pipeline(c, groups, sequence, std::move(*this).loader());
}

DecoderConfig ModelSource::config_for(const ModelGroups& groups) const {
  architecture_.require_splits(groups.tensor.size());
  DecoderConfig c = architecture_.config();
  // Drawing weights takes longer than loading those that replace them.
  if (has_weights()) c.training.initializer_range = 0;
  return c;
}

FinishLayer ModelSource::loader() && {
  if (!adapter_file_.empty() && !has_weights())
    fail("{} needs the weights that it was trained for, but this model has random ones",
         adapter_file_);
  const std::vector<std::string> layers = layer_names(architecture_.config());
  for (const storage::Tensors* tensors : {&stored_, &adapter_}) {
    for (const std::string& name : std::views::keys(*tensors)) {
      if (std::ranges::none_of(
              layers, [&](const std::string& layer) { return name.starts_with(layer + "."); }))
        refuse_surplus(name);
    }
  }
  return [source = std::make_shared<const ModelSource>(std::move(*this))](
             const std::string& layer, torch::nn::Module& module) {
    source->load_layer(layer, module);
  };
}

void ModelSource::load_layer(const std::string& layer, torch::nn::Module& module) const {
  const at::NoGradGuard no_grad;
  const std::optional<at::ScalarType> narrow = precision::model_type(precision_);
  std::set<std::string> known;
  for (const auto& owner : module.named_modules(layer)) {
    for (const auto& param : owner.value()->named_parameters(false)) {
      const std::string name = owner.key() + "." + param.key();
      std::ranges::move(stored_names(name), std::inserter(known, known.end()));
      load_param(name, *owner.value(), param.key(), param.value());
      if (narrow && !param->requires_grad() && param->dim() >= 2 &&
          !precision::is_kept_in_fp32(precision_, name))
        param->set_data(param->to(*narrow));
    }
  }
  for (const storage::Tensors* tensors : {&stored_, &adapter_}) {
    for (auto at = tensors->lower_bound(layer + ".");
         at != tensors->end() && at->first.starts_with(layer + "."); ++at) {
      if (!known.contains(at->first)) refuse_surplus(at->first);
    }
  }
}

std::vector<std::string> ModelSource::stored_names(const std::string& param) const {
  std::vector<std::string> matrices = matrices_of_stack(architecture_.config(), param);
  return matrices.empty() || stored_.contains(param) ? std::vector{param} : std::move(matrices);
}

void ModelSource::load_param(const std::string& name, const torch::nn::Module& owner,
                             const std::string& key, const at::Tensor& param) const {
  const bool is_lora = is_lora_parameter(name);
  const std::string& file = is_lora ? adapter_file_ : weights_file_;
  if (file.empty()) return;
  const storage::Tensors& tensors = is_lora ? adapter_ : stored_;
  const char* const described_by = is_lora ? "adapter_config.json with this model" : "config.json";
  const auto* splitter = owner.as<parallel::SplitModule>();
  const ShardSpecProvider* const spec_provider = splitter;
  const bool split = splitter != nullptr && splitter->is_split(key);
  const at::IntArrayRef sizes = split ? splitter->full_sizes(key) : param.sizes();
  const std::vector<std::string> names = stored_names(name);
  const std::vector<int64_t> expected =
      names.front() == name ? sizes.vec()
                            : std::vector{sizes[0] * sizes[1] / std::ssize(names), sizes[2]};
  std::vector<at::Tensor> pieces;
  for (const std::string& piece : names) {
    if (!tensors.contains(piece))
      fail("{} lacks {}, which {} calls for", file, piece, described_by);
    const at::Tensor& value = pieces.emplace_back(tensors.at(piece));
    if (value.sizes() != expected || !value.is_floating_point()) {
      fail("{}: {} is {} [{}], but {} calls for floats [{}]", file, piece,
           c10::toString(value.scalar_type()), fmt::join(value.sizes(), ", "), described_by,
           fmt::join(expected, ", "));
    }
  }
  const auto read = [pieces, file, name, mapped = mapped_](const at::Tensor& out, Range range) {
    for (int64_t first = 0; const at::Tensor& piece : pieces) {
      const Range covered{first, first + piece.numel()};
      const Range from = zero::clip(range, covered);
      first = covered.end;
      if (from.size() == 0) continue;
      out.narrow(0, zero::clip(covered, range).begin, from.size())
          .copy_(piece.flatten().slice(0, from.begin, from.end));
      if (mapped) storage::release_pages(piece);
    }
    if (!out.isfinite().all().item<bool>())
      fail("{} is damaged: {} has values that are not finite", file, name);
  };
  if (split && !parallel::can_defer(spec_provider->split_shape(key))) {
    const at::Tensor whole = at::empty(sizes, param.options());
    read(whole.view(-1), {0, whole.numel()});
    param.copy_(splitter->shard(key, whole));
    return;
  }
  // The sample tells apart the files of different models, if the hosts' folders have such.
  const zero::DeferredValues values{torch_ext::sampled_hash(pieces.front()), read};
  zero::ShardedInit::set_values(
      param, split ? parallel::deferred_shard(values, spec_provider->split_shape(key),
                                              splitter->group().rank(), splitter->group().size())
                   : values);
}

void ModelSource::refuse_surplus(const std::string& name) const {
  if (adapter_.contains(name))
    fail("{} holds {}, which is not a target among the linear layers of this model's blocks",
         adapter_file_, config::show(name));
  fail("{} holds {}, for which config.json has no place", weights_file_, config::show(name));
}

}  // namespace deepshard::models

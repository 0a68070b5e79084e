#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/models/model_source.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <deepshard/storage/safetensors.h>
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
        "{} is part of an adapter, which would not be applied; merge it into the weights first, as "
        "PEFT's merge_and_unload does, or move the adapter's files away to use the base model",
        (folder / name).string());
  }
}

Architecture architecture_of(const std::string& name) {
  if (fs::is_directory(name)) {
    const fs::path file = fs::path(name) / "config.json";
    if (!is_listed(file)) refuse_adapter(name);
    return Architecture::read({file.string(), config::read_object(file)});
  }
  if (Architecture::presets().contains(name)) return Architecture::presets().at(name);
  fail("the model {} is neither a folder with a config.json nor a preset ({})", name,
       fmt::join(std::views::keys(Architecture::presets()), ", "));
}

}  // namespace

std::shared_ptr<LanguageModel> load(const std::string& name, const Group& tensor_group) {
  return ModelSource(name).build(tensor_group);
}

std::shared_ptr<Pipeline> load_pipeline(const std::string& name, const Group& tensor_group) {
  ModelSource source(name);
  const int64_t sequence = source.architecture().sizes().positions;
  return std::move(source).build_pipeline(tensor_group, sequence);
}

ModelSource::ModelSource(Architecture architecture, std::map<std::string, at::Tensor> weights,
                         std::string origin)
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
    stored_ = storage::read_safetensors(weights_file_);
  } else if (is_listed(folder / "model.safetensors.index.json")) {
    weights_file_ = folder / "model.safetensors.index.json";
    stored_ = storage::read_sharded_safetensors(weights_file_);
  } else {
    refuse_unread_weights(folder);
    refuse_missing_weights(folder);
  }
}

std::shared_ptr<LanguageModel> ModelSource::build(const Group& tensor_group) && {
  std::shared_ptr<LanguageModel> model = architecture_.make(tensor_group);
  if (!has_weights()) return model;
  const Names read = load_into(*model, "");
  refuse_surplus([&](const std::string& name) { return read.contains(name); });
  stored_.clear();
  return model;
}

std::shared_ptr<Pipeline> ModelSource::build_pipeline(const Group& tensor_group,
                                                      int64_t sequence) && {
  const auto source = std::make_shared<const ModelSource>(std::move(*this));
  const PipelineBuilder layers = source->architecture_.assemble(
      tensor_group, sequence, [source](const std::string& layer, torch::nn::Module& module) {
        if (!source->has_weights()) return;
        const Names read = source->load_into(module, layer);
        source->refuse_surplus([&](const std::string& name) {
          return read.contains(name) || !source->belongs_to(name, layer);
        });
      });
  source->refuse_surplus([&](const std::string& name) {
    return name == source->stored_name(source->architecture_.tied_weight()) ||
           std::ranges::any_of(layers.names(), [&](const std::string& layer) {
             return source->belongs_to(name, layer);
           });
  });
  return layers.pipeline();
}

std::string ModelSource::stored_name(const std::string& param) const {
  if (param.empty()) return "";
  for (const std::string& name : {architecture_.published_name(param), param}) {
    if (stored_.contains(name)) return name;
  }
  // A file may keep tied weights under either name.
  return param == architecture_.tied_weight() && stored_.contains("lm_head.weight")
             ? "lm_head.weight"
             : "";
}

bool ModelSource::belongs_to(const std::string& stored, const std::string& layer) const {
  return stored.starts_with(layer + ".") ||
         stored.starts_with(architecture_.published_name(layer + "."));
}

ModelSource::Names ModelSource::load_into(torch::nn::Module& module,
                                          const std::string& prefix) const {
  const at::NoGradGuard no_grad;
  const std::string file = weights_file_.string();
  Names read;
  for (const auto& owner : module.named_modules(prefix)) {
    const auto* splitter = owner.value()->as<parallel::SplitModule>();
    for (const auto& param : owner.value()->named_parameters(false)) {
      const std::string name = owner.key() + "." + param.key();
      const std::string stored = stored_name(name);
      if (stored.empty()) fail("{} lacks {}, which config.json calls for", file, name);
      const at::Tensor& value = stored_.at(stored);
      const bool split = splitter != nullptr && splitter->is_split(param.key());
      const at::IntArrayRef sizes = split ? splitter->full_sizes(param.key()) : param->sizes();
      if (value.sizes() != sizes || !value.is_floating_point()) {
        fail("{}: {} is {} [{}], but config.json calls for floats [{}]", file, name,
             c10::toString(value.scalar_type()), fmt::join(value.sizes(), ", "),
             fmt::join(sizes, ", "));
      }
      if (!param->copy_(split ? splitter->shard(param.key(), value) : value)
               .isfinite()
               .all()
               .item<bool>()) {
        fail("{} is damaged: {} has values that are not finite", file, name);
      }
      if (mapped_) storage::release_pages(value);
      read.insert(stored);
    }
  }
  return read;
}

void ModelSource::refuse_surplus(const std::function<bool(const std::string&)>& is_expected) const {
  const std::string tied = stored_name(architecture_.tied_weight());
  for (const auto& [name, value] : stored_) {
    if (is_expected(name)) continue;
    // Older files store the causal mask or the rotary frequencies, and some store a second copy of
    // the tied head.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
        name.ends_with(".rotary_emb.inv_freq"))
      continue;
    if (name == "lm_head.weight" && !tied.empty() &&
        value.to(at::kFloat).equal(stored_.at(tied).to(at::kFloat)))
      continue;
    fail("{} holds {}, for which config.json has no place", weights_file_.string(),
         config::show(name));
  }
}

}  // namespace deepshard::models

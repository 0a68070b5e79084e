#include <deepshard/model_view/module_view.h>
#include <deepshard/model_view/shard_spec_provider.h>
#include <torch/nn/module.h>

namespace deepshard {
namespace {

class ModuleModes final : public TrainModes, public std::enable_shared_from_this<ModuleModes> {
 public:
  /// Parents come first, because `train` also sets a module's descendants.
  using Modes = std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>>;

  explicit ModuleModes(Modes modes) : modes_(std::move(modes)) {}

  std::shared_ptr<const TrainModes> present() const override {
    const auto unchanged = [](const auto& mode) {
      return mode.first->is_training() == mode.second;
    };
    if (std::ranges::all_of(modes_, unchanged)) return shared_from_this();
    Modes now = modes_;
    for (auto& [module, training] : now) training = module->is_training();
    return std::make_shared<ModuleModes>(std::move(now));
  }

  void restore() const override {
    for (const auto& [module, training] : modes_) {
      if (module->is_training() != training) module->train(training);
    }
  }

 private:
  Modes modes_;
};

void list_module(const torch::nn::Module& module, const std::string& path, size_t parent,
                 std::vector<ModelView::Module>& list) {
  const std::string prefix = path.empty() ? "" : path + ".";
  const auto* shards = dynamic_cast<const ShardSpecProvider*>(&module);
  auto router = shards != nullptr ? shards->router() : nullptr;
  if (shards != nullptr && shards->group().size() == 1) shards = nullptr;
  const auto list_tensors = [&](const torch::OrderedDict<std::string, at::Tensor>& named) {
    std::vector<ModelView::Tensor> tensors;
    for (const auto& item : named) {
      if (!item->defined()) continue;
      const bool is_shard = shards != nullptr && shards->is_split(item.key());
      tensors.push_back({prefix + item.key(), item.value(),
                         is_shard ? &shards->split_shape(item.key()) : nullptr});
    }
    return tensors;
  };
  const size_t index = list.size();
  list.push_back({path,
                  module.name(),
                  parent,
                  list_tensors(module.named_parameters(false)),
                  list_tensors(module.named_buffers(false)),
                  shards != nullptr ? &shards->group() : nullptr,
                  {},
                  std::move(router)});
  for (const auto& child : module.named_children())
    list_module(*child.value(), prefix + child.key(), index, list);
}

}  // namespace

std::vector<ModelView::Module> ModuleView::modules() const {
  std::vector<Module> list;
  list_module(*root_, path_, 0, list);
  return list;
}

std::shared_ptr<const TrainModes> ModuleView::modes() const {
  return modes_of(std::array{root_.get()});
}

std::shared_ptr<const TrainModes> modes_of(std::span<torch::nn::Module* const> roots) {
  ModuleModes::Modes modes;
  for (torch::nn::Module* root : roots)
    modes.emplace_back(std::shared_ptr<torch::nn::Module>(std::shared_ptr<void>(), root),
                       root->is_training());
  for (size_t next = 0; next < modes.size(); ++next) {
    for (const auto& child : modes[next].first->children())
      modes.emplace_back(child, child->is_training());
  }
  return std::make_shared<ModuleModes>(std::move(modes));
}

}  // namespace deepshard

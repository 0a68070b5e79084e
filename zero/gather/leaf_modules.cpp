#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/gather/leaf_modules.h>

#include <unordered_map>

namespace deepshard::zero {
namespace {

/// "a.b.Experts" and "a::ExpertsImpl<float>" are both "Experts".
std::string_view bare_class(std::string_view name) {
  name = name.substr(0, name.find('<'));
  name.remove_prefix(name.find_last_of(":.") + 1);
  if (name.ends_with("Impl")) name.remove_suffix(std::string_view("Impl").size());
  return name;
}

std::vector<std::string> entries_for(const ModelView::Module& module,
                                     const LeafModuleConfig& config) {
  std::vector<std::string> entries;
  const auto add = [&](const std::vector<std::string>& all, const auto& fits) {
    std::ranges::copy_if(all, std::back_inserter(entries), fits);
  };
  add(config.classes,
      [&](const std::string& e) { return bare_class(e) == bare_class(module.type); });
  add(config.names, [&](const std::string& e) { return e == module.path; });
  add(config.name_suffixes, [&](const std::string& e) { return module.path.ends_with(e); });
  return entries;
}

}  // namespace

LeafModules::LeafModules(const ModelView& model, const LeafModuleConfig& config,
                         const FlatParams& params) {
  if (config == LeafModuleConfig()) return;
  std::unordered_map<const void*, size_t> unclaimed;
  for (size_t i = 0; i < params.params().size(); ++i) {
    if (const size_t bucket = params.params()[i].bucket; params.buckets()[bucket].gathered)
      unclaimed[torch_ext::tensor_id(params.tensors()[i])] = bucket;
  }
  const std::vector<ModelView::Module> modules = model.modules();
  for (size_t root = 0; root < modules.size(); ++root) {
    const std::vector<std::string> entries = entries_for(modules[root], config);
    if (entries.empty()) continue;
    matched.insert(matched.end(), entries.begin(), entries.end());
    std::vector<size_t> claimed;
    // Its descendants follow it in the list.
    for (size_t i = root; i < modules.size() && (i == root || modules[i].parent >= root); ++i) {
      for (const ModelView::Tensor& param : modules[i].parameters) {
        if (const auto found = unclaimed.extract(torch_ext::tensor_id(param.tensor)))
          claimed.push_back(found.mapped());
      }
    }
    if (!claimed.empty()) buckets.push_back(std::move(claimed));
  }
}

}  // namespace deepshard::zero

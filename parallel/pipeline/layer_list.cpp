#include <ATen/ops/empty.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/parallel/pipeline/layer_list.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <fmt/ranges.h>

#include <set>

namespace deepshard::pipeline {
namespace {

/// A dispatch mode that records the storages that operators allocate.
class AllocationTracker final : public torch_ext::DispatchMode {
 public:
  void dispatch(torch_ext::OperatorCall& call) override {
    std::set<const void*> inputs;
    call.for_each_input([&](const at::Tensor& tensor, bool) { inputs.insert(key_of(tensor)); });
    call.run();
    call.for_each_result([&](const at::Tensor& tensor) {
      if (!inputs.contains(key_of(tensor))) allocated_.insert(key_of(tensor));
    });
  }

  bool has(const at::Tensor& tensor) const {
    return key_of(tensor) == nullptr || allocated_.contains(key_of(tensor));
  }

 private:
  static const void* key_of(const at::Tensor& tensor) {
    return torch_ext::has_plain_storage(tensor) ? torch_ext::storage_id(tensor) : nullptr;
  }

  std::set<const void*> allocated_;
};

Values call_named(std::string_view kind, const std::string& name, const Call& call,
                  torch::nn::Module* module, const Values& values) {
  try {
    return call(module, values);
  } catch (const comm::GroupError&) {
    throw;
  } catch (const std::exception& fault) {
    fail("{} {}: {}", kind, name, comm::message_of(fault));
  }
}

}  // namespace

LayerList::LayerList(const Pipeline& pipeline)
    : layers_(pipeline.layers_),
      loss_(pipeline.loss_),
      sample_(pipeline.sample_),
      device_(pipeline.device_),
      type_(pipeline.type_),
      stashes_(size()),
      pops_(size()) {
  if (!pipeline.children().empty() || !pipeline.parameters().empty() || !pipeline.buffers().empty())
    fail(
        "the pipeline has modules or tensors already; make a new one for each engine, and give it "
        "layers only with add");
  if (!pipeline.stashed_.empty())
    fail("no layer pops \"{}\"; every stash needs its pop", pipeline.stashed_.front());
  if (device_) device_ = at::empty({0}, *device_).device();  // with its index
  std::map<std::string, size_t> open;
  for (size_t layer = 0; layer < size(); ++layer) {
    for (const std::string& name : layers_[layer].options.pop) {
      pops_[layer].push_back(open.at(name));
      skips_[open.at(name)].popper = layer;
    }
    for (const std::string& name : layers_[layer].options.stash) {
      stashes_[layer].push_back(open[name] = skips_.size());
      skips_.push_back({layer, layer});
    }
  }
  find_origins();
}

void LayerList::find_origins() {
  std::map<std::string, size_t> modules;
  for (size_t i = 0; i < size(); ++i) {
    const Layer& layer = layers_[i];
    origins_.push_back(layer.make ? modules.try_emplace(layer.name, i).first->second : i);
    if (layer.make && *layers_[origins_.back()].type != *layer.type)
      fail("two layers are named {}, which ties them, but their modules differ in type",
           layer.name);
  }
  for (const auto& [name, layer] : modules) {
    const auto inner = modules.lower_bound(name + ".");
    if (inner != modules.end() && inner->first.starts_with(name + "."))
      fail("layer {} would lie inside layer {}; rename one", inner->first, name);
  }
}

std::string LayerList::describe() const {
  std::string text;
  for (const Layer& layer : layers_) {
    text +=
        fmt::format("{} {}, stash [{}], pop [{}]\n", layer.make ? "module" : "function", layer.name,
                    fmt::join(layer.options.stash, ", "), fmt::join(layer.options.pop, ", "));
  }
  return text;
}

std::shared_ptr<torch::nn::Module> LayerList::make(size_t layer, uint64_t seed) const {
  const Layer& first = layers_[origin_of(layer)];
  if (!first.make) return nullptr;
  std::shared_ptr<torch::nn::Module> module;
  AllocationTracker allocations;
  {
    const torch_ext::ForkRngGuard rng_guard(torch_ext::seed_for(seed, first.name),
                                            device_.value_or(at::kCPU));
    const torch_ext::DispatchModeGuard mode_guard(allocations);
    module = first.make();
  }
  if (!module) fail("layer {} was made null", first.name);
  // No rank could tell whether another stage has the same tensor, and trains it separately.
  for (const auto& param : module->named_parameters()) {
    if (!first.is_built && param->requires_grad() && !allocations.has(param.value())) {
      fail(
          "parameter {}.{} was made outside its layer's function; make the module in there, and "
          "tie layers by giving them one name",
          first.name, param.key());
    }
  }
  if (type_) module->to(*type_);
  if (device_) module->to(*device_);
  return module;
}

LayerIO LayerList::run(size_t layer, torch::nn::Module* module, LayerIO io,
                       const std::optional<Values>& targets) const {
  const std::string& name = layers_[layer].name;
  Values& flow = io.flow;
  const bool computes_loss = targets && layer + 1 == size();
  for (const size_t skip : pops_[layer]) flow.push_back(std::move(io.skips.extract(skip).mapped()));
  if (computes_loss && !loss_) flow.insert(flow.end(), targets->begin(), targets->end());
  flow = call_named("layer", name, layers_[layer].call, module, flow);

  const std::vector<size_t>& stashes = stashes_[layer];
  if (flow.size() < stashes.size())
    fail("layer {} stashes {} tensors, but has returned only {}", name, stashes.size(),
         flow.size());
  for (size_t i = stashes.size(); i-- > 0; flow.pop_back()) io.skips[stashes[i]] = flow.back();
  if (!computes_loss) return io;

  if (loss_) {
    flow.insert(flow.end(), targets->begin(), targets->end());
    flow = call_named("the loss after layer", name, loss_, nullptr, flow);
  }
  if (flow.size() != 1 || !flow[0].defined() || flow[0].numel() != 1) {
    fail("{} must return the loss, as one tensor of one element{}",
         loss_ ? "the loss function" : "the last layer, " + name + ",",
         loss_ ? "" : "; or call set_loss");
  }
  return io;
}

}  // namespace deepshard::pipeline

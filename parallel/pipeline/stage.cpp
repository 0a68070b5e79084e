#include <ATen/ops/randint.h>
#include <deepshard/activation/checkpoint.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/parallel/pipeline/layer_profile.h>
#include <deepshard/parallel/pipeline/stage.h>
#include <deepshard/torch_ext/generators.h>

#include <set>

namespace deepshard::pipeline {
namespace {

LayerList agree_on_layers(const Pipeline& pipeline, const Group& world) {
  std::optional<LayerList> layer_list;
  comm::fail_together(world, [&] { layer_list.emplace(pipeline); });
  // NOLINTBEGIN(bugprone-unchecked-optional-access): fail_together has filled it, or thrown
  comm::require_same(world, layer_list->describe(), "the pipeline");
  return std::move(*layer_list);
  // NOLINTEND(bugprone-unchecked-optional-access)
}

}  // namespace

Group group_of(const Group& stages, bool member, const GroupOptions& options) {
  return stages.split(member ? 0 : 1 + stages.rank(), options);
}

Stage::Stage(Pipeline& pipeline, const Config& config, const Mesh& mesh,
             const GroupOptions& options, torch_ext::DispatchMode* builder)
    : layer_list_(agree_on_layers(pipeline, mesh.world())), index_(mesh.pipeline().rank()) {
  for (const int64_t length : choose_balance(layer_list_, config, mesh))
    starts_.push_back(starts_.back() + length);
  if (config.pipeline.checkpoint_interval > 0) {
    region_length_ = config.pipeline.checkpoint_interval;
  } else if (const size_t regions = config.activations.regions; regions > 0) {
    region_length_ = (layer_list_.size() + regions - 1) / regions;
  } else if (config.activations.budget > 0) {
    region_length_ = 1;  // which gives the budget the most to choose from
  }
  std::set<StagePair> links;
  for (int stage = 1; stage < count(); ++stage) links.insert({stage - 1, stage});
  for (const LayerList::Skip& skip : layer_list_.skips()) {
    if (const StagePair link = link_of(skip); link.from != link.to) links.insert(link);
  }
  links_.assign(links.begin(), links.end());

  const at::Tensor seed = at::randint(INT64_MAX, {}, at::kLong);
  mesh.world().broadcast(seed, 0, {"the layers' seed"});
  comm::fail_together(mesh.world(), [&] {
    std::optional<torch_ext::DispatchModeGuard> mode_guard;
    if (builder != nullptr) mode_guard.emplace(*builder);
    build(pipeline, seed.item<int64_t>());
  });
  tie(mesh.pipeline(), options);
  comm::fail_together(mesh.world(), [&] { list_tied_buffers(); });
}

int Stage::stage_of(size_t layer) const {
  return static_cast<int>(std::ranges::upper_bound(starts_, layer) - starts_.begin()) - 1;
}

std::string Stage::layers_of(int stage) const {
  const size_t first = starts_[stage];
  const size_t last = starts_[stage + 1] - 1;
  return layer_list_[first].name + (first == last ? "" : " to " + layer_list_[last].name);
}

std::map<std::string, int> Stage::repeated() const {
  std::map<std::string, int> uses;
  for (size_t layer = 0; layer < layer_list_.size(); ++layer) {
    if (layer_list_.origin_of(layer) != layer)
      ++uses.try_emplace(layer_list_[layer].name, 1).first->second;
  }
  return uses;
}

std::vector<size_t> Stage::skips_along(StagePair link) const {
  std::vector<size_t> skips;
  for (size_t skip = 0; skip < layer_list_.skips().size(); ++skip) {
    if (link_of(layer_list_.skips()[skip]) == link) skips.push_back(skip);
  }
  return skips;
}

void Stage::build(Pipeline& pipeline, uint64_t seed) {
  std::map<std::string, torch::nn::Module*> containers;
  for (size_t layer = starts_[index_]; layer < starts_[index_ + 1]; ++layer) {
    const auto [place, added] = modules_.try_emplace(layer_list_.origin_of(layer));
    if (added) place->second = layer_list_.make(layer, seed);
    if (!added || !place->second) continue;
    const std::string& name = layer_list_[layer].name;
    torch::nn::Module* parent = &pipeline;
    size_t begin = 0;
    for (size_t dot = 0; (dot = name.find('.', begin)) != std::string::npos; begin = dot + 1) {
      torch::nn::Module*& container = containers[name.substr(0, dot)];
      if (container == nullptr)
        container = parent
                        ->register_module(name.substr(begin, dot - begin),
                                          std::make_shared<torch::nn::Module>())
                        .get();
      parent = container;
    }
    parent->register_module(name.substr(begin), place->second);
  }
  if (!pipeline.is_training()) pipeline.eval();
  pipeline.built_ = true;
}

void Stage::tie(const Group& stages, const GroupOptions& options) {
  std::map<size_t, std::set<int>> tied_group;  // by origin
  for (size_t layer = 0; layer < layer_list_.size(); ++layer)
    tied_group[layer_list_.origin_of(layer)].insert(stage_of(layer));
  std::map<std::set<int>, Group> groups;
  for (const auto& [origin, members] : tied_group) {
    if (members.size() == 1) continue;
    if (!groups.contains(members))
      groups.emplace(members, group_of(stages, members.contains(index_), options));
    if (members.contains(index_)) ties_.emplace(layer_list_[origin].name, groups.at(members));
  }
}

void Stage::list_tied_buffers() {
  for (const auto& [origin, module] : modules_) {
    if (!module || !ties_.contains(layer_list_[origin].name)) continue;
    for (const auto& buffer : module->named_buffers()) {
      if (!buffer->defined()) continue;
      if (buffer.key().ends_with("running_mean"))
        fail(
            "layer {} is tied across stages, which cannot share its running statistics; keep its "
            "uses on one stage with deepshard.pipeline.balance",
            layer_list_[origin].name);
      tied_buffers_[layer_list_[origin].name + "." + buffer.key()] = buffer.value();
    }
  }
}

LayerIO Stage::run(LayerIO io, const std::optional<Values>& targets, uint64_t seed,
                   at::Device where, bool recompute) const {
  const torch_ext::GeneratorGuard rng_guard(torch_ext::default_generators({&where, 1}));
  const size_t last = starts_[index_ + 1];
  if (!recompute)
    return run_layers(starts_[index_], last, std::move(io.flow), std::move(io.skips), targets, seed,
                      where);
  for (size_t begin = starts_[index_], end = 0; begin < last; begin = end) {
    end = begin + std::min(region_length_, last - begin);
    // A checkpointed region stores its inputs, so it gets only the skips that it reads.
    std::map<size_t, at::Tensor> popped;
    for (size_t layer = begin; layer < end; ++layer) {
      for (const size_t skip : layer_list_.popped_by(layer)) popped.insert(io.skips.extract(skip));
    }
    LayerIO results = checkpoint(CheckpointOptions{layer_list_[begin].name}, &Stage::run_layers,
                                 this, begin, end, std::move(io.flow), std::move(popped),
                                 end == last ? targets : std::nullopt, seed, where);
    io.flow = std::move(results.flow);
    io.skips.merge(results.skips);
  }
  return io;
}

LayerIO Stage::run_layers(size_t begin, size_t end, Values flow, std::map<size_t, at::Tensor> skips,
                          const std::optional<Values>& targets, uint64_t seed,
                          at::Device where) const {
  LayerIO io{std::move(flow), std::move(skips)};
  for (size_t layer = begin; layer < end; ++layer) {
    torch_ext::seed_generators(mix(seed, layer), where);
    io = layer_list_.run(layer, modules_.at(layer_list_.origin_of(layer)).get(), std::move(io),
                         targets);
  }
  return io;
}

}  // namespace deepshard::pipeline

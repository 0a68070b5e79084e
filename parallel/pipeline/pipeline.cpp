#include <deepshard/common/fail.h>
#include <deepshard/parallel/pipeline/pipeline.h>

#include <cmath>

namespace deepshard {

void Pipeline::append(pipeline::Layer layer) {
  const std::string& name = layer.name;
  if (("." + name + ".").find("..") != std::string::npos)
    fail("the layer name \"{}\" is empty, or has an empty part between its dots", name);
  if (const auto cost = layer.options.cost; cost && !(std::isfinite(*cost) && *cost >= 0))
    fail("the cost of layer {} is {}, but must be 0 or more", name, *cost);
  std::vector<std::string> stashed = stashed_;
  for (const std::string& skip : layer.options.pop) {
    if (std::erase(stashed, skip) == 0)
      fail("layer {} pops \"{}\", which no earlier layer has left stashed", name, skip);
  }
  for (const std::string& skip : layer.options.stash) {
    if (std::ranges::count(stashed, skip) > 0)
      fail("layer {} stashes \"{}\" again before it is popped; choose another name", name, skip);
    stashed.push_back(skip);
  }
  stashed_ = std::move(stashed);
  layers_.push_back(std::move(layer));
}

void Pipeline::require_built() const {
  if (!built_)
    fail(
        "a pipeline has no parameters until an engine builds its layers; load each layer's "
        "weights inside its function, or use Engine::load");
}

void Pipeline::save(torch::serialize::OutputArchive& archive) const {
  require_built();
  Module::save(archive);
}

void Pipeline::load(torch::serialize::InputArchive& archive) {
  require_built();
  Module::load(archive);
}

void Pipeline::to(at::Device device, bool non_blocking) {
  device_ = device;
  Module::to(device, non_blocking);
}

void Pipeline::to(at::ScalarType type, bool non_blocking) {
  type_ = type;
  Module::to(type, non_blocking);
}

void Pipeline::to(at::Device device, at::ScalarType type, bool non_blocking) {
  to(device, non_blocking);
  to(type, non_blocking);
}

}  // namespace deepshard

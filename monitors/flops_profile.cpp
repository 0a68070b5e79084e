#include <deepshard/common/text.h>
#include <deepshard/monitors/flops_profile.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <fmt/ranges.h>

namespace deepshard::monitors {
namespace {

std::string with_prefix(double count) {
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P"};
  size_t power = 0;
  for (; count >= 1000 && power + 1 < kPrefixes.size(); ++power) count /= 1000;
  return fmt::format("{:.4g}{}", count, kPrefixes[power]);
}

const void* storage_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? torch_ext::storage_id(tensor) : nullptr;
}

}  // namespace

FlopsProfile::FlopsProfile(const ModelView& model)
    : listener_([this](const TraceEvent& event) { on_span(event); }),
      counter_({[this](const at::Tensor& input) { on_input(input); },
                [this](double flops) { on_flops(flops); }}) {
  for (const ModelView::Module& module : model.modules()) {
    const size_t index = nodes_.size();
    nodes_.push_back(
        {printable(module.path), module.parent, index == 0 ? 0 : nodes_[module.parent].depth + 1});
    for (const auto& [name, param, shard] : module.parameters) {
      if (storage_of(param) != nullptr && owners_.try_emplace(storage_of(param), index).second)
        nodes_[index].params += static_cast<double>(param.numel());
    }
  }
}

void FlopsProfile::on_input(const at::Tensor& input) {
  if (const auto found = owners_.find(storage_of(input)); found != owners_.end()) {
    current_ = found->second;
    has_param_ = true;
  }
}

void FlopsProfile::on_flops(double flops) {
  const bool in_backward = torch_ext::BackwardState::current().id >= 0;
  (in_backward ? backward_ : forward_).flops += flops;
  const size_t owner = std::exchange(has_param_, false) ? current_ : nodes_[current_].parent;
  if (!in_backward) nodes_[owner].flops += flops;
}

void FlopsProfile::on_span(const TraceEvent& event) {
  const double seconds = std::chrono::duration<double>(event.end - event.begin).count();
  if (event.name == "forward") forward_.seconds += seconds;
  if (event.name == "backward") backward_.seconds += seconds;
  if (event.name == "update") update_seconds_ += seconds;
}

std::vector<std::string> FlopsProfile::report(const FlopsProfilerConfig& config,
                                              int64_t step) const {
  std::vector<Node> totals = nodes_;
  for (size_t i = totals.size(); i-- > 1;) {
    totals[totals[i].parent].params += totals[i].params;
    totals[totals[i].parent].flops += totals[i].flops;
  }
  const auto describe = [](std::string_view name, const Pass& pass) {
    return fmt::format("{}: {:.0f} FLOPs in {:.2f} ms, {} per second", name, pass.flops,
                       pass.seconds * 1e3,
                       with_prefix(pass.seconds > 0 ? pass.flops / pass.seconds : 0));
  };
  std::vector<std::string> lines{
      fmt::format("flops_profiler: step {} on rank 0, whose model has {:.0f} parameters", step,
                  totals.front().params),
      describe("forward", forward_), describe("backward, with any recomputation", backward_),
      describe("with the update", {forward_.flops + backward_.flops,
                                   forward_.seconds + backward_.seconds + update_seconds_})};
  std::erase_if(totals, [&](const Node& node) {
    return node.depth == 0 || (config.module_depth >= 0 && node.depth > config.module_depth);
  });
  std::map<int64_t, std::vector<const Node*>> by_depth;
  for (const Node& node : totals) by_depth[node.depth].push_back(&node);
  for (auto& [depth, level] : by_depth) {
    std::ranges::stable_sort(level, std::greater(), &Node::flops);
    std::vector<std::string> names;
    for (size_t i = 0; i < level.size() && std::cmp_less(i, config.top_modules); ++i)
      names.push_back(fmt::format("{} ({})", level[i]->name, with_prefix(level[i]->flops)));
    if (!names.empty())
      lines.push_back(fmt::format("costliest at depth {}: {}", depth, fmt::join(names, ", ")));
  }
  if (!config.detailed) return lines;
  lines.push_back(fmt::format("{:>8} {:>14} {:>7}  module", "params", "forward FLOPs", "share"));
  for (const Node& node : totals) {
    lines.push_back(fmt::format("{:>8} {:>14} {:>6.1f}%  {}", with_prefix(node.params),
                                with_prefix(node.flops),
                                100 * node.flops / std::max(1.0, forward_.flops), node.name));
  }
  return lines;
}

}  // namespace deepshard::monitors

#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/launcher/train/memory_check.h>
#include <fmt/ranges.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace deepshard::launcher {

namespace {

using Need = std::function<double(const Config&, const engine::Deployment&)>;

std::string suggest_a_config(Config config, const engine::Deployment& deployment, const Need& need,
                             double limit) {
  const std::vector<std::pair<const char*, std::function<void(Config&)>>> remedies{
      {"an activation_checkpointing block",
       [](Config& c) {
         c.activations.enabled = true;
         c.pipeline.checkpoint = PipelineCheckpoint::always;
       }},
      {"zero_optimization.stage 3", [](Config& c) { c.zero.stage = 3; }},
      {"--micro-batch 1 with more --accumulation", [](Config& c) { c.batch.micro = 1; }},
      {"offload_optimizer on cpu at stage 3",
       [&](Config& c) {
         if (!deployment.accelerator || c.zero.offload_optimizer.device != OffloadDevice::none)
           return;
         c.zero.stage = 3;
         c.zero.offload_optimizer.device = OffloadDevice::cpu;
       }},
      {"offload_optimizer on nvme at stage 3",
       [](Config& c) {
         c.zero.stage = 3;
         c.zero.offload_optimizer.device = OffloadDevice::nvme;
       }},
      {"offload_param on nvme at stage 3", [](Config& c) {
         c.zero.offload_param.device = OffloadDevice::nvme;
         c.zero.max_live_parameters = std::min<int64_t>(c.zero.max_live_parameters, 25'000'000);
       }}};
  std::vector<const char*> taken;
  for (const auto& [name, apply] : remedies) {
    Config changed = config;
    apply(changed);
    const double bytes = need(changed, deployment);
    if (bytes > limit && bytes > 0.97 * need(config, deployment)) continue;
    config = changed;
    taken.push_back(name);
    if (bytes <= limit) return fmt::format("it would fit with {}", fmt::join(taken, ", and "));
  }
  return fmt::format("choose a smaller model, or more {}",
                     deployment.accelerator ? "GPUs" : "hosts");
}

}  // namespace

std::string suggest_a_fit(const Config& config, const engine::Deployment& deployment,
                          const Need& need, double limit) {
  constexpr int64_t kShortest = 16;
  engine::Deployment changed = deployment;
  changed.verified = false;
  if (deployment.verified && need(config, changed) <= limit) return "it would fit without --verify";
  changed = deployment;
  while (changed.sequence >= 2 * kShortest && need(config, changed) > limit) changed.sequence /= 2;
  return fmt::format(
      "{}. The activations shrink with --micro-batch, which is {}, and with --seq-len, which is "
      "{}{}",
      suggest_a_config(config, deployment, need, limit), config.batch.micro, deployment.sequence,
      need(config, changed) <= limit
          ? fmt::format("; --seq-len {} alone would fit", changed.sequence)
          : "");
}

double memory_limit() {
  struct sysinfo machine{};
  sysinfo(&machine);
  double limit = static_cast<double>(machine.totalram) * machine.mem_unit;
  const auto lower_to = [&](const std::filesystem::path& file) {
    if (double bytes = 0; std::ifstream(file) >> bytes) limit = std::min(limit, bytes);
  };
  lower_to("/sys/fs/cgroup/memory/memory.limit_in_bytes");
  lower_to("/sys/fs/cgroup/memory.max");
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(4); !group.empty(); group = group.parent_path())
      lower_to("/sys/fs/cgroup" / group / "memory.max");
  }
  return limit + static_cast<double>(machine.totalswap) * machine.mem_unit;
}

void require_memory(const Config& config, const engine::ModelShape& model,
                    const engine::Deployment& deployment, int64_t ranks_here, double limit) {
  constexpr double kMargin = 1.1;  // the estimate's accuracy
  const auto ranks = static_cast<double>(ranks_here);
  const double needed = ranks * engine::host_bytes(config, model, deployment);
  if (needed <= kMargin * limit) return;
  fail(
      "this run needs about {} on a host that has {}; {}. deepshard estimate shows the parts, and "
      "--ignore-estimate tries anyway",
      config::in_binary_units(needed), config::in_binary_units(limit),
      suggest_a_fit(
          config, deployment,
          [&](const Config& c, const engine::Deployment& d) {
            return ranks * engine::host_bytes(c, model, d);
          },
          limit / kMargin));
}

}  // namespace deepshard::launcher

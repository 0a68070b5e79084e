#include <deepshard/config_schemas/fail.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/launcher/room.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace deepshard::launcher {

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

void require_room(const Config& config, const engine::ModelShape& model,
                  const engine::Deployment& deployment, int64_t ranks_here, double limit) {
  constexpr double kMargin = 1.1;  // the estimate's accuracy
  const auto ranks = static_cast<double>(ranks_here);
  const double needed = ranks * engine::host_bytes(config, model, deployment);
  if (needed <= kMargin * limit) return;
  fail(
      "this run needs about {} on a host that has {}; {}. deepshard estimate shows the parts, and "
      "--ignore-estimate tries anyway",
      config::in_binary_units(needed), config::in_binary_units(limit),
      engine::suggest_a_fit(config, model, deployment, limit / kMargin / ranks));
}

}  // namespace deepshard::launcher

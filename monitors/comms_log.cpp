#include <deepshard/monitors/comms_log.h>
#include <fmt/format.h>

#include <algorithm>

namespace deepshard::monitors {

std::vector<std::string> CommsLog::flush() {
  std::vector<std::string> lines;
  for (const TraceEvent& event : queue_.take()) {
    // DeepSpeed's longer names, such as all_gather_into_tensor, count too.
    const auto names_it = [&](const std::string& name) { return name.starts_with(event.name); };
    if (event.kind != TraceEvent::Kind::communication ||
        (!config_.prof_all && std::ranges::none_of(config_.prof_ops, names_it)))
      continue;
    std::string name(event.name);
    if (const size_t end = event.detail.rfind(" ("); config_.debug && end != std::string::npos)
      name += " for " + event.detail.substr(0, end);
    const double seconds = std::chrono::duration<double>(event.end - event.begin).count();
    if (config_.verbose)
      lines.push_back(
          fmt::format("comm: {}, {} bytes, {:.3f} ms", name, event.bytes, seconds * 1e3));
    Tally& tally = tallies_[{name, event.bytes}];
    ++tally.calls;
    tally.seconds += seconds;
  }
  return lines;
}

std::vector<std::string> CommsLog::summary() const {
  if (tallies_.empty()) return {"comms_logger: there was no such communication"};
  std::vector<std::string> lines{
      "comms_logger: rank 0's calls; their times include the wait for other ranks",
      fmt::format("{:>12} {:>9} {:>11} {:>9} {:>8}  {}", "bytes", "calls", "total ms", "mean ms",
                  "GB/s", "call")};
  for (const auto& [key, tally] : tallies_) {
    const double mean = tally.seconds / static_cast<double>(tally.calls);
    lines.push_back(fmt::format("{:>12} {:>9} {:>11.2f} {:>9.3f} {:>8.2f}  {}", key.second,
                                tally.calls, tally.seconds * 1e3, mean * 1e3,
                                static_cast<double>(key.second) / std::max(mean, 1e-9) / 1e9,
                                key.first));
  }
  return lines;
}

}  // namespace deepshard::monitors

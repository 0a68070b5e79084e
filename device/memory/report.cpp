#include <deepshard/device/memory/report.h>
#include <fmt/format.h>

namespace deepshard {

std::string MemoryReport::to_string() const {
  constexpr std::array kKinds{"parameters", "gradients", "optimizer", "checkpointed inputs",
                              "saved matmul outputs"};
  constexpr std::array kTiers{"device", "host", "disk"};
  constexpr std::string_view kLine = "{:<22}{:<8}{:>15}{:>15}{:>15}\n";
  std::string text = fmt::format(kLine, "bytes of", "on", "now", "peak", "reserved");
  for (size_t kind = 0; kind < uses_.size(); ++kind) {
    for (size_t tier = 0; tier < kTiers.size(); ++tier) {
      const auto [now, peak, reserved] = uses_[kind][tier];
      if (peak > 0) text += fmt::format(kLine, kKinds[kind], kTiers[tier], now, peak, reserved);
    }
  }
  return text;
}

}  // namespace deepshard

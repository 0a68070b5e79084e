#include <deepshard/common/fail.h>
#include <deepshard/engine/estimate/hardware.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <ranges>

namespace deepshard::engine {
namespace {

// The figures are NVIDIA's, for the SXM boards and the L40S's PCIe card.
constexpr std::array kGpus{Gpu{"a100-40gb", 42.4e9, 19.5e12, 156e12, 312e12, 0, 1.555e12, 300e9},
                           Gpu{"a100", 85e9, 19.5e12, 156e12, 312e12, 0, 2.039e12, 300e9},
                           Gpu{"l40s", 47.7e9, 91.6e12, 183e12, 362e12, 733e12, 0.864e12, 32e9},
                           Gpu{"h100", 85e9, 67e12, 495e12, 989e12, 1979e12, 3.35e12, 450e9},
                           Gpu{"h200", 150e9, 67e12, 495e12, 989e12, 1979e12, 4.8e12, 450e9},
                           Gpu{"b200", 191e9, 75e12, 1125e12, 2250e12, 4500e12, 7.7e12, 900e9}};

struct Network {
  std::string_view name;
  double gigabits;
  bool is_per_gpu;  ///< or else for each host
};

constexpr std::array kNetworks{
    Network{"ib-hdr", 200, true},      Network{"ib-ndr", 400, true},
    Network{"ib-xdr", 800, true},      Network{"ethernet-10", 10, false},
    Network{"ethernet-25", 25, false}, Network{"ethernet-100", 100, false}};

std::string in_lower_case(std::string name) {
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name;
}

}  // namespace

const Gpu& gpu_named(const std::string& name) {
  const auto* const found = std::ranges::find(kGpus, in_lower_case(name), &Gpu::name);
  if (found != kGpus.end()) return *found;
  fail("--gpu must be one of {}; for another GPU, name the nearest one and give --memory",
       fmt::join(std::views::transform(kGpus, &Gpu::name), ", "));
}

double network_bandwidth(const std::string& network, int64_t gpus_per_host) {
  constexpr double kBytesPerGigabit = 1e9 / 8;
  const auto* const found = std::ranges::find(kNetworks, in_lower_case(network), &Network::name);
  if (found != kNetworks.end())
    return found->gigabits * kBytesPerGigabit *
           static_cast<double>(found->is_per_gpu ? gpus_per_host : 1);
  double gigabits = 0;
  const char* const end = network.data() + network.size();
  if (std::from_chars(network.data(), end, gigabits).ptr == end && gigabits >= 0.01 &&
      gigabits <= 1e6)
    return gigabits * kBytesPerGigabit;
  fail("--network must be each host's gigabits per second, such as 3200, or one of {}",
       fmt::join(std::views::transform(kNetworks, &Network::name), ", "));
}

}  // namespace deepshard::engine

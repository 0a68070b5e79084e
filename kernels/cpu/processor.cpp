#include <deepshard/kernels/cpu/processor.h>
#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>

namespace deepshard::kernels::cpu {

#ifdef __x86_64__
bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
bool has_amx() { return __builtin_cpu_supports("amx-bf16"); }
#else
bool has_avx512() { return false; }
bool has_amx() { return false; }
#endif

const GemmKernels& gemm_kernels([[maybe_unused]] bool bf16) {
#ifdef __x86_64__
  if (bf16 && has_avx512() && __builtin_cpu_supports("avx512bf16")) return kGemmAvx512Bf16;
#endif
  return *supported_gemms().back();
}

const std::vector<const Kernels*>& supported_kernels() {
  static const auto supported = [] {
    std::vector<const Kernels*> found{&kPortable};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) found.push_back(&kAvx2);
    if (has_avx512()) found.push_back(&kAvx512);
#endif
    return found;
  }();
  return supported;
}

const std::vector<const GemmKernels*>& supported_gemms() {
  static const auto supported = [] {
    std::vector<const GemmKernels*> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back(&kGemmAvx2);
    if (has_avx512()) found.push_back(&kGemmAvx512);
#endif
    return found;
  }();
  return supported;
}

const std::vector<const RowKernels*>& supported_row_kernels() {
  static const auto supported = [] {
    std::vector<const RowKernels*> found;
#ifdef __x86_64__
    found = {&kRowsAvx2, &kRowsAvx512};
    found.resize(supported_gemms().size());  // they need the same instructions
#endif
    return found;
  }();
  return supported;
}

CoreSet usable_cores() {
  cpu_set_t allowed;
  CoreSet cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cores.set(0);
  for (size_t cpu = 0; cpu < cores.size(); ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    size_t first = 0;
    cores.set(siblings >> first && first < cores.size() ? first : cpu);
  }
  return cores;
}

double core_quota() {
  double quota = 0;
  double period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period ||
      (std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota &&
       std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period)) {
    if (quota > 0 && period > 0) return quota / period;
  }
  return std::numeric_limits<double>::infinity();
}

int thread_share(const CoreSet& mine, std::span<const CoreSet> host, double quota) {
  double share = 0;
  for (size_t core = 0; core < mine.size(); ++core) {
    if (!mine[core]) continue;
    const auto users = std::ranges::count_if(host, [&](const CoreSet& rank) { return rank[core]; });
    share += 1.0 / static_cast<double>(users);
  }
  share = std::min(share, quota / static_cast<double>(host.size()));
  return std::max(1, static_cast<int>(share + 1e-6));
}

}  // namespace deepshard::kernels::cpu

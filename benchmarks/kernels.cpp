// Microbenchmarks of matmuls, optimizers and collectives, on all ranks at once. With --rates, it
// prints only a rank's best matmul throughputs and memory bandwidth, as JSON.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/rand.h>
#include <deepshard/comm/group.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/kernels/optimizer.h>
#include <fmt/format.h>

#include <chrono>

namespace deepshard {
namespace {

constexpr int64_t kElements = int64_t{32} << 20;  // far beyond any cache

/// Returns the shortest of several times, averaged over the ranks.
double best_seconds(const Group& world, int tries, const std::function<void()>& work) {
  double best = 1e9;
  for (int i = 0; i < tries; ++i) {
    world.barrier("the next try");
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  world.all_reduce(at::from_blob(&best, {1}, at::kDouble));
  return best / world.size();
}

struct Product {
  const char* name;
  int64_t m;
  int64_t k;
  int64_t n;
  bool a_by_columns;
  bool b_by_columns;
};

// All but the last are SmolLM2-135M's, on 1,024 tokens.
constexpr std::array kProducts{Product{"A layer's output", 1024, 576, 1536, false, true},
                               Product{"Its input's gradient", 1024, 1536, 576, false, false},
                               Product{"Its weight's gradient", 1536, 1024, 576, true, false},
                               Product{"The keys", 1024, 576, 192, false, true},
                               Product{"A block of logits", 256, 576, 49152, false, true},
                               Product{"GPT-2's MLP on 128 tokens", 128, 768, 3072, false, false}};

/// Returns the FLOPs per second of the multiplying instruction alone.
double peak_rate(const Group& world, bool bf16) {
  double flops = 0;
  const double seconds =
      best_seconds(world, 30, [&] { flops = kernels::cpu::gemm_kernels(bf16).run_at_peak(); });
  return flops / seconds;
}

/// Returns the best FLOPs per second of the library that the engine would choose.
double time_matmuls(const Group& world, at::ScalarType type, bool only_best, std::string& page) {
  using enum MatrixLibrary;
  double best = 0;
  for (const auto& [name, m, k, n, a_by_columns, b_by_columns] : kProducts) {
    const at::Tensor a = a_by_columns ? at::rand({k, m}, type).t() : at::rand({m, k}, type);
    const at::Tensor b = b_by_columns ? at::rand({n, k}, type).t() : at::rand({k, n}, type);
    at::Tensor c = at::rand({m, n}, type);
    const double flops = 2.0 * static_cast<double>(a.numel() * c.size(1));
    const auto rate_of = [&](MatrixLibrary library) {
      const kernels::CpuOptionsGuard cpu_guard({.matrix_library = library, .threads = 1});
      const auto multiply = [&] { at::mm_out(c, a, b); };
      // The tries take about a second in all.
      const double first = best_seconds(world, 1, multiply);
      const int tries = std::min(static_cast<int>((only_best ? 0.3 : 1) / first), 100);
      return flops / std::min(first, best_seconds(world, tries, multiply));
    };
    if (only_best || !kernels::cpu::is_available(builtin)) {
      best = std::max(best, rate_of(automatic));
      continue;
    }
    const double ours = rate_of(builtin);
    const double peak = peak_rate(world, type == at::kBFloat16);
    page += fmt::format("| {} | {} x {} x {} | {} | {:.0f} | {:.0f} | {:.0f}% |\n", name, m, k, n,
                        type == at::kFloat ? "fp32" : "bf16", rate_of(libtorch) / 1e9, ours / 1e9,
                        100 * ours / peak);
  }
  return best;
}

/// Returns the best bytes per second, among the fused optimizers and a plain addition.
double time_optimizers(const Group& world, bool with_operators, std::string& page) {
  using kernels::Rule;
  const auto array = [] { return at::rand({kElements}); };
  const kernels::UpdateOperands all{array(), {}, array(), array(), array()};
  const std::array segments{kernels::Segment{0, kElements, {.rate = 1e-4, .eps = 1e-8}, 0}};
  const auto rate = [&](int passes, int tries, const std::function<void()>& work) {
    return 4.0 * passes * kElements / best_seconds(world, tries, work);
  };
  double best = rate(3, 5, [&] { all.first.add_(all.second); });
  page += "\n| Optimizer | Separate operators, GB/s | Fused kernel, GB/s |\n|---|---|---|\n";
  page += fmt::format("| A plain addition, for comparison | {:.1f} | |\n", best / 1e9);
  for (const auto& entry : {std::pair{"SGD with momentum", Rule::momentum},
                            {"Adagrad", Rule::adagrad},
                            {"Lion", Rule::lion},
                            {"Adam", Rule::adam}}) {
    const int passes = 3 + 2 * kernels::moments_of(entry.second);
    const auto rate_if = [&](bool fused) {
      return rate(passes, 4, [&] { kernels::update(entry.second, all, segments, {}, fused); });
    };
    const double fused = rate_if(true);
    best = std::max(best, fused);
    if (with_operators)
      page +=
          fmt::format("| {} | {:.1f} | {:.1f} |\n", entry.first, rate_if(false) / 1e9, fused / 1e9);
  }
  return best;
}

void time_collectives(const Group& world, std::string& page) {
  page += "\n| Collective | Shared memory, ms | MPI, ms |\n|---|---|---|\n";
  const std::array groups{world.split(0, {TransportType::shared_memory}),
                          world.split(0, {TransportType::mpi})};
  for (const int64_t kib : {4, 1 << 10, 64 << 10}) {
    const int64_t chunk = kib * 256 / world.size();
    const at::Tensor full = at::rand({chunk * world.size()});
    const at::Tensor shard = at::rand({chunk});
    const auto row = [&](const char* name, const std::function<void(const Group&)>& call) {
      page += fmt::format("| {} of {} KiB |", name, kib);
      for (const Group& group : groups)
        page += fmt::format(" {:.3g} |", 1e3 * best_seconds(world, 10, [&] { call(group); }));
      page += "\n";
    };
    row("Reduce-scatter", [&](const Group& group) { group.reduce_scatter(shard, full); });
    row("All-gather", [&](const Group& group) { group.all_gather(full); });
    row("All-reduce", [&](const Group& group) { group.all_reduce(full); });
  }
}

}  // namespace
}  // namespace deepshard

int main(int argc, char** argv) try {
  using namespace deepshard;
  const bool only_rates = argc > 1 && std::string_view(argv[1]) == "--rates";
  const Group world = Group::world();
  const kernels::CpuOptionsGuard cpu_guard({.caching_allocator = true, .threads = 1});
  std::string page =
      "| Matmul | m x k x n | Type | LibTorch, GFLOP/s | Built-in kernel, GFLOP/s | Share of the "
      "peak |\n|---|---|---|---|---|---|\n";
  const double fp32 = time_matmuls(world, at::kFloat, only_rates, page);
  const double bf16 = time_matmuls(world, at::kBFloat16, only_rates, page);
  const double bytes = time_optimizers(world, !only_rates, page);
  if (!only_rates) time_collectives(world, page);
  if (only_rates)
    page = fmt::format(R"({{"fp32_flops": {}, "bf16_flops": {}, "bytes": {}}})", fp32, bf16, bytes);
  if (world.rank() == 0) fmt::print("{}\n", page);
} catch (const std::exception& fault) {
  std::fprintf(stderr, "%s\n", fault.what());
  return 1;
}

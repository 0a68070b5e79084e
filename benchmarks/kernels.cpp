// Microbenchmarks of matmuls, optimizers and collectives, on all ranks at once. With --rates, it
// prints only a rank's best matmul throughput and memory bandwidth, as JSON.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/rand.h>
#include <deepshard/comm/group.h>
#include <deepshard/kernels/cpu/matrix_library.h>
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

/// Returns the best FLOPs per second.
double time_matmuls(const Group& world, std::string& page) {
  page += "| Matmul | LibTorch, GFLOP/s | Built-in kernel, GFLOP/s |\n|---|---|---|\n";
  double best = 0;
  for (const auto& [m, k, n] :
       {std::array{128, 768, 3072}, {1024, 384, 1536}, {1536, 1536, 1536}}) {
    const at::Tensor a = at::rand({m, k});
    const at::Tensor b = at::rand({k, n});
    at::Tensor c = at::rand({m, n});
    page += fmt::format("| {} x {} x {} |", m, k, n);
    for (const MatrixLibrary library : {MatrixLibrary::libtorch, MatrixLibrary::builtin}) {
      if (!kernels::cpu::is_available(library)) continue;
      const kernels::CpuOptionsGuard cpu_guard({.matrix_library = library, .threads = 1});
      const double rate = 2.0 * m * k * n / best_seconds(world, 8, [&] { at::mm_out(c, a, b); });
      best = std::max(best, rate);
      page += fmt::format(" {:.0f} |", rate / 1e9);
    }
    page += "\n";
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
  std::string page;
  const double flops = time_matmuls(world, page);
  const double bytes = time_optimizers(world, !only_rates, page);
  if (!only_rates) time_collectives(world, page);
  if (only_rates) page = fmt::format(R"({{"flops": {}, "bytes": {}}})", flops, bytes);
  if (world.rank() == 0) fmt::print("{}\n", page);
} catch (const std::exception& fault) {
  std::fprintf(stderr, "%s\n", fault.what());
  return 1;
}

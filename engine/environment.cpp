#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/device/algorithm_settings.h>
#include <deepshard/engine/environment.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <deepshard/torch_ext/self_test.h>
#include <deepshard/zero/params/layout.h>
#include <fmt/ranges.h>

#include <cstdlib>

namespace deepshard::engine {
namespace {

Log log_for(const Options& options, const Config& config, const Group& world) {
  const bool asks = config.steps_per_print || config.wall_clock_breakdown ||
                    config.comms_logger.enabled || config.flops_profiler.enabled ||
                    config.activations.profile || config.activations.budget > 0;
  if (world.rank() != 0 || (!options.log && !asks)) return [](const std::string&) {};
  return options.log ? options.log : log_to_stderr;
}

std::vector<std::string> list_settings(const std::string& resolved_json) {
  const config::Json flat = config::Json::parse(resolved_json).flatten();
  std::vector<std::string> lines;
  for (const auto& [pointer, value] : flat.items()) {
    std::string key = pointer.substr(1);
    std::ranges::replace(key, '/', '.');
    if (key.ends_with("_path")) continue;  // each rank may have its own disk
    lines.push_back(fmt::format("{} = {}", key, value.dump()));
  }
  return lines;
}

int share_of_cores(const Group& world) {
  namespace cpu = kernels::cpu;
  const std::string host = comm::host_name() + " ";
  const cpu::CoreSet mine = cpu::usable_cores();
  std::vector<cpu::CoreSet> neighbours;
  for (const std::string& text : comm::gather_text(world, host + mine.to_string(), "cores")) {
    if (text.starts_with(host)) neighbours.emplace_back(text, host.size());
  }
  return cpu::thread_share(mine, neighbours, cpu::core_quota());
}

void self_test_hooks(const Config& config, const Group& world) {
  using torch_ext::Hook;
  comm::fail_together(world, [&] {
    torch_ext::self_test({Hook::execution_context, Hook::dispatch_modes, Hook::backward_pass,
                          Hook::storages, Hook::version_counters});
    if (config.cpu.caching_allocator) torch_ext::self_test({Hook::cpu_allocator});
    if (config.cpu.fused_kernels || config.cpu.matrix_library != MatrixLibrary::libtorch)
      torch_ext::self_test({Hook::backend_kernels});
    if (config.flops_profiler.enabled) torch_ext::self_test({Hook::flop_counter});
  });
}

ResolvedConfig resolve_config(const ConfigSource& source, const Options& options,
                              const BindingOptions& binding, const Group& world) {
  Resolution resolution;
  Log log;
  comm::fail_together(world, [&] {
    resolution = resolve(source, {world.size(), options.auto_values, options.default_optimizer,
                                  true, options.optimizer || binding.client_optimizer,
                                  options.schedule || binding.client_schedule});
    log = log_for(options, resolution.config, world);
    resolution.require_valid(source.name());
    for (const Finding& finding : resolution.findings) {
      if (options.verbose || finding.matters()) log(describe(finding, source.name()));
    }
  });
  ResolvedConfig resolved{resolution.config, list_settings(resolution.resolved_json), log};
  comm::require_same(world, fmt::format("{}\n", fmt::join(resolved.settings, "\n")), "the config");
  return resolved;
}

MeshShape mesh_shape(const Config& config, int ranks) {
  const int tensor = std::max(1, static_cast<int>(config.tensor_parallel));
  const int stages = config.pipeline.depth();
  return {tensor, stages,
          static_cast<int>(zero::shard_group_size(config.zero, ranks / tensor / stages)),
          static_cast<int>(config.sequence.parallel_size), config.experts.ranks()};
}

}  // namespace

Environment::Environment(const ConfigSource& source, const Options& options,
                         BindingOptions of_binding, const Group& world)
    : ResolvedConfig(resolve_config(source, options, of_binding, world)),
      binding(std::move(of_binding)),
      mesh(world, mesh_shape(config, world.size()), group_options(config)),
      cpu_options{config.cpu.caching_allocator, config.cpu.matrix_library, config.cpu.fused_kernels,
                  thread_count(config.cpu, mesh.world()), config.activations.budget > 0},
      sequence{mesh.sequence().size() > 1 ? std::make_shared<Group>(mesh.sequence()) : nullptr,
               config.sequence.in_tensor_group, config.sequence.tiles},
      determinism(config.deterministic ? device::require_determinism() : nullptr),
      tf32(config.tf32 ? device::allow_tf32() : nullptr),
      has_client_optimizer(options.optimizer != nullptr) {
  self_test_hooks(config, mesh.world());
}

Environment::~Environment() { trim_cache(0); }

void Environment::log_lines(const std::vector<std::string>& lines) const {
  for (const std::string& line : lines) log(line);
}

void Environment::trim_cache(int64_t unused_steps) const {
  if (config.cpu.caching_allocator) torch_ext::tensor_arena().trim(unused_steps);
}

GroupOptions group_options(const Config& config) {
  return {.transport = config.transport,
          .timeout_seconds = config.timeout_seconds,
          .deterministic = config.deterministic};
}

void report_transport(const Config& config, const Mesh& mesh, at::Device where, const Log& log) {
  const Group& busiest = mesh.data_and_sequence().size() > 1 ? mesh.data_and_sequence()
                         : mesh.tensor().size() > 1          ? mesh.tensor()
                                                             : mesh.pipeline();
  // A group chooses its transport with its first tensor.
  if (!where.is_cpu()) busiest.all_reduce(at::zeros({1}, where), {"the choice of a transport"});
  const std::string_view used = busiest.transport(where);
  if (config.transport == TransportType::shared_memory && mesh.world().transport() == "mpi") {
    log("warning: deepshard.transport: the ranks cannot share memory, so MPI is used");
  } else if (config.transport == TransportType::nccl && where.is_cpu()) {
    log(fmt::format(
        "warning: deepshard.transport: NCCL needs GPUs, and the model is on the CPU, so "
        "{} is used",
        used));
  } else if (!where.is_cpu() && busiest.size() > 1 && used != "nccl" &&
             (config.transport == TransportType::nccl ||
              config.transport == TransportType::automatic)) {
    log(
        fmt::format("warning: NCCL needs a GPU for each rank, and some share one; so their tensors "
                    "pass through pinned memory and {}, which is far slower",
                    used));
  }
}

int thread_count(const CpuConfig& config, const Group& world) {
  const int share = share_of_cores(world);
  const char* asked = std::getenv("OMP_NUM_THREADS");
  if (asked != nullptr && *asked != '\0') return at::get_num_threads();
  if (config.threads) return static_cast<int>(*config.threads);
  // An application that runs alone may have lowered its thread count. Under a launcher, the count
  // says nothing about that, because MKL lowers it to 1 by itself.
  const bool is_alone = world.size() == 1 && !comm::detect_launch();
  return is_alone ? std::min(share, at::get_num_threads()) : share;
}

}  // namespace deepshard::engine

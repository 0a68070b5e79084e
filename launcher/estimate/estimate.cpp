#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/estimate/step_report.h>
#include <deepshard/launcher/prepare/requests.h>
#include <deepshard/launcher/train/lora_setup.h>
#include <deepshard/launcher/train/memory_check.h>
#include <deepshard/launcher/train/workload.h>
#include <deepshard/models/model_source.h>
#include <deepshard/models/presets.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

namespace deepshard::launcher {
namespace {

/// The table uses the manual's terms, while the JSON keys stay as scripts know them.
std::string_view label_of(std::string_view kind) {
  static const std::map<std::string_view, std::string_view> labels{
      {"program", "code and libraries"},
      {"weights", "parameters"},
      {"gathered weights", "gathered parameters"},
      {"kept inputs", "checkpointed inputs"}};
  const auto found = labels.find(kind);
  return found != labels.end() ? found->second : kind;
}

constexpr std::array<std::pair<MemoryTier, const char*>, 3> kTierNames{
    {{MemoryTier::device, "device"}, {MemoryTier::host, "host"}, {MemoryTier::disk, "disk"}}};

nlohmann::ordered_json plan_as_json(const engine::MemoryPlan& plan) {
  nlohmann::ordered_json answer;
  for (const auto& [tier, name] : kTierNames) {
    answer[name]["total"] = std::round(plan.total(tier));
    for (const auto& row : plan.rows) {
      if (row.tier == tier) answer[name][std::string(row.kind)] = std::round(row.bytes);
    }
  }
  return answer;
}

void print_bars(const engine::MemoryPlan& plan) {
  constexpr double kLongestBar = 40;
  const double most = std::ranges::max(plan.rows, {}, &engine::MemoryPlan::Row::bytes).bytes;
  for (const auto& [tier, name] : kTierNames) {
    fmt::print("\n{:<22}{:>10}\n", fmt::format("{} per rank", name),
               config::in_binary_units(plan.total(tier)));
    for (const auto& row : plan.rows) {
      if (row.tier != tier) continue;
      fmt::print("  {:<20}{:>10}  {}\n", label_of(row.kind), config::in_binary_units(row.bytes),
                 std::string(static_cast<size_t>(std::ceil(kLongestBar * row.bytes / most)), '#'));
    }
  }
}

/// Returns the memory of a host or, with --accelerator, of a GPU. Returns nullopt if there is no
/// GPU to query.
std::optional<double> available_memory(const EstimateArguments& arguments) {
  if (arguments.memory) {
    const std::optional<double> bytes = config::parse_size(*arguments.memory);
    if (!bytes || *bytes < 1e6)
      fail("--memory must be a size with its unit, such as 80GB or 64GiB");
    return bytes;
  }
  if (arguments.gpu) return engine::gpu_named(*arguments.gpu).bytes;
  if (!arguments.accelerator) return memory_limit();
  const device::Accelerator* accelerator = device::accelerator();
  if (accelerator == nullptr || accelerator->count() == 0) return std::nullopt;
  return accelerator->device_info(0).bytes;
}

models::Architecture model_to_estimate(const EstimateArguments& arguments) {
  Progress silent(ProgressStyle::silent);
  PythonProcess python(silent);
  models::ModelSource source =
      arguments.parameters
          ? models::ModelSource(models::Architecture(models::gpt2_like(*arguments.parameters)), {},
                                "")
          : models::ModelSource(locate_model(arguments.model, ModelPart::config, python),
                                models::ModelSource::Weights::random);
  set_up_lora(arguments.lora, locate_adapter(arguments.lora.adapter, python), nullptr, source);
  return source.architecture();
}

struct Verdict {
  std::optional<bool> fits;
  std::string text;
};

Verdict check_fit(const Config& config, const models::Architecture& model,
                  const engine::Deployment& deployment, std::optional<double> limit) {
  const auto on_host = [&](const Config& c, const engine::Deployment& d) {
    return std::ceil(static_cast<double>(d.ranks) / static_cast<double>(d.hosts)) *
           engine::host_bytes(c, model.shape(d.sequence), d);
  };
  const auto need = [&](const Config& c, const engine::Deployment& d) {
    return d.accelerator
               ? engine::plan_memory(c, model.shape(d.sequence), d).total(MemoryTier::device)
               : on_host(c, d);
  };
  const double bytes = need(config, deployment);
  const std::string needs = fmt::format("each {} needs {}", deployment.accelerator ? "GPU" : "host",
                                        config::in_binary_units(bytes));
  if (!limit)
    return {
        std::nullopt,
        needs + "; --memory compares that with a GPU's, and --seq-len and --micro-batch change it"};
  const std::string comparison =
      fmt::format("{}, and has {}", needs, config::in_binary_units(*limit));
  if (bytes <= *limit && deployment.accelerator)
    return {true, fmt::format("it fits if each host has {} of its own: {}",
                              config::in_binary_units(on_host(config, deployment)), comparison)};
  if (bytes <= *limit) return {true, "it fits: " + comparison};
  return {false, fmt::format("it does not fit: {}; {}", comparison,
                             suggest_a_fit(config, deployment, need, *limit))};
}

}  // namespace

int estimate(EstimateArguments arguments) {
  if (arguments.parameters && !(*arguments.parameters >= 1e6 && *arguments.parameters <= 1e15))
    fail("--parameters must be from 1e6 to 1e15");
  constexpr int64_t kUsualGpusPerHost = 8;
  const int64_t hosts = arguments.hosts.value_or(
      arguments.gpu ? (arguments.world_size - 1) / kUsualGpusPerHost + 1 : 1);
  if (hosts > arguments.world_size) fail("--hosts is {}, which is more than --world-size", hosts);
  if (arguments.gpu && arguments.world_size > kMostPredictedRanks)
    fail("--gpu predicts a run of at most {} ranks; lower --world-size", kMostPredictedRanks);
  arguments.accelerator = arguments.accelerator || arguments.gpu;
  const int64_t per_host = (arguments.world_size - 1) / hosts + 1;
  // The traffic is the same on any GPU.
  const engine::Cluster cluster{engine::gpu_named(arguments.gpu.value_or("h100")), per_host,
                                engine::network_bandwidth(arguments.network, per_host)};
  if (names_a_plugin(arguments.model))
    fail("estimate does not know a plug-in's model; give its size with --parameters");
  const models::Architecture model = model_to_estimate(arguments);
  const models::DecoderConfig& sizes = model.config();
  arguments.flags.model_width = sizes.width;
  ConfigSource written(arguments.config);
  const PreparedConfig prepared = prepare_config(written, arguments, arguments.world_size);
  for (const std::string& assignment : arguments.overrides) written.set(assignment);
  Resolution resolution = resolve(prepared.source, prepared.options);
  std::erase_if(resolution.findings, [&](const Finding& finding) {
    return arguments.accelerator &&
           finding.message.find("no effect on a CPU device") != std::string::npos;
  });
  if (!resolution.valid() || !arguments.json)
    print_findings(resolution, prepared.source.name(), arguments.verbose);
  if (!resolution.valid()) return kFailed;

  const Config& config = resolution.config;
  const engine::Deployment deployment{
      arguments.world_size, hosts, arguments.seq_len.value_or(default_text_length(sizes.positions)),
      arguments.accelerator};
  if (!arguments.parameters && deployment.sequence > sizes.positions)
    fail("--seq-len is {}, but the model has only {} positions", deployment.sequence,
         sizes.positions);
  if (!arguments.parameters) model.require_splits(config);
  const engine::ModelShape shape = model.shape(deployment.sequence);
  const engine::MemoryPlan plan = engine::plan_memory(config, shape, deployment);
  const std::vector<engine::MemoryPlan> stages = engine::plan_stages(config, shape, deployment);
  const std::optional<double> memory = available_memory(arguments);
  const Verdict verdict = check_fit(config, model, deployment, memory);
  StepReport report(config, deployment, arguments.gpu ? std::optional(cluster.gpu) : std::nullopt);
  if (sizes.experts > 0 && (arguments.gpu || arguments.suggest))
    fail("the step time of a mixture of experts depends on its routing; drop --gpu and --suggest");
  if (deployment.ranks <= kMostPredictedRanks && sizes.experts == 0)
    report.set_step(predict_step(resolution, model, deployment, cluster));
  if (arguments.suggest)
    report.set_suggestion(
        suggest_config(written, prepared, model, deployment, cluster, memory.value_or(0)));
  if (arguments.json) {
    nlohmann::ordered_json answer{{"weights", shape.total()}, {"trained_weights", shape.trained()}};
    answer.update(plan_as_json(plan));
    answer.update(report.as_json());
    for (size_t i = 0; stages.size() > 1 && i < stages.size(); ++i) {
      nlohmann::ordered_json stage = plan_as_json(stages[i]);
      stage["sent_per_update"] = report.as_json()["sent_per_update"];
      answer["stages"].push_back(stage);
    }
    answer["fits"] = verdict.fits ? nlohmann::ordered_json(*verdict.fits) : nullptr;
    answer["verdict"] = verdict.text;
    fmt::print("{}\n", answer.dump(2));
    return 0;
  }
  fmt::print(
      "{:.1f}M parameters in {} layers of width {}; ranks: {}, ZeRO stage {}, micro-batch {} of {} "
      "tokens\n",
      shape.total() / 1e6, sizes.layers(), sizes.width, deployment.ranks, config.zero.stage,
      config.batch.micro, deployment.sequence);
  if (model.lora()) fmt::print("LoRA trains {:.2f}M of those parameters\n", shape.trained() / 1e6);
  for (size_t i = 0; i < stages.size(); ++i) {
    if (stages.size() > 1) fmt::print("\npipeline stage {}\n", i);
    print_bars(stages[i]);
  }
  fmt::print("\nmemory of each host: {}\n{}",
             config::in_binary_units(static_cast<double>(per_host) *
                                     engine::host_bytes(config, shape, deployment)),
             report.describe_step());
  if (config.activations.budget > 0)
    fmt::print(
        "note: this is with every region recomputed. A run fills deepshard.memory_budget, and "
        "measures whether it can be met\n");
  fmt::print("verdict: {}\n{}", verdict.text, report.describe_suggestion());
  return 0;
}

}  // namespace deepshard::launcher

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/launcher/job.h>
#include <deepshard/models/model_source.h>

namespace deepshard::launcher {
namespace {

namespace fs = std::filesystem;

Options engine_options(const TrainArguments& arguments, ConfigSource& source, const Group& world,
                       Progress& progress) {
  Options options{
      .world = world,
      .auto_values = {{"scheduler.params.total_num_steps", std::to_string(arguments.steps)},
                      {"scheduler.params.warmup_num_steps", "1"}},
      .default_optimizer = R"({"type": "AdamW"})",
      .log = [&progress](const std::string& line) { progress.say(line); }};
  // Configs written for Hugging Face's Trainer leave the batch sizes and the peak rate to it.
  const Resolution given =
      resolve(source, {.world_size = world.size(), .default_optimizer = options.default_optimizer});
  options.auto_values["scheduler.params.warmup_max_lr"] =
      fmt::format("{}", given.config.optimizer.lr);
  if (given.valid() && given.config.batch.micro == 0) {
    source.set("train_micro_batch_size_per_gpu=auto");
    options.auto_values["train_micro_batch_size_per_gpu"] = "8";
  }
  return options;
}

double resident_share(const ConfigSource& source, const Group& world) {
  const Config config = resolve(source, {.world_size = world.size()}).config;
  if (config.zero.stage < 3)
    return 1.0 / static_cast<double>(std::max<int64_t>(1, config.tensor_parallel));
  return config.zero.offload_param.device == OffloadDevice::nvme ? 0 : 1.0 / world.size();
}

std::unique_ptr<Dataset> open_data(const TrainArguments& arguments,
                                   const models::ModelSource& model) {
  if (model.has_tokenizer() && !arguments.byte_tokens) {
    fail(
        "{} has tokenizer files, which are not supported, and its weights would not understand raw "
        "bytes; pass --byte-tokens to train on bytes anyway",
        arguments.model);
  }
  const int64_t positions = model.config().n_positions;
  const int64_t length = arguments.seq_len.value_or(positions);
  if (length > positions)
    fail("--seq-len is {}, but the model has only {} positions", length, positions);
  return std::make_unique<Dataset>(arguments.data, length, arguments.eval_fraction,
                                   model.config().vocab_size);
}

void refuse_overwriting_inputs(const TrainArguments& arguments, const std::string& output) {
  std::vector<fs::path> inputs{arguments.config, arguments.data};
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(arguments.model, absent)) {
    const fs::path& file = entry.path();
    if (file.extension() == ".safetensors" || file.filename() == "config.json" ||
        file.stem().extension() == ".index") {
      inputs.push_back(file);
    }
  }
  for (const fs::path& input : inputs) {
    if (fs::equivalent(input, output, absent)) {
      fail("--metrics would overwrite the input {}; name another file", input.string());
    }
  }
}

std::string describe_recompute(const ActivationConfig& config, int64_t layers) {
  if (!config.enabled) return "";
  const int64_t regions = config.regions > 0 ? std::min(config.regions, layers) : layers;
  return fmt::format(", recomputed in {} regions", regions);
}

void announce(const Job& job, const TrainArguments& arguments, bool pretrained, int64_t layers,
              Progress& progress) {
  const Config& config = job.engine->config();
  const Mesh& mesh = job.engine->mesh();
  const Group& ranks = mesh.world();
  const bool split = mesh.tensor().size() > 1;
  int64_t weights = 0;
  for (const at::Tensor& weight : job.model->parameters()) weights += weight.numel();
  progress.say(fmt::format("model: {}, {:.1f}M {} weights{} in {}{}", arguments.model,
                           static_cast<double>(weights) / 1e6, pretrained ? "loaded" : "random",
                           split ? " per rank" : "",
                           config.precision.bf16   ? "bf16"
                           : config.precision.fp16 ? "fp16"
                                                   : "fp32",
                           describe_recompute(config.activations, layers)));
  progress.say(fmt::format("data: {}, {} samples of {} bytes, and {} held out", arguments.data,
                           job.data->training_samples(), job.data->length(),
                           job.data->held_out_samples()));
  progress.say(
      fmt::format("ranks: {} ({}), threads per rank: {}, ZeRO stage {}{}", ranks.size(),
                  ranks.transport(), at::get_num_threads(), config.zero.stage,
                  split ? fmt::format(", tensor groups of {}", mesh.tensor().size()) : ""));
  progress.say(fmt::format("batch: {} = micro-batch {} x accumulation {} x data-parallel ranks {}",
                           config.batch.global, config.batch.micro, config.batch.accumulation,
                           mesh.data().size()));
}

}  // namespace

Job set_up(const TrainArguments& arguments, const Group& world, Progress& progress) {
  Job job;
  std::optional<ConfigSource> config;
  std::optional<models::ModelSource> model;
  Options options;
  comm::fail_together(world, [&] {
    config.emplace(arguments.config);
    for (const std::string& assignment : arguments.overrides) config->set(assignment);
    options = engine_options(arguments, *config, world, progress);
    job.data = open_data(arguments, model.emplace(arguments.model, resident_share(*config, world)));
    if (arguments.metrics) refuse_overwriting_inputs(arguments, *arguments.metrics);
  });
  comm::require_same(
      world,
      fmt::format("--steps {}\n--verify {}\n--seq-len {}\n--seed {}\n--no-shuffle {}\n{} + {} "
                  "samples of data\n",
                  arguments.steps, arguments.verify, job.data->length(), arguments.seed,
                  arguments.no_shuffle, job.data->training_samples(), job.data->held_out_samples()),
      "the job");

  // NOLINTBEGIN(bugprone-unchecked-optional-access): fail_together has filled them, or thrown
  const bool pretrained = model->has_weights();
  const int64_t layers = model->config().n_layer;
  at::manual_seed(arguments.seed);
  job.engine = std::make_unique<Engine>(
      [&](const Mesh& mesh) { return job.model = std::move(*model).build(mesh.tensor()); }, *config,
      options);
  // NOLINTEND(bugprone-unchecked-optional-access)
  job.model->set_recompute(job.engine->config().activations.enabled);
  // Each data-parallel rank drops out other elements. The generator reads only the seed's low 32
  // bits.
  at::manual_seed(arguments.seed + uint64_t{0x9E3779B9} * (job.engine->mesh().data().rank() + 1));

  comm::fail_together(world, [&] {
    job.data->require_samples(job.engine->config().batch.global);
    if (arguments.metrics && world.rank() == 0) job.metrics.emplace(*arguments.metrics);
  });
  announce(job, arguments, pretrained, layers, progress);
  return job;
}

}  // namespace deepshard::launcher

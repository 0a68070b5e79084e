// Trains a small GPT for 20,000 steps of random lengths, with checkpoints and monitors, and prints
// rank 0's memory as it goes.
#include <ATen/ops/randint.h>
#include <deepshard/deepshard.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/presets.h>
#include <fmt/format.h>

#include <fstream>
#include <random>

namespace {

double resident_mib() {
  std::ifstream status("/proc/self/status");
  double kib = 0;
  for (std::string word; status >> word && !(word == "VmRSS:" && status >> kib);) {
  }
  return kib / 1024;
}

void train(const std::string& folder) {
  constexpr int64_t kSteps = 20'000;
  constexpr int64_t kLongest = 96;
  auto config = deepshard::ConfigSource::from_text(
      R"({"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1,
      "optimizer": {"type": "AdamW"}, "activation_checkpointing": {}, "tensorboard": {"enabled": true},
      "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}})");
  config.set("tensorboard.output_path=" + folder);
  auto described = deepshard::models::gpt2_json({2, 64, 4, kLongest, 256, 0.1});
  described["attn_pdrop"] = 0;
  const auto model = deepshard::models::Architecture(described).make({});
  model->set_recompute(true);
  deepshard::Engine engine(model, config);
  const int rank = engine.mesh().world().rank();
  std::mt19937 random(rank);
  double peak = 0;
  if (rank == 0) fmt::print("| Steps | Highest MiB among them |\n|---|---|\n");
  for (int64_t step = 1; step <= kSteps; ++step) {
    const at::Tensor tokens =
        at::randint(256, {2, 1 + static_cast<int64_t>(random() % kLongest)}, at::kLong);
    engine.backward(
        engine.forward(&deepshard::models::LanguageModel::loss, model, tokens, tokens.roll(-1, 1)));
    engine.step();
    if (step % 250 == 0) engine.save(folder + "/run", {.keep = 2});
    peak = std::max(peak, resident_mib());
    if (step % (kSteps / 10) == 0 && rank == 0)
      fmt::print("| to {} | {:.1f} |\n", step, std::exchange(peak, 0));
  }
  engine.wait_for_save();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw deepshard::Error("name an empty folder for the saves");
    train(argv[1]);
    return 0;
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "%s\n", fault.what());
    return 1;
  }
}

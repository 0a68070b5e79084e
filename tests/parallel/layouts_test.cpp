// Draws combinations of all kinds of parallelism, and holds each to the run of one process.
#include <deepshard/tests/models/family_run.h>
#include <deepshard/tests/support/shared_scratch.h>

#include <random>

namespace deepshard::testing {
namespace {

using families::StepPlan;
using families::Trained;

class LayoutDraw {
 public:
  explicit LayoutDraw(int seed) : random_(seed * 10 + world().size()) {}

  template <class Value>
  Value one_of(const std::vector<Value>& values) {
    return values[random_() % values.size()];
  }
  bool flip() { return random_() % 2 == 0; }

  /// The small models have two key heads, so at most two ranks split their layers.
  Settings layout(bool has_experts) {
    int left = world().size();
    const int tensor = left % 2 == 0 && random_() % 3 == 0 ? 2 : 1;
    left /= tensor;
    const int stages = random_() % 3 == 0 ? divisor_of(left) : 1;
    left /= stages;
    const int stage = static_cast<int>(random_() % 4);
    Settings settings = in_stages(stages) + families::in_sequence_groups(divisor_of(left));
    if (has_experts) settings = settings + families::in_expert_groups(divisor_of(left));
    settings.push_back("tensor_parallel.autotp_size=" + std::to_string(tensor));
    settings.push_back("zero_optimization.stage=" + std::to_string(stage));
    settings.push_back("zero_optimization.reduce_bucket_size=" +
                       one_of<std::string>({"700", "1e6"}));
    const std::vector<Settings> memory{
        {},
        {"deepshard.sequence_tiles=3"},
        {"activation_checkpointing={}"},
        {"activation_checkpointing={}", "deepshard.selective_recompute=true"},
        {"activation_checkpointing.cpu_checkpointing=true"},
        {"activation_checkpointing.partition_activations=true"}};
    if (stage > 0 && left == 4 && random_() % 3 == 0)
      settings.emplace_back("zero_optimization.zero_hpz_partition_size=2");
    if (stage > 0 && random_() % 4 == 0)
      settings.emplace_back("zero_optimization.offload_optimizer.device=cpu");
    return settings + one_of(memory);
  }

 private:
  int divisor_of(int number) {
    std::vector<int> divisors{number};  // which is drawn twice as often
    for (int divisor = 1; divisor <= number; ++divisor) {
      if (number % divisor == 0) divisors.push_back(divisor);
    }
    return one_of(divisors);
  }

  std::mt19937 random_;
};

Trained alone(const std::string& family, const Settings& settings) {
  Options options = quiet();
  options.world = Group();
  return {family, false, settings + Settings{"zero_optimization.stage=0"}, options};
}

/// Takes two steps in one layout, and two in another that resumes from it.
void expect_the_run_of_one_process(int seed, const std::string& family, const Settings& common,
                                   double tolerance) {
  LayoutDraw draw(seed);
  const bool has_experts = family == "mixtral" || family == "qwen3_moe";
  const Settings settings =
      has_experts ? common + Settings{"deepshard.router_aux_loss_coef=0.3"} : common;
  const SharedScratch scratch;
  Trained whole = alone(family, settings);
  const auto start = whole.model->named_parameters();
  std::vector<at::Tensor> first;
  for (const at::Tensor& weight : start.values()) first.push_back(weight.detach().clone());

  std::string layouts = family;
  for (int64_t step = 0; step < 4;) {
    const Settings layout = draw.layout(has_experts);
    SCOPED_TRACE(layouts += " " + Json(layout).dump());
    Trained split(family, false, settings + layout);
    if (step > 0) split.engine.load(scratch / "run");
    for (const bool verified : {step == 0, false}) {
      const StepPlan plan{draw.flip(), 9, draw.flip() ? 1 : 2, verified};
      SCOPED_TRACE(fmt::format("step {}: packs {}, {} micro-batches, verified {}", step, plan.packs,
                               plan.micro_batches, verified));
      const Update expected = whole.step(step, {.examples = 9});
      Update update{};
      ASSERT_NO_THROW(update = split.step(step++, plan));
      EXPECT_NEAR(update.loss, expected.loss, tolerance * expected.loss);
      EXPECT_NEAR(update.grad_norm, expected.grad_norm, 3 * tolerance * expected.grad_norm);
      EXPECT_NEAR(update.aux_loss.value_or(0), expected.aux_loss.value_or(0), tolerance);
      if (!split.engine.config().precision.bf16) {
        EXPECT_EQ(update.expert_load, expected.expert_load);
      }
    }
    split.engine.save(scratch / "run");
    split.engine.wait_for_save();
  }

  Trained joined = alone(family, settings);
  joined.engine.load(scratch / "run");
  std::vector<at::Tensor> ours;
  std::vector<at::Tensor> theirs;
  for (size_t i = 0; i < first.size(); ++i) {
    ours.push_back(joined.model->parameters()[i].sub(first[i]).flatten());
    theirs.push_back(start[i]->sub(first[i]).flatten());
    if (!whole.engine.config().precision.bf16) {
      EXPECT_TRUE(close(ours.back(), theirs.back(), 30 * tolerance)) << start[i].key() << layouts;
    }
  }
  EXPECT_TRUE(close(at::cat(ours), at::cat(theirs), 10 * tolerance)) << layouts;
}

/// Under SGD, the weights' changes are sums of the gradients.
Settings with_sgd() {
  return {R"(optimizer={"type": "SGD", "params": {"lr": 0.05, "momentum": 0.5}})"};
}

/// `--gtest_random_seed` draws other cases.
int seed_of(int number) { return 100 * GTEST_FLAG_GET(random_seed) + number; }

TEST(RanksLayouts, DenseModelsEqualOneProcess) {
  for (int number = 0; const char* family : {"llama", "gemma2", "olmo2", "phi3", "gpt2", "qwen3"})
    expect_the_run_of_one_process(seed_of(number++), family, with_sgd(), 2e-5);
}

TEST(RanksLayouts, MixturesOfExpertsEqualOneProcess) {
  for (int number = 10; number < 16; ++number)
    expect_the_run_of_one_process(seed_of(number), number % 2 == 0 ? "mixtral" : "qwen3_moe",
                                  with_sgd(), 2e-5);
}

TEST(RanksLayouts, MuonEqualsOneProcess) {
  const Settings muon{
      R"(optimizer={"type": "Muon", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}})"};
  for (int number = 20; const char* family : {"mixtral", "phi3", "qwen3_moe", "gpt2"})
    expect_the_run_of_one_process(seed_of(number++), family, muon, 1e-4);
}

TEST(RanksLayouts, Bf16StaysNearOneProcess) {
  for (int number = 30; const char* family : {"llama", "mixtral"})
    expect_the_run_of_one_process(seed_of(number++), family,
                                  with_sgd() + Settings{"bf16.enabled=true"}, 3e-2);
}

}  // namespace
}  // namespace deepshard::testing

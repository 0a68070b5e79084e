#include <deepshard/tests/sim/sim.h>
#include <deepshard/tests/support/ranks.h>
#include <gtest/gtest.h>

namespace deepshard::testing {
namespace {

std::string chosen_transport = "shared_memory";  // NOLINT(bugprone-throwing-static-initialization)

bool simulated = false;

class RaceReporter final : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    const std::vector<std::string> faults = sim::take_faults();
    EXPECT_TRUE(faults.empty()) << faults.size() << " faults, the first: " << faults.front();
  }
};

}  // namespace

at::Device test_device() { return simulated ? sim::device() : at::kCPU; }

const std::string& transport_name() { return chosen_transport; }

const Group& world() {
  static const Group group = Group::world();
  return group;
}

Group new_group(double timeout_seconds) {
  const bool mpi = transport_name() == "mpi";
  return world().split(0,
                       {mpi ? TransportType::mpi : TransportType::shared_memory, timeout_seconds});
}

Settings operator+(Settings first, const Settings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

ConfigSource config_with(const Settings& settings) {
  ConfigSource source = ConfigSource::from_text(R"({
    "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 1}}, "deepshard": {"timeout_seconds": 120}})");
  source.set("deepshard.transport=" + transport_name());
  for (const std::string& setting : settings) source.set(setting);
  return source;
}

Settings stage_three() {
  return {"zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=8"};
}

bool gathers_in_lockstep() {
  return world().size() > 1 && (transport_name() == "mpi" || simulated);
}

void for_each_stage(const std::function<void(const Settings&)>& test, bool ranks_diverge) {
  for (int stage = 0; stage <= (ranks_diverge && gathers_in_lockstep() ? 2 : 3); ++stage) {
    const std::string setting = "zero_optimization.stage=" + std::to_string(stage);
    SCOPED_TRACE(setting);
    test(stage == 3 ? stage_three() : Settings{setting});
  }
}

Options quiet(std::string* log) {
  return {.world = world(), .log = [log](const std::string& line) {
            if (log != nullptr) *log += line + "\n";
          }};
}

}  // namespace deepshard::testing

int main(int argc, char** argv) {
  using namespace deepshard::testing;
  ::testing::InitGoogleTest(&argc, argv);
  for (const std::string_view word : std::span(argv, argc).subspan(1)) {
    if (word.starts_with("--transport=")) chosen_transport = word.substr(word.find('=') + 1);
    if (word == "--device=sim") simulated = true;
  }
  if (simulated) {
    sim::install();
    ::testing::UnitTest::GetInstance()->listeners().Append(new RaceReporter);
  }
  const int status = RUN_ALL_TESTS();
  return ::testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : status;
}

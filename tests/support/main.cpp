#include <ATen/Context.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/tests/sim/sim.h>
#include <deepshard/tests/support/host_mpi.h>
#include <deepshard/tests/support/ranks.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <sstream>

namespace deepshard::testing {
namespace {

std::string chosen_transport = "auto";  // NOLINT(bugprone-throwing-static-initialization)

at::Device chosen_device = at::kCPU;  // NOLINT(bugprone-throwing-static-initialization)
bool shared_card = false;
bool deterministic_mode = false;
std::vector<int64_t> claimed_hosts;

/// NCCL refuses two ranks on one GPU only if it takes them for ranks of one host. It then connects
/// them through sockets.
void pretend_to_be_another_host_to_nccl() {
  setenv("NCCL_HOSTID", fmt::format("deepshard-test-{}", getpid()).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_MNNVL_ENABLE", "0", 1);
  setenv("NCCL_NVLS_ENABLE", "0", 1);
}

class RaceReporter final : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    const std::vector<std::string> faults = sim::take_faults();
    EXPECT_TRUE(faults.empty()) << faults.size() << " faults, the first: " << faults.front();
  }
};

}  // namespace

at::Device test_device() { return chosen_device; }

bool is_simulated() { return chosen_device == sim::device(); }

const std::vector<int64_t>& rank_hosts() {
  claimed_hosts.resize(world().size());
  return claimed_hosts;
}

std::string expected_transport(bool on_device) {
  if (world().size() == 1) return "single_process";
  if (on_device && !chosen_device.is_cpu() && chosen_transport == "auto" && !shared_card)
    return "nccl";
  if (chosen_transport == "mpi") return "mpi";
  return std::ranges::max(rank_hosts()) > 0 ? "hierarchical" : "shared_memory";
}

const std::string& transport_name() { return chosen_transport; }

const Group& world() {
  static const Group group = Group::world(lent_communicator());
  return group;
}

Group new_group(double timeout_seconds) {
  const bool mpi = transport_name() == "mpi";
  return world().split(0, {.transport = mpi ? TransportType::mpi : TransportType::automatic,
                           .timeout_seconds = timeout_seconds,
                           .deterministic = deterministic_mode});
}

bool sums_in_rank_order() { return deterministic_mode || expected_transport(true) != "nccl"; }

Settings operator+(Settings first, const Settings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

ConfigSource config_with(const Settings& settings) {
  ConfigSource source = ConfigSource::from_text(R"({
    "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 1}}, "deepshard": {"timeout_seconds": 120}})");
  source.set("deepshard.transport=" + transport_name());
  if (deterministic_mode) source.set("deterministic_mode=true");
  for (const std::string& setting : settings) source.set(setting);
  return source;
}

Settings stage_three() {
  return {"zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=8"};
}

bool gathers_in_lockstep() {
  return world().size() > 1 && (expected_transport() != "shared_memory" || !chosen_device.is_cpu());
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
  std::string where;
  std::string host_mpi;
  bool nccl_on_any_cards = false;
  for (const std::string_view word : std::span(argv, argc).subspan(1)) {
    const std::string value(word.substr(word.find('=') + 1));
    if (word.starts_with("--transport=")) chosen_transport = value;
    if (word.starts_with("--device=")) where = value;
    if (word.starts_with("--host-mpi=")) host_mpi = value;
    if (word == "--deterministic") deterministic_mode = true;
    if (word == "--shared-gpu") shared_card = true;
    if (word == "--nccl-on-any-gpus") nccl_on_any_cards = true;
    if (!word.starts_with("--hosts=")) continue;
    std::istringstream list(value);
    for (std::string host; std::getline(list, host, ',');) claimed_hosts.push_back(std::stoi(host));
    setenv("DEEPSHARD_HOST", std::to_string(rank_hosts()[world().rank()]).c_str(), 1);
  }
  if (where == "sim") {
    sim::install(shared_card);
    chosen_device = sim::device();
    ::testing::UnitTest::GetInstance()->listeners().Append(new RaceReporter);
  } else if (where == "cuda") {
    if (deepshard::device::accelerator() == nullptr ||
        deepshard::device::accelerator()->count() == 0) {
      constexpr int kSkipped = 77;
      return kSkipped;
    }
    chosen_device = deepshard::local_device();
    shared_card = deepshard::device::accelerator()->count() < world().size();
    at::globalContext().setAllowTF32CuDNN(false);  // or convolutions would not round as the CPU's
  }
  if (shared_card && nccl_on_any_cards) {
    pretend_to_be_another_host_to_nccl();
    shared_card = false;
  }
  const auto tests = [] {
    const int status = RUN_ALL_TESTS();
    return ::testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : status;
  };
  return host_mpi.empty() ? tests() : run_as_guest(host_mpi, tests);
}

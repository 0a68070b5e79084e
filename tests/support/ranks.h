#pragma once

#include <deepshard/deepshard.h>

#include <string>
#include <vector>

// Tests in suites named Ranks* run alone, and on 2, 3 and 4 ranks with each transport.
namespace deepshard::testing {

/// The CPU, or as --device=sim or --device=cuda says. Suites named Sim* need the former, and those
/// named Accelerator* either.
at::Device test_device();
bool is_simulated();

/// All ranks of this run.
const Group& world();

/// A new group of all ranks, on this run's transport.
Group new_group(double timeout_seconds = 120);

/// Whether sums on the test device run in rank order. Through NCCL they do only with
/// --deterministic, which also sets deterministic_mode in each config.
bool sums_in_rank_order();

/// Overrides, each "dotted.key=JSON".
using Settings = std::vector<std::string>;

Settings operator+(Settings first, const Settings& second);

/// SGD at a learning rate of 1 without clipping, so that a step subtracts the gradient; then
/// `settings`.
ConfigSource config_with(const Settings& settings);

/// Stage 3, with all but the smallest parameters sharded.
Settings stage_three();

/// Whether stage 3 gathers by messages in this run, and so needs all ranks to use the same
/// parameters.
bool gathers_in_lockstep();

/// Runs `test` with the settings of each stage. With `ranks_diverge`, not those that would refuse
/// it.
void for_each_stage(const std::function<void(const Settings&)>& test, bool ranks_diverge = false);

/// Logs nothing, or into `log`.
Options quiet(std::string* log = nullptr);

/// What --transport says: by default, "auto".
const std::string& transport_name();
/// What the ranks should then use for the CPU's tensors, and for those of the test device.
std::string expected_transport(bool on_device = false);
/// The hosts that --hosts=0,1,0 makes the ranks claim, by rank. By default, one.
const std::vector<int64_t>& rank_hosts();

}  // namespace deepshard::testing

#pragma once

#include <deepshard/config_schemas/config.h>

#include <optional>

namespace deepshard::config {

/// The batch sizes that a config states. The others are derived from them.
struct GivenBatchSizes {
  std::optional<int64_t> global;
  std::optional<int64_t> micro;
  std::optional<int64_t> accumulation;
};

/// Derives the missing sizes from global = micro x accumulation x ranks. Throws Error if that
/// cannot hold.
BatchSizes derive_batch_sizes(const GivenBatchSizes& given, int64_t ranks);

/// Describes in words which numbers of ranks the sizes allow. Each data-parallel rank is `group`
/// processes.
std::string describe_fitting_ranks(const GivenBatchSizes& given, int64_t group);

}  // namespace deepshard::config

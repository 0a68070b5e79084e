#pragma once

#include <deepshard/config_schemas/config.h>

#include <optional>

namespace deepshard::config {

struct GivenBatchSizes {
  std::optional<int64_t> global;
  std::optional<int64_t> micro;
  std::optional<int64_t> accumulation;
};

/// Completes global = micro x accumulation x ranks. Throws Error if that cannot hold.
BatchSizes derive_batch_sizes(const GivenBatchSizes& given, int64_t ranks);

}  // namespace deepshard::config

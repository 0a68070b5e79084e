#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/zero/params/bucket.h>
#include <deepshard/zero/params/param_list.h>

namespace deepshard::zero {

struct PlanOptions {
  bool shards;   ///< each rank updates only its chunks
  bool gathers;  ///< large parameters are gathered only while they are used
  int64_t bucket_limit;
};

/// Says where each parameter goes. The buckets have no memory yet.
struct BucketPlan {
  std::vector<Param> params;
  std::vector<Bucket> buckets;
};

BucketPlan plan_buckets(const std::vector<NamedTensor>& entries, const ZeroConfig& config,
                        const Mesh& mesh, const PlanOptions& options);

}  // namespace deepshard::zero

#pragma once

#include <deepshard/model_view/shard_spec.h>
#include <deepshard/parallel/expert/router.h>
#include <deepshard/python/csrc/interpreter.h>

#include <map>

namespace deepshard::python {

/// What the engine needs to know of a Python module whose parameters are stacks of experts.
struct Experts {
  std::shared_ptr<parallel::Router> router;
  std::map<std::string, ShardSpec> shards{};  ///< by the parameters' names
};

/// Returns null for a module without experts. It needs the GIL.
Experts* experts_of(py::handle module);

}  // namespace deepshard::python

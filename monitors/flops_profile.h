#pragma once

#include <deepshard/common/trace.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/torch_ext/flop_counter.h>

#include <unordered_map>

namespace deepshard::monitors {

/// Counts this rank's FLOPs by module while it exists. LibTorch does not say which module is
/// running, so a matmul counts for the module whose parameter it uses. A matmul without a
/// parameter, as in attention, counts for the parent of the previous module.
class FlopsProfile {
 public:
  explicit FlopsProfile(const ModelView& model);

  std::vector<std::string> report(const FlopsProfilerConfig& config, int64_t step) const;

 private:
  struct Node {
    std::string name;
    size_t parent;
    int64_t depth;
    double params = 0;
    double flops = 0;  // in forward
  };
  struct Pass {
    double flops = 0;
    double seconds = 0;
  };

  void on_input(const at::Tensor& input);
  void on_flops(double flops);
  void on_span(const TraceEvent& event);

  std::vector<Node> nodes_;                         // each after its parent
  std::unordered_map<const void*, size_t> owners_;  // by storage
  size_t current_ = 0;
  bool has_param_ = false;
  Pass forward_;
  Pass backward_;
  double update_seconds_ = 0;
  TraceListener listener_;
  torch_ext::FlopCounter counter_;
};

}  // namespace deepshard::monitors

#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/parallel/pipeline/layer_list.h>
#include <deepshard/parallel/pipeline/schedule.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::pipeline {

/// This rank's layers.
class Stage {
 public:
  /// Collective. Builds them under `builder`, which may be null, and registers them with
  /// `pipeline`.
  Stage(Pipeline& pipeline, const Config& config, const Mesh& mesh, const GroupOptions& options,
        torch_ext::DispatchMode* builder);

  int index() const { return index_; }
  int count() const { return static_cast<int>(starts_.size()) - 1; }
  bool is_last() const { return index_ + 1 == count(); }
  /// Where the program has moved the pipeline.
  std::optional<at::Device> device() const { return layer_list_.device(); }
  /// Such as "wte to h.5".
  std::string layers_of(int stage) const;
  /// The modules that several layers of the whole list use, and how many.
  std::map<std::string, int> repeated() const;

  /// Of all stages.
  const std::vector<Link>& links() const { return links_; }
  /// Those that travel along it, after the flow if its stages are neighbours.
  std::vector<size_t> skips_along(Link link) const;

  /// Those of its modules that other stages have too, by name, with the ranks that have them.
  const std::map<std::string, Group>& ties() const { return ties_; }
  /// Their buffers, which nothing would keep equal if they changed.
  const std::map<std::string, at::Tensor>& tied_buffers() const { return tied_buffers_; }

  /// A layer's draws depend only on `seed` and its place in the chain.
  LayerIO run(LayerIO carry, const std::optional<Values>& targets, uint64_t seed, at::Device where,
              bool recompute) const;

 private:
  int stage_of(size_t layer) const;
  Link link_of(const LayerList::Skip& skip) const {
    return {stage_of(skip.stasher), stage_of(skip.popper)};
  }
  void build(Pipeline& pipeline, uint64_t seed);
  void tie(const Group& stages, const GroupOptions& options);
  void list_tied_buffers();
  LayerIO run_layers(size_t begin, size_t end, Values flow, std::map<size_t, at::Tensor> skips,
                     const std::optional<Values>& targets, uint64_t seed, at::Device where) const;

  LayerList layer_list_;
  int index_;
  std::vector<size_t> starts_{0};  // by stage, and then the end
  size_t region_length_ = 1;
  std::vector<Link> links_;
  std::map<size_t, std::shared_ptr<torch::nn::Module>> modules_;  // by origin
  std::map<std::string, Group> ties_;
  std::map<std::string, at::Tensor> tied_buffers_;
};

/// Collective over `stages`. A group of those that are `members`; for the others, of themselves.
Group group_of(const Group& stages, bool member, const GroupOptions& options);

}  // namespace deepshard::pipeline

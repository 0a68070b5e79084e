#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/parallel/pipeline/layer_list.h>
#include <deepshard/parallel/pipeline/schedule.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::pipeline {

/// Builds and runs the layers of this rank's pipeline stage.
class Stage {
 public:
  /// Collective. Builds the layers under the dispatch mode `builder`, which may be null, and
  /// registers them with `pipeline`.
  Stage(Pipeline& pipeline, const Config& config, const Mesh& mesh, const GroupOptions& options,
        torch_ext::DispatchMode* builder);

  int index() const { return index_; }
  int count() const { return static_cast<int>(starts_.size()) - 1; }
  bool is_last() const { return index_ + 1 == count(); }
  /// Returns the device that the application has moved the pipeline to, if any.
  std::optional<at::Device> device() const { return layer_list_.device(); }
  /// Describes a stage's layers, such as "wte to h.5".
  std::string layers_of(int stage) const;
  /// Returns the names of the modules that several of the pipeline's layers use, and their use
  /// counts.
  std::map<std::string, int> repeated() const;

  /// Returns every pair of stages that communicate, in the whole pipeline.
  const std::vector<StagePair>& links() const { return links_; }
  /// Returns the skip connections that use `link`. If its stages are neighbours, they follow
  /// `LayerIO::flow` in a message.
  std::vector<size_t> skips_along(StagePair link) const;

  /// Returns the names of this stage's modules that other stages have too, each with the ranks that
  /// have it.
  const std::map<std::string, Group>& ties() const { return ties_; }
  /// Returns the buffers of the tied modules. Nothing would keep them equal if they changed.
  const std::map<std::string, at::Tensor>& tied_buffers() const { return tied_buffers_; }

  /// Runs the stage's layers. A layer's random numbers depend only on `seed` and its index in the
  /// pipeline.
  LayerIO run(LayerIO io, const std::optional<Values>& targets, uint64_t seed, at::Device where,
              bool recompute) const;

 private:
  int stage_of(size_t layer) const;
  StagePair link_of(const LayerList::Skip& skip) const {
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
  std::vector<StagePair> links_;
  std::map<size_t, std::shared_ptr<torch::nn::Module>> modules_;  // by origin
  std::map<std::string, Group> ties_;
  std::map<std::string, at::Tensor> tied_buffers_;
};

/// Collective over `stages`. Returns the group of the ranks that pass `member` as true. Every other
/// rank gets a group of itself alone.
Group group_of(const Group& stages, bool member, const GroupOptions& options);

}  // namespace deepshard::pipeline

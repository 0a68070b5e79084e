#include <deepshard/common/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/params/param_list.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace deepshard::zero {
namespace {

class Collector {
 public:
  Collector(const PrecisionConfig& precision, const Mesh& mesh)
      : precision_(precision), mesh_(mesh) {}

  void visit(const ModelView::Module& module) {
    const MeshAxis axis = module.router ? MeshAxis::expert : MeshAxis::tensor;
    if (module.shard_group != nullptr && *module.shard_group != mesh_[axis]) {
      fail(
          "{}{}{} is split over other ranks than the engine's {} group; build it in a factory, "
          "with {}",
          module.path, module.path.empty() ? "" : ".", module.type, name_of(axis),
          module.router ? "the mesh" : "mesh.tensor()");
    }
    const auto entry = [axis](const ModelView::Tensor& source, at::ScalarType type) {
      if (source.shard == nullptr) return NamedTensor{{source.name}, source.tensor, type};
      return NamedTensor{{source.name}, source.tensor, type, {axis}, *source.shard};
    };
    for (const ModelView::Tensor& param : module.parameters)
      add(found_.params,
          entry(param, precision::param_type(precision_, module, param.tensor, param.name)));
    for (const ModelView::Tensor& buffer : module.buffers)
      add(found_.buffers, entry(buffer, buffer.tensor.scalar_type()));
  }

  ParamList take() { return std::move(found_); }

 private:
  void add(std::vector<NamedTensor>& list, NamedTensor entry) {
    const auto [place, added] =
        places_.try_emplace(torch_ext::tensor_id(entry.tensor), &list, list.size());
    if (added) {
      list.push_back(std::move(entry));
    } else {
      NamedTensor& known = (*place->second.first)[place->second.second];
      known.names.push_back(entry.name());
      if (precision::is_kept_in_fp32(precision_, entry.name())) known.type = entry.type;
      if (!entry.placement.is_sharded()) return;
      known.placement = entry.placement;
      known.shard = entry.shard;
    }
  }

  const PrecisionConfig& precision_;
  const Mesh& mesh_;
  ParamList found_;
  std::unordered_map<const void*, std::pair<std::vector<NamedTensor>*, size_t>> places_;
};

/// Returns why the tensor cannot be trained, or an empty string if it can.
std::string obstacle_to_training(const at::Tensor& t, at::Device device) {
  if (!t.is_floating_point() || t.element_size() < 2 || !torch_ext::has_plain_storage(t)) {
    return "is sparse, complex or 8-bit, which is not supported; freeze it";
  }
  if (!t.is_leaf())
    return "is computed from another tensor; register a leaf, and compute it in forward";
  if (t.device() == device) return "";
  return fmt::format("is on {}, and others on {}; move the model to one device", t.device().str(),
                     device.str());
}

/// Returns the tensors that share memory with another. Giving each its own place in a bucket would
/// untie them, so an overlap is an error if either tensor is trained.
std::unordered_set<const void*> find_overlaps(const ParamList& param_list) {
  // An address is an offset into a storage that has no memory now, or else it is absolute.
  using Address = std::pair<const void*, uintptr_t>;
  struct Extent {
    Address begin;
    Address end;
    const NamedTensor* owner;
  };
  std::vector<Extent> extents;
  for (const auto* list : {&param_list.params, &param_list.buffers}) {
    for (const NamedTensor& entry : *list) {
      const at::Tensor& t = entry.tensor;
      if (!torch_ext::has_plain_storage(t) || t.numel() == 0) continue;
      int64_t span = 1;
      for (int64_t d = 0; d < t.dim(); ++d) span += (t.size(d) - 1) * t.stride(d);
      const Address begin =
          torch_ext::is_freed(t)
              ? Address(torch_ext::storage_id(t), t.storage_offset() * t.element_size())
              : Address(nullptr, reinterpret_cast<uintptr_t>(t.const_data_ptr()));
      extents.push_back({begin, {begin.first, begin.second + span * t.element_size()}, &entry});
    }
  }
  std::ranges::stable_sort(extents, {}, &Extent::begin);
  std::unordered_set<const void*> overlapping;
  for (size_t i = 0; i < extents.size(); ++i) {
    for (size_t j = i + 1; j < extents.size() && extents[j].begin < extents[i].end; ++j) {
      const NamedTensor& a = *extents[i].owner;
      const NamedTensor& b = *extents[j].owner;
      if (a.tensor.requires_grad() || b.tensor.requires_grad()) {
        fail(
            "{} and {} are different tensors in the same memory; to tie them, register one tensor "
            "twice",
            a.name(), b.name());
      }
      overlapping.insert({torch_ext::tensor_id(a.tensor), torch_ext::tensor_id(b.tensor)});
    }
  }
  return overlapping;
}

}  // namespace

std::string ParamList::describe() const {
  std::string text;
  const auto list = [&](std::string_view role, const std::vector<NamedTensor>& entries) {
    for (const auto& [names, tensor, type, placement, shard, uses_muon] : entries) {
      const bool strided = tensor.layout() == at::kStrided && !tensor.is_contiguous();
      text += fmt::format(
          "{}{} {}: {} [{}]{}\n",
          (placement.shard_axis ? fmt::format("{}-parallel ", name_of(*placement.shard_axis))
                                : "") +
              (role == "parameter" && !tensor.requires_grad() ? "frozen " : ""),
          role, fmt::join(names, " = "), c10::toString(tensor.scalar_type()),
          fmt::join(tensor.sizes(), ", "),
          strided ? fmt::format(" strides {}", fmt::join(tensor.strides(), ", ")) : "");
    }
  };
  list("parameter", params);
  list("constant parameter", constants);
  list("buffer", buffers);
  return text;
}

ParamList list_tensors(const ModelView& model, const PrecisionConfig& precision, const Mesh& mesh) {
  Collector collector(precision, mesh);
  for (const ModelView::Module& module : model.modules()) collector.visit(module);
  return collector.take();
}

ParamList list_params(const ModelView& model, const PrecisionConfig& precision, const Mesh& mesh,
                      std::optional<at::Device> otherwise) {
  ParamList param_list = list_tensors(model, precision, mesh);
  auto first = std::ranges::find_if(
      param_list.params, [](const NamedTensor& param) { return param.tensor.requires_grad(); });
  if (first == param_list.params.end() && !otherwise) first = param_list.params.begin();
  param_list.device =
      first != param_list.params.end() ? first->tensor.device() : otherwise.value_or(at::kCPU);
  const at::Device where = param_list.device;
  const auto overlapping = find_overlaps(param_list);
  for (NamedTensor& param : std::exchange(param_list.params, {})) {
    const at::Tensor& t = param.tensor;
    const std::string obstacle = obstacle_to_training(t, where);
    if (t.requires_grad() && !obstacle.empty()) fail("parameter {} {}", param.name(), obstacle);
    const bool fits = t.requires_grad() || (obstacle.empty() && t.is_non_overlapping_and_dense() &&
                                            !overlapping.contains(torch_ext::tensor_id(t)));
    (fits ? param_list.params : param_list.constants).push_back(std::move(param));
  }
  return param_list;
}

}  // namespace deepshard::zero

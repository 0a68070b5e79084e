#include <deepshard/config_schemas/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/inventory.h>
#include <deepshard/zero/split_owner.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

namespace deepshard::zero {
namespace {

class Collector {
 public:
  Collector(const PrecisionConfig& precision, const Group& tensor_group)
      : precision_(precision), tensor_group_(tensor_group) {}

  void visit(const torch::nn::Module& module, const std::string& prefix) {
    const auto* owner = dynamic_cast<const SplitOwner*>(&module);
    if (owner != nullptr && owner->group().size() == 1) owner = nullptr;
    if (owner != nullptr && owner->group() != tensor_group_) {
      fail(
          "{}{} is split over other ranks than the engine's tensor group; build it in a factory, "
          "with mesh.tensor()",
          prefix, module.name());
    }
    const auto is_split = [&](const std::string& name) {
      return owner != nullptr && owner->is_split(name);
    };
    for (const auto& item : module.named_parameters(false)) {
      const at::Tensor& weight = item.value();
      if (!weight.defined()) continue;
      add(weight.requires_grad() ? found_.trained : found_.frozen,
          {{prefix + item.key()},
           weight,
           precision::weight_type(precision_, module, weight),
           is_split(item.key())});
    }
    for (const auto& item : module.named_buffers(false)) {
      const at::Tensor& buffer = item.value();
      if (buffer.defined())
        add(found_.buffers,
            {{prefix + item.key()}, buffer, buffer.scalar_type(), is_split(item.key())});
    }
    for (const auto& child : module.named_children()) {
      visit(*child.value(), prefix + child.key() + ".");
    }
  }

  Inventory take() { return std::move(found_); }

 private:
  void add(std::vector<NamedTensor>& list, NamedTensor entry) {
    const auto [place, added] =
        places_.try_emplace(entry.tensor.unsafeGetTensorImpl(), &list, list.size());
    if (added) {
      list.push_back(std::move(entry));
    } else {
      NamedTensor& known = (*place->second.first)[place->second.second];
      known.names.push_back(entry.name());
      known.split |= entry.split;
    }
  }

  const PrecisionConfig& precision_;
  const Group& tensor_group_;
  Inventory found_;
  std::unordered_map<const void*, std::pair<std::vector<NamedTensor>*, size_t>> places_;
};

void require_trainable(const NamedTensor& weight, at::Device device) {
  const at::Tensor& t = weight.tensor;
  if (!t.is_floating_point() || t.element_size() < 2 || t.layout() != at::kStrided) {
    fail("weight {} is sparse, complex or 8-bit, which is not supported; freeze it", weight.name());
  }
  if (!t.is_leaf()) {
    fail("weight {} is computed from another tensor; register a leaf, and compute it in forward",
         weight.name());
  }
  if (t.device() != device) {
    fail("weight {} is on {}, and others on {}; move the model to one device", weight.name(),
         t.device().str(), device.str());
  }
}

/// Giving each weight its own place in a bucket would untie tensors that only share memory.
void require_apart(const Inventory& inventory) {
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    const NamedTensor* owner;
  };
  std::vector<Extent> extents;
  for (const auto* list : {&inventory.trained, &inventory.frozen, &inventory.buffers}) {
    for (const NamedTensor& entry : *list) {
      const at::Tensor& t = entry.tensor;
      if (t.layout() != at::kStrided || t.numel() == 0) continue;
      int64_t span = 1;
      for (int64_t d = 0; d < t.dim(); ++d) span += (t.size(d) - 1) * t.stride(d);
      const auto begin = reinterpret_cast<uintptr_t>(t.const_data_ptr());
      extents.push_back({begin, begin + span * t.element_size(), &entry});
    }
  }
  std::ranges::stable_sort(extents, {}, &Extent::begin);
  for (size_t i = 0; i < extents.size(); ++i) {
    for (size_t j = i + 1; j < extents.size() && extents[j].begin < extents[i].end; ++j) {
      const NamedTensor& a = *extents[i].owner;
      const NamedTensor& b = *extents[j].owner;
      if (!a.tensor.requires_grad() && !b.tensor.requires_grad()) continue;
      fail(
          "{} and {} are different tensors in the same memory; to tie them, register one tensor "
          "twice",
          a.name(), b.name());
    }
  }
}

}  // namespace

std::string Inventory::describe() const {
  std::string text;
  const auto list = [&](std::string_view role, const std::vector<NamedTensor>& entries) {
    for (const auto& [names, tensor, type, split] : entries) {
      const bool strided = tensor.layout() == at::kStrided && !tensor.is_contiguous();
      text +=
          fmt::format("{}{} {}: {} [{}]{}\n", split ? "split " : "", role, fmt::join(names, " = "),
                      c10::toString(tensor.scalar_type()), fmt::join(tensor.sizes(), ", "),
                      strided ? fmt::format(" strides {}", fmt::join(tensor.strides(), ", ")) : "");
    }
  };
  list("weight", trained);
  list("frozen weight", frozen);
  list("buffer", buffers);
  return text;
}

Inventory take_inventory(const torch::nn::Module& model, const PrecisionConfig& precision,
                         const Group& tensor_group) {
  Collector collector(precision, tensor_group);
  collector.visit(model, "");
  Inventory inventory = collector.take();
  if (inventory.trained.empty()) {
    fail("the model has no weight that needs a gradient; register its modules and parameters");
  }
  for (const NamedTensor& weight : inventory.trained) {
    require_trainable(weight, inventory.trained.front().tensor.device());
  }
  require_apart(inventory);
  return inventory;
}

}  // namespace deepshard::zero

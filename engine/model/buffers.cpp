#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_real.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/engine/model/buffers.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/optim/parameter_groups.h>

#include <map>
#include <unordered_map>

namespace deepshard::engine {
namespace {

struct SharedBuffer {
  std::vector<std::string> names;
  at::Tensor tensor;
};

std::vector<SharedBuffer> shared_buffers(const ModelView& model,
                                         const std::vector<std::string>& local) {
  std::vector<SharedBuffer> all;
  std::unordered_map<const void*, size_t> places;
  for (const ModelView::Module& module : model.modules()) {
    for (const ModelView::Tensor& item : module.buffers) {
      if (std::ranges::count(module.non_persistent, item.name) > 0) continue;
      const auto [place, added] = places.try_emplace(torch_ext::tensor_id(item.tensor), all.size());
      if (added) all.push_back({{}, item.tensor});
      all[place->second].names.push_back(item.name);
    }
  }
  std::erase_if(all,
                [&](const SharedBuffer& buffer) { return zero::fits_any(local, buffer.names); });
  return all;
}

int64_t digest_of_shape(const at::Tensor& tensor) {
  auto digest = static_cast<uint64_t>(tensor.scalar_type());
  for (const int64_t size : tensor.sizes()) digest = mix(digest, size);
  return static_cast<int64_t>(digest);
}

/// Returns a hash of the values. It returns 0 on an accelerator, for which the host would have to
/// wait.
int64_t digest_of_values(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.is_quantized() || torch_ext::is_sharded(tensor)) return 0;
  const at::Tensor values = tensor.is_sparse()                ? tensor._values()
                            : tensor.layout() != at::kStrided ? tensor.values()
                                                              : tensor;
  return static_cast<int64_t>(torch_ext::fingerprint(torch_ext::element_bytes(values)));
}

/// Returns a real-valued view that can be written to even if the buffer is expanded. A write leaves
/// the version counter alone, since a constant that a graph has saved keeps its values.
at::Tensor writable_view(const at::Tensor& buffer) {
  at::Tensor view =
      buffer.is_complex() ? at::view_as_real(buffer.variable_data()) : buffer.variable_data();
  for (int64_t dim = 0; dim < view.dim(); ++dim) {
    if (view.stride(dim) == 0 && view.size(dim) > 1) view = view.narrow(dim, 0, 1);
  }
  return view;
}

/// Gives all ranks the same values. The tensors must be on one device, and either all or none must
/// be floating-point. A sum of equal values is exact in doubles, so a constant keeps its bits.
void make_equal(const std::vector<at::Tensor>& tensors, const Group& data) {
  const bool floating = tensors.front().is_floating_point();
  std::vector<at::Tensor> parts;
  parts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors)
    parts.push_back(tensor.flatten().to(floating ? at::kDouble : at::kLong));
  const at::Tensor all = at::cat(parts);
  if (floating) {
    data.all_reduce(all, {"step: the buffers' mean"});
    // Given a plain number, a GPU would multiply by its inverse, which rounds.
    all.div_(all.new_full({}, data.size()));
  } else {
    data.broadcast(all, 0, {"step: rank 0's buffers"});
  }
  for (int64_t offset = 0; const at::Tensor& tensor : tensors)
    tensor.copy_(all.narrow(0, std::exchange(offset, offset + tensor.numel()), tensor.numel())
                     .view(tensor.sizes()));
}

}  // namespace

void synchronize_buffers(const ModelView& model, const std::vector<std::string>& local,
                         const Group& data) {
  constexpr int64_t kMostAtOnce = int64_t{1} << 22;  // bounds the temporaries
  if (data.size() == 1) return;
  const std::vector<SharedBuffer> buffers = shared_buffers(model, local);
  if (buffers.empty()) return;

  std::vector<int64_t> mine;
  for (const SharedBuffer& buffer : buffers)
    mine.insert(mine.end(), {digest_of_shape(buffer.tensor), digest_of_values(buffer.tensor)});
  const std::vector<int64_t> all = comm::gather_numbers(data, mine, "step: comparing the buffers");
  const auto differs = [&](size_t field) {
    for (size_t at = field; at < all.size(); at += mine.size()) {
      if (all[at] != mine[field]) return true;
    }
    return false;
  };

  std::map<std::pair<bool, bool>, std::pair<std::vector<at::Tensor>, int64_t>> batches;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const at::Tensor& buffer = buffers[i].tensor;
    const bool dense = torch_ext::has_plain_storage(buffer);
    if (differs(2 * i) || (!dense && differs(2 * i + 1))) {
      fail(
          "buffer {} {}, so the ranks cannot average it; if each should keep its own, as with a "
          "cache, name it in deepshard.local_buffers",
          buffers[i].names.front(),
          differs(2 * i) ? "differs in shape or type between the ranks"
                         : "is sparse, and differs between the ranks");
    }
    if (!dense || (buffer.is_cpu() && !differs(2 * i + 1))) continue;
    const at::Tensor view = writable_view(buffer);
    auto& [batch, elements] = batches[{view.is_cpu(), view.is_floating_point()}];
    batch.push_back(view);
    elements += view.numel();
    if (elements < kMostAtOnce) continue;
    make_equal(std::exchange(batch, {}), data);
    elements = 0;
  }
  for (const auto& [kind, rest] : batches) {
    if (!rest.first.empty()) make_equal(rest.first, data);
  }
}

}  // namespace deepshard::engine

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/params/change_tracker.h>
#include <deepshard/zero/params/replicas.h>
#include <deepshard/zero/params/ties.h>

#include <algorithm>

namespace deepshard::zero {

bool ParamChangeTracker::inspect(const ModelView& model) {
  require_known(model);
  bool edited = false;
  for (size_t i = 0; i < stamps_.size(); ++i) {
    const at::Tensor& tensor = flat_.tensors()[i];
    const Param& param = flat_.params()[i];
    if (param.place.defined() &&
        (tensor.sizes() != param.place.sizes() || tensor.dtype() != param.place.dtype() ||
         tensor.device() != param.place.device())) {
      fail("parameter {} has changed its shape, type or device; do that before creating the engine",
           param.name());
    }
    edited = edited || is_edited(i) || has_moved(i);
  }
  return edited;
}

void ParamChangeTracker::accept() {
  comm::across_stages(flat_.mesh(), [&] { accept_within_stage(); });
  require_equal_ties(
      flat_, "was edited differently on the stages that share it; make the same edit on all");
}

void ParamChangeTracker::accept_within_stage() {
  const at::NoGradGuard no_grad;
  const Mesh& mesh = flat_.mesh();
  // A gathered parameter can be edited only in ParamGatherer::with_full, which has already compared
  // it between the ranks.
  std::vector<int64_t> edited(stamps_.size());
  for (size_t i = 0; i < edited.size(); ++i) {
    const Param& param = flat_.params()[i];
    const bool full = !flat_.buckets()[param.bucket].gathered;
    edited[i] = has_moved(i) || (full && is_edited(i)) ? 1 : 0;
  }
  mesh.stage().all_reduce(at::from_blob(edited.data(), {std::ssize(edited)}, at::kLong),
                          {"step: edited parameters"});
  std::vector<Replica> replicas;
  // All moved parameters are copied first, in case two have swapped their memory.
  std::vector<std::pair<size_t, at::Tensor>> moved;
  for (size_t i = 0; i < edited.size(); ++i) {
    if (edited[i] == 0) continue;
    const std::string& name = flat_.params()[i].name();
    if (flat_.buckets()[flat_.params()[i].bucket].gathered && edited[i] != mesh.stage().size()) {
      fail(
          "parameter {} was given other memory on some ranks only; at stage 3, do that on all or "
          "none",
          name);
    }
    if (torch_ext::is_freed(flat_.tensors()[i]))
      fail(
          "parameter {} was set to a view of a sharded parameter; at stage 3, pass set_data a "
          "clone",
          name);
    replicas.emplace_back(name, flat_.tensors()[i], flat_.placement_of(i));
    if (has_moved(i)) moved.emplace_back(i, flat_.tensors()[i].clone());
  }
  require_equal_copies(replicas, mesh, kEditedDifferently);
  for (const auto& [i, value] : moved) take_back(i, value);
  if (flat_.shares_memory()) mesh.data_and_sequence().barrier("step: edited parameters");
}

void ParamChangeTracker::forget() {
  stamps_ = std::vector<torch_ext::VersionStamp>(flat_.tensors().begin(), flat_.tensors().end());
  sampled_hashes_.clear();
  for (const at::Tensor& tensor : flat_.tensors()) {
    sampled_hashes_.push_back(torch_ext::sampled_hash(tensor));
    precision::mark_parameter(tensor);  // it may have other memory now
  }
  if (!identities_.empty()) return;
  for (const at::Tensor& tensor : flat_.tensors())
    identities_.push_back(torch_ext::tensor_id(tensor));
  std::ranges::sort(identities_);
}

void ParamChangeTracker::require_equal_replicas() const {
  const Mesh& mesh = flat_.mesh();
  std::vector<Replica> across_data;
  std::vector<Replica> across_replicas;
  std::vector<Replica> across_tensor;
  for (size_t i = 0; i < stamps_.size(); ++i) {
    const Param& param = flat_.params()[i];
    const Bucket& bucket = flat_.buckets()[param.bucket];
    if (!bucket.gathered && bucket.ranks.all.size() > 1)
      across_data.emplace_back(param.name(), flat_.tensors()[i], bucket.placement);
    if (bucket.gathered && bucket.ranks.replica.size() > 1)
      across_replicas.emplace_back(param.name(), bucket.shard.read(flat_.device()),
                                   bucket.placement);
    if (!bucket.placement.is_tensor_parallel() && mesh.tensor().size() > 1) {
      across_tensor.emplace_back(
          param.name(), bucket.gathered ? bucket.shard.read(flat_.device()) : flat_.tensors()[i]);
    }
  }
  const auto complaint =
      "is no longer the same on all ranks; something has changed it on some of them, through "
      ".data() or a pointer";
  comm::across_stages(mesh, [&] {
    require_equal_copies(across_data, mesh, complaint);
    require_equal_copies(across_replicas, mesh, complaint, &ZeroGroups::replica);
    require_equal(across_tensor, mesh.tensor(), mesh.stage(), complaint);
  });
  require_equal_ties(flat_, complaint);
}

bool ParamChangeTracker::is_edited(size_t param) const {
  return stamps_[param].edited() ||
         sampled_hashes_[param] != torch_ext::sampled_hash(flat_.tensors()[param]);
}

bool ParamChangeTracker::has_moved(size_t param) const {
  const at::Tensor& tensor = flat_.tensors()[param];
  const Param& record = flat_.params()[param];
  if (!record.place.defined()) return false;  // it is frozen, and may be anywhere
  if (!torch_ext::shares_storage(tensor, record.place) ||
      tensor.strides() != record.place.strides() || tensor.storage_offset() != 0)
    return true;
  const Bucket& bucket = flat_.buckets()[record.bucket];
  if (bucket.gathered || tensor.numel() == 0) return false;
  return tensor.const_data_ptr() != static_cast<const std::byte*>(bucket.full.const_data_ptr()) +
                                        record.range.begin * tensor.element_size();
}

void ParamChangeTracker::take_back(size_t param, const at::Tensor& value) const {
  const Param& record = flat_.params()[param];
  const Bucket& bucket = flat_.buckets()[record.bucket];
  const at::Tensor full =
      bucket.gathered ? at::zeros({bucket.layout.size}, bucket.options) : bucket.full;
  record.view_of(full).copy_(value);
  if (bucket.gathered) {
    bucket.shard.write(full.slice(0, bucket.owned.begin, bucket.owned.end));
    torch_ext::mark_written(flat_.tensors()[param]);
  } else {
    flat_.bind_storage(param);
  }
  flat_.tensors()[param].set_data(record.place);
}

void ParamChangeTracker::require_known(const ModelView& model) const {
  for (const auto& [name, param, shard] : model.parameters()) {
    if (param.requires_grad() &&
        !std::ranges::binary_search(identities_,
                                    static_cast<const void*>(torch_ext::tensor_id(param)))) {
      fail(
          "parameter {} was absent when the engine was created, or frozen and not dense floats of "
          "its own, so it cannot be trained; create the engine with it trainable",
          name);
    }
  }
}

}  // namespace deepshard::zero

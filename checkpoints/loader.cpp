#include <ATen/ops/zeros.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/import.h>
#include <deepshard/checkpoints/loader.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/common/text.h>
#include <deepshard/precision/casts.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/geometry.h>
#include <fmt/ranges.h>

#include <set>

namespace deepshard::checkpoints {

Loader::Loader(const Path& path, const TrainingState& state, const LoadOptions& options)
    : state_(state),
      flat_(state.params),
      mesh_(flat_.mesh()),
      resumes_(!options.weights_only),
      loads_optimizer_(resumes_ && options.optimizer_state) {
  const Group& world = mesh_.world();
  comm::fail_together(world, [&] { checkpoint_dir_ = find(path); }, "load: finding the checkpoint");
  comm::require_same(world,
                     checkpoint_dir_.filename().string() + (resumes_ ? "" : ", weights only"),
                     "the checkpoint to load");
  require_intact(checkpoint_dir_, world);
  comm::fail_together(
      world,
      [&] {
        reader_ = std::make_unique<Reader>(checkpoint_dir_, options.rename);
        entries_ = catalog(state);
      },
      "load: listing the model");
  std::vector<TensorRecord> records;
  records.reserve(entries_.size());
  for (const Entry& entry : entries_) records.push_back(entry.record);
  records = gather_records(records, mesh_.pipeline());
  comm::fail_together(
      world,
      [&] {
        if (!manifest().base.empty() && manifest().base != options.base)
          fail(
              "{} leaves out the frozen parameters of the base \"{}\", but this model's base is "
              "\"{}\"; load it into the model that it was trained from",
              checkpoint_dir_.string(), printable(manifest().base), printable(options.base));
        require_same_model(records);
        if (loads_optimizer_) require_same_optimizer();
      },
      "load: comparing the model");
}

/// DeepSpeed does not record whether it has left the frozen parameters out.
bool Loader::is_left_out(const Entry& entry) const {
  return entry.frozen && (!manifest().base.empty() || is_imported(manifest())) &&
         reader_->find(entry.record.name()) == nullptr;
}

void Loader::require_same_model(const std::vector<TensorRecord>& of_all_stages) const {
  constexpr size_t kMostNamed = 5;
  const auto name_set = [](const TensorRecord& t) {
    return std::set(t.names.begin(), t.names.end());
  };
  std::vector<std::string> faults;
  std::set<const TensorRecord*> matched;
  for (const TensorRecord& ours : of_all_stages) matched.insert(reader_->find(ours.name()));
  for (const Entry& entry : entries_) {
    if (is_left_out(entry)) continue;
    const TensorRecord& ours = entry.record;
    const TensorRecord* theirs = reader_->find(ours.name());

    if (theirs == nullptr) {
      faults.push_back(fmt::format("the checkpoint lacks {}", ours.name()));
    } else if (name_set(*theirs) != name_set(ours)) {
      faults.push_back(fmt::format("the model has {}, but the checkpoint {}",
                                   fmt::join(ours.names, " tied to "),
                                   fmt::join(theirs->names, " tied to ")));
    } else if (theirs->shape != ours.shape) {
      faults.push_back(fmt::format("{} is [{}], but [{}] in the checkpoint", ours.name(),
                                   fmt::join(ours.shape, ", "), fmt::join(theirs->shape, ", ")));
    } else if (theirs->is_opaque() != ours.encoded ||
               (!ours.encoded && at::isFloatingType(reader_->type_of(*theirs)) !=
                                     entry.tensor.is_floating_point())) {
      faults.push_back(
          fmt::format("{} holds another kind of number in the checkpoint", ours.name()));
    }
  }
  for (const TensorRecord& theirs : manifest().tensors) {
    if (!matched.contains(&theirs))
      faults.push_back(fmt::format("the model lacks {}", theirs.name()));
  }
  if (faults.empty()) return;
  fail("{} is a checkpoint of another model: {}{}; build the model as it was",
       checkpoint_dir_.string(),
       fmt::join(std::span(faults).first(std::min(faults.size(), kMostNamed)), "; "),
       faults.size() > kMostNamed ? fmt::format("; and {} more", faults.size() - kMostNamed) : "");
}

void Loader::require_same_optimizer() const {
  const std::string_view ours = state_.optimizer.family();
  const auto spelt = [](std::string_view family) {
    return family.empty() ? "a custom optimizer" : family;
  };
  if (ours != manifest().optimizer) {
    fail(
        "{} has the state of {}, which {} cannot use; keep the optimizer, or start a new run from "
        "the weights alone",
        checkpoint_dir_.string(), spelt(manifest().optimizer), spelt(ours));
  }
  if (ours.empty() &&
      (!has_same_mesh() || text_of(reader_->of_rank(mesh_.world().rank(), "optimizer_layout")) !=
                               state_.optimizer.archive_layout())) {
    fail(
        "the state of a custom optimizer cannot be resharded; resume {} with the ranks, stage and "
        "bucket sizes that wrote it, or load the weights alone",
        checkpoint_dir_.string());
  }
  if (state_.optimizer.can_unfreeze()) return;
  for (size_t i = 0; i < flat_.params().size(); ++i) {
    const TensorRecord* theirs = reader_->find(flat_.params()[i].name());
    if (flat_.buckets()[flat_.params()[i].bucket].frozen && theirs != nullptr &&
        theirs->steps > 0) {
      fail(
          "parameter {} has optimizer state in the checkpoint, but the application's optimizer "
          "does not have it; create the engine with it trainable, and freeze it afterwards",
          theirs->name());
    }
  }
}

bool Loader::has_same_mesh() const {
  return std::ssize(manifest().files) == mesh_.world().size() &&
         manifest().tensor_ranks == mesh_.tensor().size() &&
         manifest().sequence_ranks == mesh_.sequence().size() &&
         manifest().expert_ranks == mesh_.expert().size() &&
         manifest().pipeline_stages == mesh_.pipeline().size();
}

std::vector<bool> Loader::trained_params() const {
  std::vector<bool> trained;
  for (const zero::Param& param : flat_.params()) {
    const TensorRecord* theirs = reader_->find(param.name());
    trained.push_back(theirs != nullptr && (theirs->steps > 0 || !theirs->moments.empty()));
  }
  return trained;
}

Loaded Loader::apply(const std::function<void(const LoadedState&)>& load_features) {
  Loaded loaded{checkpoint_dir_, manifest().counters.step, manifest().counters.samples, {}};
  comm::fail_together(
      mesh_.world(),
      [&] {
        entries_ = catalog(state_);
        std::vector<const Entry*> by_param(flat_.params().size());
        for (const Entry& entry : entries_) {
          if (entry.param) {
            by_param[*entry.param] = &entry;
          } else if (!is_left_out(entry)) {
            load_unbucketed(entry);
          }
        }
        for (size_t bucket = 0; bucket < flat_.buckets().size(); ++bucket)
          load_bucket(bucket, by_param);
        if (loads_optimizer_) load_optimizer(by_param);
        load_features({resumes_, manifest().counters,
                       [&](const std::string& name) { return stage_tensor(name); }});
        const int rank = has_same_mesh() ? mesh_.world().rank() : 0;
        loaded.state = {text_of(reader_->of_rank(rank, "text")),
                        reader_->all_of_rank(rank, "tensor/")};
      },
      "load: reading");
  if (resumes_) load_generators();
  return loaded;
}

at::Tensor Loader::stage_tensor(const std::string& name) const {
  const int64_t ranks = resumes_ ? std::ssize(manifest().files) : 0;
  for (int64_t rank = 0; rank < ranks; rank += ranks / manifest().pipeline_stages) {
    if (at::Tensor found = reader_->of_rank(rank, name); found.defined()) return found;
  }
  return {};
}

void Loader::load_bucket(size_t index, const std::vector<const Entry*>& by_param) const {
  const zero::Bucket& bucket = flat_.buckets()[index];
  if (!bucket.shard.defined()) return;
  if (bucket.frozen && is_left_out(*by_param[bucket.layout.members.front().item])) return;
  const at::Tensor values =
      at::zeros({bucket.owned.size()}, precision::master_type(bucket.shard.type()));
  for (const auto& [param, range] : bucket.layout.members) {
    const Entry& entry = *by_param[param];
    const Range here = zero::clip(range, bucket.owned);
    values.slice(0, here.begin, here.end)
        .copy_(reader_->read(saved(entry), "value", entry.record, entry.part,
                             zero::clip(bucket.owned, range)));
  }
  bucket.shard.write(values.to(bucket.shard.type()));
  if (bucket.master.defined()) bucket.master.write(values);
}

void Loader::load_optimizer(const std::vector<const Entry*>& by_param) const {
  const auto read = [&](size_t index, const std::string& moment) {
    const Entry& entry = *by_param[index];
    const zero::Param& param = flat_.params()[index];
    return reader_->read(saved(entry), moment, entry.record, entry.part,
                         zero::clip(flat_.buckets()[param.bucket].owned, param.range));
  };
  const auto record = [&](size_t index) {
    const Entry* entry = by_param[index];
    return entry == nullptr || is_left_out(*entry) ? TensorRecord() : saved(*entry);
  };
  state_.optimizer.load_state(
      {.steps = [&](size_t index) { return record(index).steps; },
       .moments = [&](size_t index) { return record(index).moments; },
       .read = read,
       .learning_rates = manifest().rates,
       .archive = manifest().optimizer.empty()
                      ? text_of(reader_->of_rank(mesh_.world().rank(), "optimizer"))
                      : ""});
}

void Loader::load_unbucketed(const Entry& entry) const {
  const at::Tensor& tensor = entry.tensor;
  at::Tensor values = has_same_mesh()
                          ? reader_->of_rank(mesh_.world().rank(), "buffer/" + saved(entry).name())
                          : at::Tensor();
  if (entry.record.encoded) {
    values = values.defined() ? decode(saved(entry), values) : reader_->full(saved(entry), "value");
  } else {
    if (!values.defined())
      values = reader_->read(saved(entry), "value", entry.record, entry.part, {0, tensor.numel()});
    values = values.view(tensor.sizes()).to(tensor.dtype());
  }
  if (!torch_ext::has_plain_storage(tensor)) {
    tensor.set_data(values.to(tensor.device()));
  } else if (tensor.is_non_overlapping_and_dense()) {
    tensor.copy_(values);
  } else if (!tensor.cpu().equal(values)) {  // an expanded constant cannot be written to
    tensor.set_data(values.to(tensor.device(), false, /*copy=*/true));
  }
}

/// Restores the random generators. With another number of ranks, ranks whose generators are equal
/// now stay equal, and ranks whose generators differ each get a separate stream.
void Loader::load_generators() const {
  const at::Device where = flat_.device();
  if (!reader_->of_rank(0, "generator/cpu").defined()) return;  // an imported checkpoint
  const int64_t per_replica = manifest().tensor_ranks * manifest().sequence_ranks;
  const int64_t replicas = std::ssize(manifest().files) / per_replica / manifest().pipeline_stages;
  const int64_t replica = mesh_.data().rank();
  for (at::Generator generator : torch_ext::default_generators({&where, 1})) {
    const std::string name = "generator/" + c10::DeviceTypeName(generator.device().type(), true);
    const auto present =
        static_cast<int64_t>(torch_ext::fingerprint(torch_ext::state_of(generator)));
    const auto all =
        comm::gather_numbers(mesh_.data(), std::array{present}, "load: the generators");
    const bool alike = std::ranges::count(all, present) == std::ssize(all);
    const int64_t source = alike && replicas != mesh_.data().size() ? 0 : replica;
    at::Tensor state;
    if (source < replicas)
      state = reader_->of_rank(has_same_mesh() ? mesh_.world().rank() : source * per_replica, name);
    if (state.defined() && state.numel() == torch_ext::state_of(generator).numel()) {
      torch_ext::set_state(generator, state.clone());
    } else {
      const uint64_t seed = torch_ext::fingerprint(reader_->of_rank(0, "generator/cpu"));
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(mix(seed, alike ? 0 : replica));
    }
  }
}

}  // namespace deepshard::checkpoints

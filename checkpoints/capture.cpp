#include <deepshard/checkpoints/capture.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/geometry.h>

namespace deepshard::checkpoints {
namespace {

using Mutator = Snapshot::Mutator;

class Capture {
 public:
  Capture(const TrainingState& state, Snapshot& snapshot)
      : state_(state),
        flat_(state.params),
        mesh_(flat_.mesh()),
        snapshot_(snapshot),
        optimizer_(state.optimizer.state()) {}

  /// Each data-parallel rank writes only its own chunk, even if it holds more.
  void add_param(Entry& entry, size_t index) {
    const zero::Param& param = flat_.params()[index];
    const zero::Bucket& bucket = flat_.buckets()[param.bucket];
    const Range share = zero::clip(bucket.unique, param.range);
    const bool writes =
        holds_a_first_copy(entry) &&
        (share.size() > 0 || (param.range.size() == 0 && bucket.ranks.all.rank() == 0));
    // `start` is where the parameter's first element is, or would be, in the source.
    const auto add = [&](std::string_view kind, const storage::OffloadedTensor& source,
                         int64_t start, Mutator mutator) {
      if (!writes) return;
      const Range range =
          share.size() > 0 ? Range{start + share.begin, start + share.end} : Range{};
      snapshot_.add_pieces(kind, entry.part, share.begin, param.name(), source, range,
                           state_.optimizer.client() != nullptr ? Mutator::application : mutator,
                           kind == "value" && !bucket.frozen);
    };
    const int64_t start = param.range.begin - bucket.owned.begin;
    add("value", bucket.shard, start, bucket.gathered ? Mutator::engine : Mutator::application);
    if (bucket.master.defined()) add("master", bucket.master, start, Mutator::engine);
    entry.record.steps = optimizer_.params[index].steps;
    for (const auto& moment : optimizer_.params[index].moments) {
      entry.record.moments.push_back(moment.name);
      add(moment.name, moment.values, moment.start, Mutator::engine);
    }
  }

  void add_unbucketed(const Entry& entry, const at::Tensor& flat, size_t writer) {
    const Group& holders = entry.placement.zero_groups(mesh_).all;
    if (holds_a_first_copy(entry) && std::cmp_equal(writer % holders.size(), holders.rank()))
      snapshot_.add_pieces("value", entry.part, 0, entry.record.name(),
                           storage::OffloadedTensor(flat), {0, flat.numel()}, Mutator::application);
  }

  void add_rank_state(const StateDict& features, const ClientState& client, Manifest& manifest) {
    const at::Device where = flat_.device();
    for (const at::Generator& generator : torch_ext::default_generators({&where, 1}))
      snapshot_.add("rank/generator/" + c10::DeviceTypeName(generator.device().type(), true),
                    torch_ext::state_of(generator));
    snapshot_.add("rank/text", bytes_of(client.text));
    for (const auto& [name, tensor] : client.tensors) snapshot_.add("rank/tensor/" + name, tensor);
    if (mesh_.stage().rank() == 0) {
      for (const auto& [name, tensor] : features.tensors) snapshot_.add("rank/" + name, tensor);
    }
    manifest.tensor_ranks = mesh_.tensor().size();
    manifest.sequence_ranks = mesh_.sequence().size();
    manifest.expert_ranks = mesh_.expert().size();
    manifest.pipeline_stages = mesh_.pipeline().size();
    manifest.optimizer = state_.optimizer.family();
    manifest.rates = optimizer_.learning_rates;
    if (!manifest.optimizer.empty()) return;
    snapshot_.add("rank/optimizer", bytes_of(optimizer_.archive));
    snapshot_.add("rank/optimizer_layout", bytes_of(state_.optimizer.archive_layout()));
  }

 private:
  bool holds_a_first_copy(const Entry& entry) const {
    const Group* tied_group = state_.tied_group_of(entry.record.name());
    return (entry.placement.is_tensor_parallel() || mesh_.tensor().rank() == 0) &&
           (tied_group == nullptr || tied_group->rank() == 0);
  }

  const TrainingState& state_;
  const zero::FlatParams& flat_;
  const Mesh& mesh_;
  Snapshot& snapshot_;
  zero::OptimizerState optimizer_;
};

}  // namespace

void capture(const TrainingState& state, const StateDict& features, const ClientState& client,
             Snapshot& snapshot, Manifest& manifest) {
  const Mesh& mesh = state.params.mesh();
  struct Buffer {
    std::string name;
    at::Tensor values;
    int first_holder;
  };
  std::vector<Buffer> buffers;
  std::vector<int64_t> fingerprints;
  comm::fail_together(
      mesh.world(),
      [&] {
        Capture capture(state, snapshot);
        for (Entry& entry : catalog(state)) {
          if (entry.frozen && !manifest.base.empty()) continue;
          if (entry.param) {
            capture.add_param(entry, *entry.param);
          } else if (const at::Tensor flat = encode(entry); entry.record.buffer) {
            capture.add_unbucketed(entry, flat, 0);
            buffers.push_back({entry.record.name(), flat, entry.part});
            fingerprints.push_back(
                static_cast<int64_t>(torch_ext::fingerprint(torch_ext::element_bytes(flat))));
          } else {
            capture.add_unbucketed(entry, flat, manifest.tensors.size());
          }
          manifest.tensors.push_back(std::move(entry.record));
        }
        capture.add_rank_state(features, client, manifest);
      },
      "save: collecting the state");

  manifest.tensors = gather_records(manifest.tensors, mesh.pipeline());

  // Statistics such as BatchNorm's differ between ranks.
  const std::vector<int64_t> all =
      comm::gather_numbers(mesh.stage(), fingerprints, "save: the buffers");
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (fingerprints[i] != all[buffers[i].first_holder * fingerprints.size() + i])
      snapshot.add("rank/buffer/" + buffers[i].name, buffers[i].values);
  }
}

}  // namespace deepshard::checkpoints

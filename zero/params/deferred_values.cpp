#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/params/deferred_values.h>
#include <torch/autograd.h>

namespace deepshard::zero {
namespace {

/// Gives a converted tensor its place in the autograd graph, without reading the original.
struct DeferredConversion : torch::autograd::Function<DeferredConversion> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& original,
                            at::Device where, at::ScalarType type) {
    context->saved_data["device"] = original.device();
    context->saved_data["type"] = original.scalar_type();
    return torch_ext::unallocated_like(original, at::device(where).dtype(type));
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0].to(context->saved_data["device"].toDevice(),
                            context->saved_data["type"].toScalarType()),
            {},
            {}};
  }
};

}  // namespace

at::Tensor make_shard(const DeferredValues& values, Range elements, at::ScalarType type,
                      const BucketLayout& layout, const ZeroGroups& ranks, const Group& stage) {
  const auto make = [&](Range range) {
    at::Tensor made = at::zeros({range.size()}, type);
    const Range wanted = clip(range, elements);
    values.write(made.narrow(0, 0, wanted.size()), wanted);
    return made;
  };
  const auto fingerprint = [](const at::Tensor& made) {
    return static_cast<int64_t>(torch_ext::fingerprint(torch_ext::element_bytes(made)));
  };
  const Group& data = ranks.all;
  const int shards = ranks.shard.size();
  const auto chunk_of = [&](int rank) { return layout.chunk(rank % shards, shards); };
  const auto partner_of = [&](int rank) { return (rank + data.size() / 2) % data.size(); };

  at::Tensor shard;
  std::array<int64_t, 2> mine{};
  comm::fail_together(stage, [&] {  // a file may be damaged
    shard = make(chunk_of(data.rank()));
    if (data.size() > 1)
      mine = {fingerprint(shard), fingerprint(make(chunk_of(partner_of(data.rank()))))};
  });
  const std::vector<int64_t> all = comm::gather_numbers(data, mine, "the initial weights");
  const auto own = [&](size_t rank) { return all[2 * rank]; };
  bool agree = true;
  for (int rank = 0; rank < data.size(); ++rank)
    agree = agree && own(rank) == own(rank % shards) && all[2 * rank + 1] == own(partner_of(rank));

  at::Tensor whole;
  comm::fail_together(stage, [&] {
    if (!agree) whole = data.rank() == 0 ? make({0, layout.size}) : at::empty({layout.size}, type);
  });
  if (agree) return shard;
  data.broadcast(whole, 0, {"the initial weights"});
  return shard.copy_(whole.narrow(0, chunk_of(data.rank()).begin, shard.numel()));
}

void DeferredTensors::add(const at::Tensor& tensor, DeferredValues values) {
  torch_ext::free_storage(tensor.storage(),
                          "This tensor has no values yet, because the model is being built at ZeRO "
                          "stage 3. Only operators can use it.");
  entries_.insert_or_assign(
      torch_ext::storage_id(tensor),
      Entry{torch_ext::weak_storage(tensor), tensor.scalar_type(), std::move(values)});
}

const DeferredValues* DeferredTensors::find(const at::Tensor& tensor) const {
  const auto found = entries_.find(torch_ext::storage_id(tensor));
  return found != entries_.end() && found->second.type == tensor.scalar_type() &&
                 tensor.is_contiguous() && torch_ext::fills_its_storage(tensor)
             ? &found->second.values
             : nullptr;
}

void DeferredTensors::erase(const at::Tensor& tensor) {
  entries_.erase(torch_ext::storage_id(tensor));
}

bool DeferredTensors::run_conversion(torch_ext::OperatorCall& call) {
  if (torch_ext::name_of(call.op()) != "aten::to") return false;
  const at::Tensor original = call.values()[0].toTensor();
  const DeferredValues* const values = find(original);
  if (values == nullptr || original.dim() > 2) return false;  // others have memory formats
  // An empty tensor shows what the call's many forms ask for.
  const at::Tensor probe = at::empty({0}, original.options());
  call.values()[0] = probe;
  call.run();
  const at::Tensor converted = call.values()[0].toTensor();
  if (converted.is_same(probe)) {
    call.values()[0] = original;
    return true;
  }
  const at::Tensor result =
      DeferredConversion::apply(original, converted.device(), converted.scalar_type());
  add(result, {values->identity, [write = values->write, type = original.scalar_type()](
                                     const at::Tensor& out, Range range) {
                 if (out.scalar_type() == type) return write(out, range);
                 const at::Tensor unconverted = at::empty(out.sizes(), type);
                 write(unconverted, range);
                 out.copy_(unconverted);
               }});
  call.values()[0] = result;
  return true;
}

bool DeferredTensors::materialize(const at::Tensor& tensor) {
  const auto entry = entries_.extract(torch_ext::storage_id(tensor));
  if (!entry.empty()) materialize(entry.mapped());
  return !entry.empty();
}

void DeferredTensors::materialize_all() {
  for (const auto& [id, entry] : std::exchange(entries_, {})) {
    if (!entry.storage.expired()) materialize(entry);
  }
}

void DeferredTensors::materialize(const Entry& entry) {
  const at::NoGradGuard no_grad;
  const c10::Storage storage(entry.storage.lock());
  const auto count = static_cast<int64_t>(storage.nbytes() / c10::elementSize(entry.type));
  const at::Tensor all = at::empty({count}, entry.type);
  entry.values.write(all, {0, count});
  torch_ext::rebind_storage_permanently(storage, all.to(storage.device()));
}

}  // namespace deepshard::zero

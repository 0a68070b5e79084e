#include <deepshard/activation/recompute/tracing_mode.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/identity.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

uint64_t mix_tensor(uint64_t digest, const at::Tensor& tensor) {
  digest = mix(digest,
               2 * static_cast<uint64_t>(tensor.scalar_type()) + (tensor.requires_grad() ? 1 : 0));
  if (tensor.is_nested()) return digest;
  for (const int64_t size : tensor.sizes()) digest = mix(digest, size);
  return digest;
}

}  // namespace

TracingMode::TracingMode(const OpTrace& trace, std::span<const at::Tensor> arguments)
    : trace_(trace), arguments_(arguments), next_number_(arguments.size()) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    argument_locations_.emplace_back(arguments[i]);
    remember(arguments[i], i);
  }
}

void TracingMode::dispatch(torch_ext::OperatorCall& call) {
  // Only the results of a backward pass inside the region matter: its inputs are already known.
  const torch_ext::BackwardState backward = torch_ext::BackwardState::current();
  const bool region_code = backward.id == backward_id_;
  if (!region_code && backward.accumulates) {
    trace_.refuse(
        "it calls backward(), whose gradients a recomputation would add again; use "
        "torch::autograd::grad");
  }
  differentiated_ = differentiated_ || !region_code;
  uint64_t digest = call.digest();
  std::vector<torch_ext::WeakStorage> storages;
  call.for_each_input([&](at::Tensor& tensor, bool written) {
    if (region_code) {
      if (!known_.contains(torch_ext::tensor_id(tensor))) introduce(tensor);
      digest = mix(digest, known_.at(torch_ext::tensor_id(tensor)).number);
      substitute(tensor);
      digest = mix(mix_tensor(digest, tensor), check_filled(tensor, call.op(), written));
      if (written && !is_made_here(tensor)) before_write(tensor);
    }
    if (torch_ext::has_plain_storage(tensor)) storages.push_back(torch_ext::weak_storage(tensor));
  });
  if (region_code) {
    step(call, digest);
  } else {
    call.run();
  }
  const bool allocates =
      region_code && torch_ext::name_of(call.op()).find("empty") != std::string::npos;
  call.for_each_result([&](const at::Tensor& result) {
    if (allocates && result.is_cpu() && torch_ext::has_plain_storage(result))
      unfilled_.insert(torch_ext::storage_id(result));
    note_new_memory(result, storages);
    if (!known_.contains(torch_ext::tensor_id(result)))
      remember(result, region_code ? next_number_++ : UINT64_MAX);
  });
}

bool TracingMode::substitute(at::Tensor& tensor) const {
  const auto found = known_.find(torch_ext::tensor_id(tensor));
  if (found == known_.end()) return false;
  if (found->second.replacement.defined()) tensor = found->second.replacement;
  return true;
}

void TracingMode::remember(const at::Tensor& tensor, uint64_t number, at::Tensor replacement) {
  if (replacement.defined()) remember(replacement, number);
  known_.try_emplace(torch_ext::tensor_id(tensor),
                     Known{torch_ext::weak_tensor(tensor), number, std::move(replacement)});
}

/// Numbers a tensor that no operator has returned. It may still be an alias, such as `.data()`
/// makes.
void TracingMode::introduce(const at::Tensor& tensor) {
  if (torch_ext::has_plain_storage(tensor) && is_made_here(tensor))
    return remember(tensor, next_number_++);
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (tensor.requires_grad() && !trace_.arguments[i].requires_grad)
      continue;  // that is a detached alias
    if (argument_locations_[i].holds(tensor)) return remember(tensor, i);
    // The region also reaches the caller's tensor in another way, for example as a member.
    if (trace_.arguments[i].location.holds(tensor)) {
      return remember(tensor, i,
                      tensor.requires_grad() ? arguments_[i] : arguments_[i].tensor_data());
    }
  }
  remember(tensor, next_number_++, on_outside_tensor(tensor));
}

uint64_t TracingMode::check_filled(const at::Tensor& tensor, torch_ext::Operator op, bool written) {
  if (unfilled_.empty() || !torch_ext::has_plain_storage(tensor) || torch_ext::reads_no_data(op) ||
      unfilled_.erase(torch_ext::storage_id(tensor)) == 0 || written) {
    return 0;
  }
  const at::Tensor bytes = torch_ext::storage_bytes(tensor);
  if (bytes.nbytes() > OpTrace::kSmall) return torch_ext::fingerprint(bytes);
  on_filled_tensor(bytes);
  return 0;
}

bool TracingMode::is_made_here(const at::Tensor& tensor) const {
  if (torch_ext::has_plain_storage(tensor))
    return made_here_.contains(torch_ext::storage_id(tensor));
  const auto is_this = [&](const OpTrace::TensorRef& seen) { return seen.location.holds(tensor); };
  return std::ranges::none_of(trace_.outside, is_this) &&
         std::ranges::none_of(trace_.arguments, is_this);
}

void TracingMode::note_new_memory(const at::Tensor& result,
                                  std::span<const torch_ext::WeakStorage> inputs) {
  if (!torch_ext::has_plain_storage(result)) return;
  torch_ext::StorageId storage = torch_ext::storage_id(result);
  if (std::ranges::none_of(
          inputs, [&](const auto& input) { return torch_ext::storage_id(input) == storage; })) {
    made_here_.try_emplace(storage, torch_ext::weak_storage(result));
  }
}

}  // namespace deepshard::activation

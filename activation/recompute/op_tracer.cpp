#include <deepshard/activation/recompute/op_tracer.h>
#include <deepshard/precision/fp8/linear_override.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/storages.h>

namespace deepshard::activation {

void OpTracer::note_saved(const at::Tensor& tensor) {
  if (torch_ext::has_plain_storage(tensor))
    saved_.try_emplace(torch_ext::storage_id(tensor), torch_ext::weak_storage(tensor));
}

at::Tensor OpTracer::on_outside_tensor(const at::Tensor& outside) {
  trace_.outside.emplace_back(outside);
  // Small tensors without gradients may be statistics that later change undetectably, or constants
  // that each pass creates anew.
  if (!outside.requires_grad() && torch_ext::has_plain_storage(outside) &&
      !torch_ext::is_sharded(outside) && !precision::LinearOverride::is_overridden(outside) &&
      outside.storage().nbytes() <= OpTrace::kSmall) {
    copy_storage(outside);
  }
  return {};
}

void OpTracer::before_write(const at::Tensor& tensor) {
  if (!torch_ext::has_plain_storage(tensor)) {
    trace_.refuse(
        "it edits a sparse or quantized tensor from outside in place; do that outside the region");
  }
  copy_storage(tensor).written = true;
}

void OpTracer::step(torch_ext::OperatorCall& call, uint64_t digest) {
  const std::optional<at::Generator> generator = call.generator();
  trace_.steps.push_back(
      {call.op(), digest, generator ? torch_ext::state_of(*generator) : at::Tensor()});
  // cuDNN keeps its own state for dropout, and draws it anew after the generator has been set. The
  // recomputation sets it, so the forward pass must too.
  if (generator && !generator->device().is_cpu() && torch_ext::is_recurrent(call.op()))
    torch_ext::set_state(*generator, trace_.steps.back().random_state);
  trace_.addresses_storage =
      trace_.addresses_storage || torch_ext::name_of(call.op()) == "aten::as_strided";
  call.for_each_input([&](const at::Tensor& tensor, bool written) {
    if (written && torch_ext::has_plain_storage(tensor) &&
        saved_.contains(torch_ext::storage_id(tensor)))
      trace_.needed_steps = trace_.steps.size();
  });
  call.run();
}

OpTrace::Copy& OpTracer::copy_storage(const at::Tensor& tensor) {
  torch_ext::StorageId storage = torch_ext::storage_id(tensor);
  if (!trace_.copies.contains(storage)) {
    trace_.copies.emplace(storage, OpTrace::Copy{torch_ext::weak_storage(tensor),
                                                 torch_ext::storage_bytes(tensor).clone(), false});
  }
  return trace_.copies.at(storage);
}

}  // namespace deepshard::activation

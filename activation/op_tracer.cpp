#include <deepshard/activation/op_tracer.h>
#include <deepshard/device/generators.h>
#include <deepshard/device/linears.h>
#include <deepshard/device/storages.h>

namespace deepshard::activation {

void OpTracer::note_saved(const at::Tensor& tensor) {
  if (device::has_plain_storage(tensor))
    saved_.try_emplace(tensor.storage().unsafeGetStorageImpl(), device::weak_storage(tensor));
}

at::Tensor OpTracer::meet(const at::Tensor& outside) {
  trace_.outside.emplace_back(outside);
  // These are statistics that change later without a trace, or constants that each pass makes anew.
  if (!outside.requires_grad() && device::has_plain_storage(outside) &&
      !device::is_sharded(outside) && !device::LinearScope::covers(outside) &&
      outside.storage().nbytes() <= OpTrace::kSmall) {
    copy_storage(outside);
  }
  return {};
}

void OpTracer::before_write(const at::Tensor& tensor) {
  if (!device::has_plain_storage(tensor)) {
    trace_.refuse(
        "it edits a sparse or quantized tensor from outside in place; do that outside the region");
  }
  copy_storage(tensor).written = true;
}

void OpTracer::step(device::OperatorCall& call, uint64_t digest) {
  const std::optional<at::Generator> generator = call.generator();
  trace_.steps.push_back(
      {call.op(), digest, generator ? device::state_of(*generator) : at::Tensor()});
  // cuDNN keeps its own state for dropout, and draws it anew after the generator has been set. The
  // replay sets it, so the first pass must too.
  if (generator && !generator->device().is_cpu() && device::is_recurrent(call.op()))
    device::set_state(*generator, trace_.steps.back().random_state);
  trace_.addresses_storage =
      trace_.addresses_storage || device::name_of(call.op()) == "aten::as_strided";
  call.for_each_input([&](const at::Tensor& tensor, bool written) {
    if (written && device::has_plain_storage(tensor) &&
        saved_.contains(tensor.storage().unsafeGetStorageImpl()))
      trace_.needed_steps = trace_.steps.size();
  });
  call.run();
}

OpTrace::Copy& OpTracer::copy_storage(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (!trace_.copies.contains(storage)) {
    trace_.copies.emplace(storage, OpTrace::Copy{device::weak_storage(tensor),
                                                 device::storage_bytes(tensor).clone(), false});
  }
  return trace_.copies.at(storage);
}

}  // namespace deepshard::activation

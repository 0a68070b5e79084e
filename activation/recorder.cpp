#include <deepshard/activation/recorder.h>
#include <deepshard/device/generators.h>
#include <deepshard/device/linears.h>
#include <deepshard/device/storages.h>

namespace deepshard::activation {

void Recorder::note_saved(const at::Tensor& tensor) {
  if (device::has_plain_storage(tensor))
    saved_.try_emplace(tensor.storage().unsafeGetStorageImpl(), device::storage_name(tensor));
}

at::Tensor Recorder::meet(const at::Tensor& outside) {
  tape_.outside.emplace_back(outside);
  // These are statistics that change later without a trace, or constants that each pass makes anew.
  if (!outside.requires_grad() && device::has_plain_storage(outside) &&
      !device::is_intermittent(outside) && !device::LinearScope::covers(outside) &&
      outside.storage().nbytes() <= Tape::kSmall) {
    copy_storage(outside);
  }
  return {};
}

void Recorder::before_write(const at::Tensor& tensor) {
  if (!device::has_plain_storage(tensor)) {
    tape_.refuse(
        "it edits a sparse or quantized tensor from outside in place; do that outside the region");
  }
  copy_storage(tensor).written = true;
}

void Recorder::step(device::OperatorCall& call, uint64_t digest) {
  const std::optional<at::Generator> generator = call.generator();
  tape_.steps.push_back(
      {call.op(), digest, generator ? device::state_of(*generator) : at::Tensor()});
  // cuDNN keeps its own state for dropout, and draws it anew after the generator has been set. The
  // replay sets it, so the first pass must too.
  if (generator && !generator->device().is_cpu() && device::is_recurrent(call.op()))
    device::set_state(*generator, tape_.steps.back().random_state);
  tape_.addresses_storage =
      tape_.addresses_storage || device::name_of(call.op()) == "aten::as_strided";
  call.for_each_input([&](const at::Tensor& tensor, bool written) {
    if (written && device::has_plain_storage(tensor) &&
        saved_.contains(tensor.storage().unsafeGetStorageImpl()))
      tape_.needed_steps = tape_.steps.size();
  });
  call.run();
}

Tape::Copy& Recorder::copy_storage(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (!tape_.copies.contains(storage)) {
    tape_.copies.emplace(storage, Tape::Copy{device::storage_name(tensor),
                                             device::storage_bytes(tensor).clone(), false});
  }
  return tape_.copies.at(storage);
}

}  // namespace deepshard::activation

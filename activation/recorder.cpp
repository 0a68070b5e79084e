#include <deepshard/activation/recorder.h>
#include <deepshard/device/generators.h>

namespace deepshard::activation {
namespace {

// Outside storages up to this size are copied even if they are only read. They are statistics that
// change later without a trace, or constants that each pass makes anew.
constexpr size_t kLargestCopiedRead = size_t{64} << 10;

}  // namespace

at::Tensor Recorder::meet(const at::Tensor& outside) {
  tape_.outside.emplace_back(outside);
  if (!outside.requires_grad() && device::has_plain_storage(outside) &&
      outside.storage().nbytes() <= kLargestCopiedRead) {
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

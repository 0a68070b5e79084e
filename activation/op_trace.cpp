#include <deepshard/activation/op_trace.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/backward_pass.h>

namespace deepshard::activation {

OpTrace::TensorRef::TensorRef(const at::Tensor& tensor)
    : location(tensor),
      stamp(tensor),
      sampled_hash(device::sampled_hash(tensor)),
      requires_grad(tensor.requires_grad()),
      leaf(tensor.is_leaf()) {}

const OpTrace::Copy* OpTrace::copy_of(const device::Location& location) const {
  const auto& view = location.view();
  const auto found = view ? copies.find(view->storage._unsafe_get_target()) : copies.end();
  return found == copies.end() ? nullptr : &found->second;
}

size_t OpTrace::hook_count() const {
  size_t count = 0;
  for (const auto* tensors : {&arguments, &outside}) {
    for (const TensorRef& seen : *tensors) count += device::hook_count(seen.location.origin());
  }
  return count;
}

void OpTrace::refuse(std::string_view why) const { fail("checkpoint of {}: {}", region, why); }

}  // namespace deepshard::activation

#include <deepshard/activation/recompute/op_trace.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/backward_pass.h>
#include <deepshard/torch_ext/identity.h>

namespace deepshard::activation {

OpTrace::TensorRef::TensorRef(const at::Tensor& tensor)
    : location(tensor),
      stamp(tensor),
      sampled_hash(torch_ext::sampled_hash(tensor)),
      requires_grad(tensor.requires_grad()),
      leaf(tensor.is_leaf()) {}

const OpTrace::Copy* OpTrace::copy_of(const torch_ext::Location& location) const {
  const auto& view = location.view();
  const auto found = view ? copies.find(torch_ext::storage_id(view->storage)) : copies.end();
  return found == copies.end() ? nullptr : &found->second;
}

size_t OpTrace::hook_count() const {
  size_t count = 0;
  for (const auto* tensors : {&arguments, &outside}) {
    for (const TensorRef& seen : *tensors) count += torch_ext::hook_count(seen.location.origin());
  }
  return count;
}

void OpTrace::refuse(std::string_view why) const { fail("checkpoint of {}: {}", region, why); }

}  // namespace deepshard::activation

#include <deepshard/activation/tape.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/backward_pass.h>

namespace deepshard::activation {

Tape::Sighting::Sighting(const at::Tensor& tensor)
    : location(tensor),
      stamp(tensor),
      glimpse(device::glimpse(tensor)),
      requires_grad(tensor.requires_grad()),
      leaf(tensor.is_leaf()) {}

const Tape::Copy* Tape::copy_of(const device::Location& location) const {
  const auto& view = location.view();
  const auto found = view ? copies.find(view->storage._unsafe_get_target()) : copies.end();
  return found == copies.end() ? nullptr : &found->second;
}

size_t Tape::hook_count() const {
  size_t count = 0;
  for (const auto* sightings : {&arguments, &outside}) {
    for (const Sighting& seen : *sightings) count += device::hook_count(seen.location.origin());
  }
  return count;
}

void Tape::refuse(std::string_view why) const { fail("checkpoint of {}: {}", region, why); }

}  // namespace deepshard::activation

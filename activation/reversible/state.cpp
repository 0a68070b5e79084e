#include <ATen/ops/cat.h>
#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/activation/reversible/state.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/versions.h>
#include <fmt/ranges.h>

namespace deepshard::reversible {
namespace {

/// Returns the scale, which is undefined for an additive coupling, and the shift.
std::pair<at::Tensor, at::Tensor> terms_of(CouplingFn coupling_fn, const at::Tensor& half,
                                           const at::Tensor& change, int64_t dim) {
  std::vector<int64_t> wanted = half.sizes().vec();
  if (coupling_fn != CouplingFn::add) wanted[c10::maybe_wrap_dim(dim, half.dim())] *= 2;
  if (change.sizes() != wanted)
    fail("a coupling's branch returned the shape [{}], but must return [{}]",
         fmt::join(change.sizes(), ", "), fmt::join(wanted, ", "));
  if (coupling_fn == CouplingFn::add) return {{}, change};
  const std::vector<at::Tensor> halves = change.to(half.dtype()).chunk(2, dim);
  return {coupling_fn == CouplingFn::scale_by_exp ? halves[0].exp() : halves[0].add(2).sigmoid(),
          halves[1]};
}

}  // namespace

at::ScalarType state_type(at::ScalarType type) { return c10::promoteTypes(type, at::kFloat); }

at::ScalarType type_for(const torch::nn::Module& module, const at::Tensor& values) {
  for (const at::Tensor& param : module.parameters()) {
    if (param.is_floating_point() && param.element_size() == 2) return param.scalar_type();
  }
  return state_type(values.scalar_type());
}

State halves_of(const at::Tensor& full, int64_t dim) {
  if (!full.is_floating_point() || !torch_ext::has_plain_storage(full))
    fail("a coupling needs a dense tensor of floats");
  if (dim < -full.dim() || dim >= full.dim() || full.size(dim) % 2 != 0)
    fail("a coupling cannot halve the shape [{}] along dimension {}; it needs an even size there",
         fmt::join(full.sizes(), ", "), dim);
  State halves = full.tensor_split(2, dim);
  for (at::Tensor& half : halves)
    half =
        half.to(state_type(full.scalar_type()), false, /*copy=*/true, full.suggest_memory_format());
  return halves;
}

at::Tensor joined(const State& state, int64_t dim) {
  return state.size() == 1 ? state[0] : at::cat(state, dim);
}

at::Tensor run_on(const Call& call, const at::Tensor& input, at::ScalarType type) {
  // A nested region would mistake a reconstructed argument for an edited one.
  const activation::NoCheckpointGuard no_checkpoint;
  const torch_ext::VersionStamp stamp(input);
  at::Tensor result = call.run(input.to(type));
  if (!result.defined()) fail("{} has returned no tensor", call.module->name());
  if (stamp.edited())
    fail("{} edits its input in place, so that a reversible block cannot rebuild it; edit a clone",
         call.module->name());
  return result;
}

at::Tensor mixed(CouplingFn coupling_fn, const at::Tensor& half, const at::Tensor& change,
                 int64_t dim) {
  const auto [scale, shift] = terms_of(coupling_fn, half, change, dim);
  return (scale.defined() ? half.mul(scale) : half).add(shift);
}

at::Tensor unmixed(CouplingFn coupling_fn, const at::Tensor& half, const at::Tensor& change,
                   int64_t dim) {
  const auto [scale, shift] = terms_of(coupling_fn, half, change, dim);
  return scale.defined() ? half.sub(shift).div(scale) : half.sub(shift);
}

}  // namespace deepshard::reversible

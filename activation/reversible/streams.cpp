#include <ATen/ops/cat.h>
#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/activation/reversible/streams.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/versions.h>
#include <fmt/ranges.h>

namespace deepshard::reversible {
namespace {

/// The scale, which is undefined for a sum, and the shift.
std::pair<at::Tensor, at::Tensor> terms_of(CouplingFn coupling_fn, const at::Tensor& stream,
                                           const at::Tensor& change, int64_t dim) {
  std::vector<int64_t> wanted = stream.sizes().vec();
  if (coupling_fn != CouplingFn::add) wanted[c10::maybe_wrap_dim(dim, stream.dim())] *= 2;
  if (change.sizes() != wanted)
    fail("a coupling's branch returned the shape [{}], but must return [{}]",
         fmt::join(change.sizes(), ", "), fmt::join(wanted, ", "));
  if (coupling_fn == CouplingFn::add) return {{}, change};
  const std::vector<at::Tensor> halves = change.to(stream.dtype()).chunk(2, dim);
  return {coupling_fn == CouplingFn::scale_by_exp ? halves[0].exp() : halves[0].add(2).sigmoid(),
          halves[1]};
}

}  // namespace

at::ScalarType stream_type(at::ScalarType type) { return c10::promoteTypes(type, at::kFloat); }

at::ScalarType type_for(const torch::nn::Module& module, const at::Tensor& values) {
  for (const at::Tensor& weight : module.parameters()) {
    if (weight.is_floating_point() && weight.element_size() == 2) return weight.scalar_type();
  }
  return stream_type(values.scalar_type());
}

Streams halves_of(const at::Tensor& whole, int64_t dim) {
  if (!whole.is_floating_point() || !torch_ext::has_plain_storage(whole))
    fail("a coupling needs a dense tensor of floats");
  if (dim < -whole.dim() || dim >= whole.dim() || whole.size(dim) % 2 != 0)
    fail("a coupling cannot halve the shape [{}] along dimension {}; it needs an even size there",
         fmt::join(whole.sizes(), ", "), dim);
  Streams halves = whole.tensor_split(2, dim);
  for (at::Tensor& half : halves)
    half = half.to(stream_type(whole.scalar_type()), false, /*copy=*/true,
                   whole.suggest_memory_format());
  return halves;
}

at::Tensor joined(const Streams& streams, int64_t dim) {
  return streams.size() == 1 ? streams[0] : at::cat(streams, dim);
}

at::Tensor run_on(const Call& call, const at::Tensor& stream, at::ScalarType type) {
  // Inner regions would take a rebuilt argument for an edited one.
  const activation::NoCheckpointGuard direct;
  const torch_ext::VersionStamp stamp(stream);
  at::Tensor result = call.run(stream.to(type));
  if (!result.defined()) fail("{} has returned no tensor", call.module->name());
  if (stamp.edited())
    fail("{} edits its input in place, so that a reversible block cannot rebuild it; edit a clone",
         call.module->name());
  return result;
}

at::Tensor mixed(CouplingFn coupling_fn, const at::Tensor& stream, const at::Tensor& change,
                 int64_t dim) {
  const auto [scale, shift] = terms_of(coupling_fn, stream, change, dim);
  return (scale.defined() ? stream.mul(scale) : stream).add(shift);
}

at::Tensor unmixed(CouplingFn coupling_fn, const at::Tensor& stream, const at::Tensor& change,
                   int64_t dim) {
  const auto [scale, shift] = terms_of(coupling_fn, stream, change, dim);
  return scale.defined() ? stream.sub(shift).div(scale) : stream.sub(shift);
}

}  // namespace deepshard::reversible

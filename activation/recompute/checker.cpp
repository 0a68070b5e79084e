#include <c10/util/ScopeExit.h>
#include <deepshard/activation/recompute/checker.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/identity.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

bool have_equal_bits(const at::Tensor& now, const at::Tensor& original) {
  return original.defined() && torch_ext::has_plain_storage(now) &&
         now.sizes() == original.sizes() && now.dtype() == original.dtype() &&
         now.device() == original.device() &&
         torch_ext::element_bytes(now).equal(torch_ext::element_bytes(original));
}

/// Matmuls and convolutions save their inputs before they compute, and are worth cutting short.
/// Another operator may have saved a tensor that it has yet to fill, as rrelu does.
bool is_matmul(torch_ext::Operator op) {
  constexpr std::array kNames{"aten::linear", "aten::addmm",   "aten::mm",    "aten::matmul",
                              "aten::bmm",    "aten::baddbmm", "aten::einsum"};
  const std::string& name = torch_ext::name_of(op);
  return name.starts_with("aten::conv") || std::ranges::count(kNames, name) > 0;
}

}  // namespace

at::Tensor MutatedInputCopies::at(const torch_ext::Location& location) {
  const OpTrace::Copy* copy = trace_.copy_of(location);
  const auto& view = location.view();
  if (copy == nullptr || !view) return {};
  at::Tensor& bytes = scratch_[copy];
  if (!bytes.defined()) bytes = copy->written ? copy->bytes.clone() : copy->bytes;
  // The recomputation must cast the same operands as the forward pass.
  if (precision::is_parameter(torch_ext::storage_id(view->storage)))
    precision::mark_parameter(bytes);
  return view->geometry.over(bytes);
}

void RecomputeChecker::dispatch(torch_ext::OperatorCall& call) {
  if (ended_) {
    call.for_each_input([&](at::Tensor& tensor, bool /*written*/) {
      if (substitute(tensor)) return;
      if (at::Tensor original = originals_.at(torch_ext::Location(tensor)); original.defined())
        tensor = std::move(original);
    });
    return call.run();
  }
  if (is_region_code()) running_ = call.op();
  stop_if_due();
  TracingMode::dispatch(call);
  stop_if_due();
}

void RecomputeChecker::stop_soon() {
  stopping_ = true;
  if (!in_step_ || is_matmul(running_)) stop_if_due();
}

/// An exception must not cross a backward pass inside the region, because LibTorch would lose count
/// of the running backward passes.
void RecomputeChecker::stop_if_due() {
  if (!stopping_ || ended_ || steps_ < trace_.needed_steps || !is_region_code()) return;
  end();
  has_stopped_ = true;
  torch_ext::saved_tensor_backend().unwind();
  throw Done{};  // NOLINT(bugprone-std-exception-baseclass)
}

void RecomputeChecker::on_filled_tensor(const at::Tensor& bytes) {
  if (fills_ == trace_.fills.size() || trace_.fills[fills_].numel() != bytes.numel())
    fail_mismatch(
        "reads a new tensor of another size than in the forward pass; pass whatever changes as an "
        "argument");
  bytes.copy_(trace_.fills[fills_++]);
}

at::Tensor RecomputeChecker::on_outside_tensor(const at::Tensor& outside) {
  const OpTrace::TensorRef* recorded =
      outside_seen_ < trace_.outside.size() ? &trace_.outside[outside_seen_++] : nullptr;
  const at::Tensor original =
      recorded != nullptr ? originals_.at(recorded->location) : at::Tensor();
  const auto name = [&] {
    return fmt::format("a tensor of shape [{}]", fmt::join(outside.sizes(), ", "));
  };
  if (recorded == nullptr ||
      (!recorded->location.holds(outside) && !have_equal_bits(outside, original))) {
    fail_mismatch(fmt::format(
        "reads {} that the forward pass did not; pass tensors that change as arguments", name()));
  }
  if (!original.defined() && recorded->was_edited(outside)) {
    end();
    trace_.refuse(
        fmt::format("{} that it reads, perhaps a parameter, was edited in place before backward; "
                    "edit it afterwards, or edit a clone",
                    name()));
  }
  if (!original.defined() && outside.requires_grad() == recorded->requires_grad) return {};
  return torch_ext::detached_alias(original.defined() ? original : outside, recorded->requires_grad,
                                   recorded->leaf);
}

void RecomputeChecker::step(torch_ext::OperatorCall& call, uint64_t digest) {
  if (steps_ == trace_.steps.size()) fail_mismatch("comes after the end of the forward pass");
  const OpTrace::Step& traced = trace_.steps[steps_];
  if (traced.op != call.op()) {
    fail_mismatch(fmt::format(
        "takes the place of {}; take the same path both times, and fill caches before the region",
        torch_ext::name_of(traced.op)));
  }
  if (traced.digest != digest) {
    fail_mismatch(
        "has other tensors, shapes or settings than in the forward pass; pass whatever changes, "
        "modules included, as arguments");
  }
  ++steps_;
  std::optional<torch_ext::GeneratorGuard> restore_generator;
  if (const std::optional<at::Generator> generator = call.generator();
      generator && traced.random_state.defined()) {
    if (std::ranges::count(rewound_, *generator) == 0)
      restore_generator.emplace(std::array{*generator});
    torch_ext::set_state(*generator, traced.random_state);
  }
  in_step_ = true;
  const auto leave = c10::make_scope_exit([this] { in_step_ = false; });
  call.run();
}

void RecomputeChecker::fail_mismatch(std::string_view how) {
  end();
  trace_.refuse(
      fmt::format("the recomputation differs from the forward pass: its operator {}, {}, {}",
                  steps_ + 1, torch_ext::name_of(running_), how));
}

}  // namespace deepshard::activation

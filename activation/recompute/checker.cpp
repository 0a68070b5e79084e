#include <c10/util/ScopeExit.h>
#include <deepshard/activation/recompute/checker.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/identity.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

bool have_equal_bits(const at::Tensor& now, const at::Tensor& past) {
  return past.defined() && torch_ext::has_plain_storage(now) && now.sizes() == past.sizes() &&
         now.dtype() == past.dtype() && now.device() == past.device() &&
         torch_ext::element_bytes(now).equal(torch_ext::element_bytes(past));
}

/// These save their inputs first, and are worth cutting short. Another operator may have saved a
/// tensor that it has yet to fill, as rrelu does.
bool is_product(torch_ext::Operator op) {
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
  // The replay must cast the same operands as the first pass.
  if (precision::is_parameter(torch_ext::storage_id(view->storage)))
    precision::mark_parameter(bytes);
  return view->geometry.over(bytes);
}

void RecomputeChecker::dispatch(torch_ext::OperatorCall& call) {
  if (ended_) {
    call.for_each_input([&](at::Tensor& tensor, bool /*written*/) {
      if (substitute(tensor)) return;
      if (at::Tensor past = past_.at(torch_ext::Location(tensor)); past.defined())
        tensor = std::move(past);
    });
    return call.run();
  }
  if (is_own_code()) running_ = call.op();
  stop_if_due();
  TracingMode::dispatch(call);
  stop_if_due();
}

void RecomputeChecker::stop_soon() {
  stopping_ = true;
  if (!in_step_ || is_product(running_)) stop_if_due();
}

/// An exception must not cross a backward pass inside the region: LibTorch would lose count of
/// them.
void RecomputeChecker::stop_if_due() {
  if (!stopping_ || ended_ || steps_ < trace_.needed_steps || !is_own_code()) return;
  end();
  throw Done{};  // NOLINT(bugprone-std-exception-baseclass)
}

void RecomputeChecker::meet_filled(const at::Tensor& bytes) {
  if (fills_ == trace_.fills.size() || trace_.fills[fills_].numel() != bytes.numel())
    differ(
        "reads a new tensor of another size than in the first pass; pass whatever changes as an "
        "argument");
  bytes.copy_(trace_.fills[fills_++]);
}

at::Tensor RecomputeChecker::meet(const at::Tensor& outside) {
  const OpTrace::TensorRef* seen = met_ < trace_.outside.size() ? &trace_.outside[met_++] : nullptr;
  const at::Tensor past = seen != nullptr ? past_.at(seen->location) : at::Tensor();
  const auto name = [&] {
    return fmt::format("a tensor of shape [{}]", fmt::join(outside.sizes(), ", "));
  };
  if (seen == nullptr || (!seen->location.holds(outside) && !have_equal_bits(outside, past))) {
    differ(fmt::format(
        "reads {} that the first pass did not; pass tensors that change as arguments", name()));
  }
  if (!past.defined() && seen->was_edited(outside)) {
    end();
    trace_.refuse(
        fmt::format("{} that it reads, perhaps a weight, was edited in place before backward; edit "
                    "it afterwards, or edit a clone",
                    name()));
  }
  if (!past.defined() && outside.requires_grad() == seen->requires_grad) return {};
  return torch_ext::detached_alias(past.defined() ? past : outside, seen->requires_grad,
                                   seen->leaf);
}

void RecomputeChecker::step(torch_ext::OperatorCall& call, uint64_t digest) {
  if (steps_ == trace_.steps.size()) differ("comes after the end of the first pass");
  const OpTrace::Step& first = trace_.steps[steps_];
  if (first.op != call.op()) {
    differ(fmt::format(
        "takes the place of {}; take the same path both times, and fill caches before the region",
        torch_ext::name_of(first.op)));
  }
  if (first.digest != digest) {
    differ(
        "has other tensors, shapes or settings than in the first pass; pass whatever changes, "
        "modules included, as arguments");
  }
  ++steps_;
  std::optional<torch_ext::GeneratorGuard> present;
  if (const std::optional<at::Generator> generator = call.generator();
      generator && first.random_state.defined()) {
    if (std::ranges::count(rewound_, *generator) == 0) present.emplace(std::array{*generator});
    torch_ext::set_state(*generator, first.random_state);
  }
  in_step_ = true;
  const auto leave = c10::make_scope_exit([this] { in_step_ = false; });
  call.run();
}

void RecomputeChecker::differ(std::string_view how) {
  end();
  trace_.refuse(fmt::format("the replay differs from the first pass: its operator {}, {}, {}",
                            steps_ + 1, torch_ext::name_of(running_), how));
}

}  // namespace deepshard::activation

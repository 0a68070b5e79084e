#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/engine/step/pending_step.h>

namespace deepshard {
namespace engine {

PendingStep::PendingStep(Update known, const kernels::ClipOptions& rule,
                         const DeviceStats& measures, Mesh mesh)
    : update_(known), rule_(rule), checks_(measures.checks), mesh_(std::move(mesh)) {
  std::vector<at::Tensor> parts{at::stack({measures.loss, measures.squares, measures.faults})};
  for (const device::DeferredAsserts::Check& check : checks_)
    parts.push_back(check.failed.to(at::kDouble));
  figures_ = at::cat(parts);
  if (figures_.is_cpu()) return;
  const at::Device where = figures_.device();
  figures_ =
      device::empty_pinned(figures_.sizes(), at::kDouble).copy_(figures_, /*non_blocking=*/true);
  copied_ = device::Event(device::current_stream(where));
}

const Update& PendingStep::update() {
  read();
  return update_;
}

const kernels::StepDecision& PendingStep::decision() {
  read();
  return decision_;
}

bool PendingStep::has_fault() {
  read();
  return has_fault_;
}

const std::string& PendingStep::own_fault() {
  read();
  return own_fault_;
}

void PendingStep::detach() {
  const std::scoped_lock lock(mutex_);
  mesh_.reset();
}

void PendingStep::read() {
  const std::scoped_lock lock(mutex_);
  if (!figures_.defined()) return;
  if (!mesh_) fail("the engine failed before it could finish step {}", update_.step);
  copied_.synchronize();
  mesh_->check();
  const auto* figure = figures_.const_data_ptr<double>();
  decision_ = kernels::decide_step(rule_, figure[1], figure[2]);
  update_.loss = figure[0] * rule_.share;
  update_.grad_norm = decision_.norm;
  update_.skipped = decision_.applies == 0;
  has_fault_ = figure[2] != 0;
  figure += 3;
  for (const auto& [failed, reason] : std::exchange(checks_, {})) {
    for (int64_t i = 0; i < failed.numel(); ++i, ++figure) {
      if (*figure != 0 && own_fault_.empty()) own_fault_ = reason(i);
    }
  }
  figures_.reset();
  mesh_.reset();
}

}  // namespace engine

Update StepResult::operator*() const { return *operator->(); }

const Update* StepResult::operator->() const {
  if (!outcome_) fail("that step made no update; test its result before reading it");
  if (!outcome_->has_fault()) return &outcome_->update();
  fail(
      "step {} was not applied: {}", outcome_->update().step,
      outcome_->own_fault().empty() ? "a check has failed on another rank" : outcome_->own_fault());
}

}  // namespace deepshard

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/engine/step/pending_step.h>

namespace deepshard {
namespace engine {

PendingStep::PendingStep(Update known, const kernels::ClipOptions& clipping,
                         const DeviceStats& stats, Mesh mesh)
    : update_(std::move(known)),
      clipping_(clipping),
      checks_(stats.checks),
      mesh_(std::move(mesh)) {
  std::vector<at::Tensor> parts{at::stack({stats.loss, stats.squares, stats.faults})};
  for (const device::DeferredAsserts::Check& check : checks_)
    parts.push_back(check.failed.to(at::kDouble));
  stats_ = at::cat(parts);
  if (stats_.is_cpu()) return;
  const at::Device where = stats_.device();
  stats_ = device::empty_pinned(stats_.sizes(), at::kDouble).copy_(stats_, /*non_blocking=*/true);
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

const std::string& PendingStep::local_fault() {
  read();
  return local_fault_;
}

void PendingStep::detach() {
  const std::scoped_lock lock(mutex_);
  mesh_.reset();
}

void PendingStep::read() {
  const std::scoped_lock lock(mutex_);
  if (!stats_.defined()) return;
  if (!mesh_) fail("the engine failed before it could finish step {}", update_.step);
  copied_.synchronize();
  mesh_->check();
  const auto* stat = stats_.const_data_ptr<double>();
  decision_ = kernels::decide_step(clipping_, stat[1], stat[2]);
  update_.loss = stat[0] * clipping_.share + update_.aux_loss.value_or(0);
  update_.grad_norm = decision_.norm;
  update_.skipped = decision_.applies == 0;
  has_fault_ = stat[2] != 0;
  stat += 3;
  for (const auto& [failed, reason] : std::exchange(checks_, {})) {
    for (int64_t i = 0; i < failed.numel(); ++i, ++stat) {
      if (*stat != 0 && local_fault_.empty()) local_fault_ = reason(i);
    }
  }
  stats_.reset();
  mesh_.reset();
}

}  // namespace engine

Update StepResult::operator*() const { return *operator->(); }

const Update* StepResult::operator->() const {
  if (!pending_) fail("that call took no optimizer step; test its result before reading it");
  if (!pending_->has_fault()) return &pending_->update();
  fail("step {} was not applied: {}", pending_->update().step,
       pending_->local_fault().empty() ? "a check has failed on another rank"
                                       : pending_->local_fault());
}

}  // namespace deepshard

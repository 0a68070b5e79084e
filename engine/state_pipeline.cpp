// The engine's part in a pipeline's batches.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/state.h>

#include <sstream>

namespace deepshard {
namespace {

using pipeline::Task;

/// Of the micro-batches that count, each times its count. Undefined if this rank has none.
at::Tensor weighted_losses(const pipeline::Runner::Result& result, const pipeline::Batch& batch) {
  std::vector<at::Tensor> losses;
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    if (batch.counts[i] != 0)
      losses.push_back(
          result.outputs[i].front().reshape({}).to(at::kDouble).mul(batch.counts[i].value_or(1)));
  }
  return losses.empty() ? at::Tensor() : at::stack(losses);
}

}  // namespace

pipeline::Runner& Engine::State::runner() const {
  if (!runner_)
    fail("the model is not a deepshard::Pipeline; train it with forward, backward and step");
  return *runner_;
}

pipeline::Batch Engine::State::begin_batch(Task task, std::span<const MicroBatch> micro) {
  check_not_failed();
  if (task == Task::train || task == Task::reference) {
    if (!at::GradMode::is_enabled()) fail("a pipeline cannot train while gradients are disabled");
    if (shards->gatherer->has_open_scope())
      fail("the weights cannot be updated inside with_whole_weights; leave it first");
  }
  pipeline::Batch batch = runner().agree(task, micro);
  comm::fail_together(
      mesh.world(),
      [&] {
        for (size_t i = 0; i < micro.size(); ++i) {
          const std::optional<int64_t> count = batch.counts[i];
          if (count.value_or(0) < 0 || count.has_value() != batch.counts.front().has_value())
            fail("give every micro-batch a count of 0 or more, or give none a count");
          if (micro[i].count && micro[i].count != count)
            fail(
                "micro-batch {} has a count that its last stage, which reads the counts, does not "
                "have",
                i);
        }
      },
      "the counts");
  return batch;
}

pipeline::Runner::Result Engine::State::run_batch(
    Task task, const pipeline::Batch& batch, const Scope& forward,
    const std::function<void(const at::Tensor&, int64_t)>& backward) {
  const auto place = [&](const pipeline::Values& values) {
    return engine::place(shards->device, values);
  };
  try {
    return runner().run(task, batch,
                        {forward, place, backward, shards->batch_norm ? mesh.data() : Group()});
  } catch (const std::exception& fault) {
    // Transfers are under way, and only this stage may know.
    failure_ = comm::message_of(fault);
    if (dynamic_cast<const comm::GroupError*>(&fault) != nullptr) {
      mesh.world().abort(*failure_);
      throw;
    }
    mesh.world().abort(fmt::format("rank {} failed in pipeline stage {}: {}", mesh.world().rank(),
                                   mesh.pipeline().rank(), *failure_));
    throw Error(*failure_);
  }
}

StepResult Engine::State::train_batch(std::span<const MicroBatch> micro, const Scope& forward,
                                      bool verified) {
  const pipeline::Batch batch = begin_batch(verified ? Task::reference : Task::train, micro);
  const kernels::CpuOptionsGuard cpu_guard(cpu_options);
  if (!verified) verifier_.reset();
  const at::Tensor plain_losses = verified ? reference(batch) : at::Tensor();

  const double replayed = store->log().recompute_seconds();
  pipeline::Runner::Result result =
      run_batch(Task::train, batch, forward, [&](const at::Tensor& root, int64_t i) {
        run_backward(root, {batch.counts[i]}, window_.micro_batches() + 1 == std::ssize(micro));
        window_.end_micro_batch();
        shards->grad_guard->disarm();
      });
  result.times.recompute = store->log().recompute_seconds() - replayed;
  times_to_log_.add(result.times);
  times_to_report_.add(result.times);
  if (verified)
    attempt(engine::Phase::verify,
            [&] { verifier_->check_forward(weighted_losses(result, batch), plain_losses); });

  StepResult update = flush();
  if (config.wall_clock_breakdown && counters_.step % config.steps_per_print.value_or(1) == 0) {
    std::istringstream table(take_report(times_to_log_).to_string());
    for (std::string line; std::getline(table, line);) reporter.log_lines({line});
  }
  return update;
}

at::Tensor Engine::State::reference(const pipeline::Batch& batch) {
  start_verifying();
  at::Tensor losses;
  const Scope forward = [&](const std::function<void()>& work) { verifier_->plain_forward(work); };
  const auto backward = [&](const at::Tensor& root, int64_t i) {
    if (root.defined() && batch.counts[i] != 0)
      verifier_->plain_backward(root, static_cast<double>(batch.counts[i].value_or(1)),
                                loss_factor(), runner().source());
  };
  attempt(engine::Phase::verify, [&] {
    const torch_ext::BackwardThreadGuard thread(mesh.world().supports_async());
    verifier_->run_reference([&] {
      losses = weighted_losses(run_batch(Task::reference, batch, forward, backward), batch);
    });
  });
  return losses;
}

pipeline::Runner::Result Engine::State::infer(Task task, const pipeline::Batch& batch,
                                              const Scope& forward) {
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;  // parents first
  for (const auto& module : shards->model->modules())
    modes.emplace_back(module, module->is_training());
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [module, training] : modes) {
      if (module->is_training() != training) module->train(training);
    }
  });
  shards->model->eval();
  const at::NoGradGuard no_grad;
  const kernels::CpuOptionsGuard cpu_guard(cpu_options);
  return run_batch(task, batch, forward);
}

double Engine::State::eval_batch(std::span<const MicroBatch> micro, const Scope& forward) {
  const pipeline::Batch batch = begin_batch(Task::evaluate, micro);
  const at::Tensor losses = weighted_losses(infer(Task::evaluate, batch, forward), batch);
  // One rank of each tensor group speaks for it.
  std::array<double, 3> sums{0, 0, batch.counts.front() ? 1.0 : 0.0};
  if (losses.defined() && mesh.tensor().rank() == 0) {
    sums[0] = losses.sum().item<double>();
    for (const std::optional<int64_t> count : batch.counts)
      sums[1] += static_cast<double>(count.value_or(1));
  }
  mesh.check();
  mesh.world().all_reduce(at::from_blob(sums.data(), {3}, at::kDouble), {"eval_batch: the loss"});
  if (sums[2] != 0 && sums[2] != mesh.world().size())
    fail<comm::AllRanksError>(
        "eval_batch got counts on only some ranks; give them on all, or on none");
  return sums[0] / sums[1];
}

std::vector<pipeline::Values> Engine::State::predict_batch(std::span<const MicroBatch> micro,
                                                           const Scope& forward) {
  return infer(Task::predict, begin_batch(Task::predict, micro), forward).outputs;
}

PipelineReport Engine::State::pipeline_report() {
  check_not_failed();
  runner();
  return take_report(times_to_report_);
}

PipelineReport Engine::State::take_report(pipeline::StageTimers& times) const {
  return std::exchange(times, {}).report(*shards->stage, mesh.pipeline(), shards->device,
                                         config.wall_clock_breakdown);
}

}  // namespace deepshard

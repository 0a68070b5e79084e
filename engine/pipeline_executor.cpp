#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/checkpoints/tensor_codec.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/features/undivided_model.h>
#include <deepshard/engine/pipeline_executor.h>

#include <sstream>

namespace deepshard::engine {
namespace {

using pipeline::Task;

/// Returns each loss times its count, for the micro-batches whose count is not 0. The tensor is
/// undefined if this rank has none.
at::Tensor weighted_losses(const pipeline::Runner::Result& result, const pipeline::Batch& batch) {
  std::vector<at::Tensor> losses;
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    if (batch.counts[i] != 0)
      losses.push_back(
          result.outputs[i].front().reshape({}).to(at::kDouble).mul(batch.counts[i].value_or(1)));
  }
  return losses.empty() ? at::Tensor() : at::stack(losses);
}

/// Collective. Returns the values that one of the stages has passed.
pipeline::Values values_of_stage(const pipeline::Values& mine, int stage, const Group& stages) {
  const auto count =
      comm::gather_numbers(stages, std::array{std::ssize(mine)}, "verify: the micro-batch")[stage];
  pipeline::Values values(count);
  for (size_t i = 0; i < values.size(); ++i) {
    const bool sends = stages.rank() == stage && mine[i].defined();
    const std::string bytes = comm::gather_text(
        stages, sends ? checkpoints::encode_tensor(mine[i]) : "", "verify: the micro-batch")[stage];
    if (!bytes.empty()) values[i] = checkpoints::decode_tensor(bytes);
  }
  return values;
}

}  // namespace

PipelineExecutor::PipelineExecutor(const Environment& environment, ShardedModel& model,
                                   Passes& passes, const GradAccumulator& accumulator,
                                   Verify& verify, ExpertBalance& balance, FailureGuard& guard)
    : environment_(environment),
      model_(model),
      passes_(passes),
      accumulator_(accumulator),
      verify_(verify),
      balance_(balance),
      guard_(guard),
      runner_(*model.built().stage, *model.view().torch_module(), environment.config.pipeline,
              environment.mesh, group_options(environment.config), model.device()) {}

void PipelineExecutor::accumulate(std::span<const MicroBatch> micro, bool verified) {
  const pipeline::Batch batch = begin_batch(verified ? Task::reference : Task::train, micro);
  const kernels::CpuOptionsGuard cpu_options(environment_.cpu_options);
  if (balance_.balances()) measure_expert_load(batch);
  if (!verified) verify_.stop(false);
  Verifier* const verifier = verified ? &verify_.start(accumulator_) : nullptr;
  const at::Tensor plain_losses = verified ? run_reference(batch, *verifier) : at::Tensor();

  const activation::CheckpointLog& checkpointing = passes_.store().log();
  const double recomputed = checkpointing.recompute_seconds();
  pipeline::Runner::Result result =
      run_batch(Task::train, batch, forward_, [&](const at::Tensor& root, int64_t i) {
        passes_.backward(root, {batch.counts[i]},
                         accumulator_.micro_batches() + 1 == std::ssize(micro));
        passes_.end_micro_batch();
      });
  result.times.recompute = checkpointing.recompute_seconds() - recomputed;
  times_to_log_.add(result.times);
  times_to_report_.add(result.times);
  if (verified)
    guard_.run(Phase::verify,
               [&] { verifier->check_forward(weighted_losses(result, batch), plain_losses); });
}

void PipelineExecutor::measure_expert_load(const pipeline::Batch& batch) {
  const at::NoGradGuard no_grad;
  size_t next = 0;
  run_batch(Task::evaluate, batch, [&](const std::function<void()>& work) {
    balance_.measure({batch.counts[next++]}, [&] { forward_(work); });
  });
  guard_.run(Phase::forward, [&] { balance_.finish_measuring(); });
}

void PipelineExecutor::verify_undivided(const Pipeline& undivided, const MicroBatch& given) {
  const Group& stages = environment_.mesh.pipeline();
  const MicroBatch micro{given.inputs, given.targets};
  const pipeline::Batch batch = begin_batch(Task::reference, {&micro, 1});
  guard_.run(Phase::verify, [&] {
    const pipeline::LayerList layers(undivided);
    std::map<size_t, std::shared_ptr<torch::nn::Module>> by_origin;
    UndividedModel::Modules modules;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      if (layers.origin_of(layer) != layer) continue;
      by_origin[layer] = layers.make(layer, 0);
      if (by_origin[layer]) modules.emplace_back(layers[layer].name, by_origin[layer]);
    }
    const auto whole_loss = [&] {
      pipeline::LayerIO io{place(model_.device(), values_of_stage(micro.inputs, 0, stages))};
      const pipeline::Values targets =
          place(model_.device(), values_of_stage(micro.targets, stages.size() - 1, stages));
      for (size_t layer = 0; layer < layers.size(); ++layer)
        io = layers.run(layer, by_origin[layers.origin_of(layer)].get(), std::move(io), targets);
      return io.flow.front();
    };
    UndividedModel whole(model_, environment_, modules);
    whole.compare(whole_loss, [&] {
      const pipeline::Runner::Result result =
          run_batch(Task::reference, batch, std::bind_front(&UndividedModel::run_split, &whole),
                    [&](const at::Tensor& root, int64_t) {
                      whole.add_split_gradients(root, runner_.source());
                    });
      return result.outputs.empty() ? at::Tensor() : result.outputs.front().front();
    });
  });
}

void PipelineExecutor::log_times(int64_t step) {
  const Config& config = environment_.config;
  if (!config.wall_clock_breakdown || step % config.steps_per_print.value_or(1) != 0) return;
  std::istringstream table(take_report(times_to_log_).to_string());
  for (std::string line; std::getline(table, line);) environment_.log(line);
}

double PipelineExecutor::eval_batch(std::span<const MicroBatch> micro) {
  const Mesh& mesh = environment_.mesh;
  const pipeline::Batch batch = begin_batch(Task::evaluate, micro);
  const at::Tensor losses = weighted_losses(infer(Task::evaluate, batch), batch);
  // Only one rank of those that share a loss contributes it.
  std::array<double, 3> sums{0, 0, batch.counts.front() ? 1.0 : 0.0};
  if (losses.defined() && mesh.tensor().rank() == 0 && mesh.sequence().rank() == 0) {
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

std::vector<pipeline::Values> PipelineExecutor::predict_batch(std::span<const MicroBatch> micro) {
  return infer(Task::predict, begin_batch(Task::predict, micro)).outputs;
}

pipeline::Batch PipelineExecutor::begin_batch(Task task, std::span<const MicroBatch> micro) {
  guard_.check_not_failed();
  if (task == Task::train || task == Task::reference) {
    if (!at::GradMode::is_enabled()) fail("a pipeline cannot train while gradients are disabled");
    if (model_.gatherer().has_open_scope())
      fail("the parameters cannot be updated inside with_whole_weights; leave it first");
  }
  pipeline::Batch batch = runner_.agree(task, micro);
  comm::fail_together(
      environment_.mesh.world(),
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

pipeline::Runner::Result PipelineExecutor::run_batch(Task task, const pipeline::Batch& batch,
                                                     const Forward& forward,
                                                     const Backward& backward) {
  const Mesh& mesh = environment_.mesh;
  const auto to_device = [&](const pipeline::Values& values) {
    return place(model_.device(), values);
  };
  const comm::CallLog::Scope logged(task == Task::train ? passes_.call_log() : nullptr);
  try {
    return runner_.run(
        task, batch,
        {forward, to_device, backward, model_.batch_norm() ? mesh.data_and_sequence() : Group()});
  } catch (const std::exception& fault) {
    // Transfers are under way, and only this stage may know of the fault.
    guard_.abort(fault, fmt::format("pipeline stage {}", mesh.pipeline().rank()));
    if (dynamic_cast<const comm::GroupError*>(&fault) != nullptr) throw;
    throw Error(comm::message_of(fault));
  }
}

/// Runs the batch as plain training would, and returns its losses.
at::Tensor PipelineExecutor::run_reference(const pipeline::Batch& batch, Verifier& verifier) {
  const Forward forward = [&](const std::function<void()>& work) { verifier.plain_forward(work); };
  const Backward backward = [&](const at::Tensor& root, int64_t i) {
    if (root.defined() && (batch.counts[i] != 0 || environment_.mesh.expert().size() > 1))
      verifier.plain_backward(root, static_cast<double>(batch.counts[i].value_or(1)),
                              passes_.loss_factor({}), runner_.source());
  };
  at::Tensor losses;
  guard_.run(Phase::verify, [&] {
    const torch_ext::BackwardThreadGuard thread(environment_.mesh.world().supports_async());
    verifier.run_reference([&] {
      losses = weighted_losses(run_batch(Task::reference, batch, forward, backward), batch);
    });
  });
  return losses;
}

pipeline::Runner::Result PipelineExecutor::infer(Task task, const pipeline::Batch& batch) {
  const auto restore = c10::make_scope_exit([modes = model_.view().modes()] { modes->restore(); });
  model_.view().torch_module()->eval();
  const at::NoGradGuard no_grad;
  const kernels::CpuOptionsGuard cpu_options(environment_.cpu_options);
  return run_batch(task, batch, forward_);
}

PipelineReport PipelineExecutor::take_report(pipeline::StageTimers& times) const {
  return std::exchange(times, {}).report(*model_.built().stage, environment_.mesh.pipeline(),
                                         model_.device(), environment_.config.wall_clock_breakdown);
}

}  // namespace deepshard::engine

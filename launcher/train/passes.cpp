#include <ATen/ops/from_blob.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/passes.h>

#include <cmath>
#include <numeric>

namespace deepshard::launcher {
namespace {

using Samples = std::vector<int64_t>;

at::Tensor loss_of(Job& job, const Samples& samples) {
  return job.engine->forward(&Plugin::loss, job.work.plugin.get(), job.work.plugin->batch(samples));
}

/// Only the first and the last pipeline stage read data.
MicroBatch for_this_stage(Job& job, const Samples& samples) {
  const Group& stages = job.engine->mesh().pipeline();
  const bool reads = stages.rank() == 0 || stages.rank() + 1 == stages.size();
  return reads ? micro_batch_of(*job.work.plugin, samples) : MicroBatch();
}

/// Returns the sum over all ranks of these micro-batches' losses, each multiplied by its count.
double total_loss(Job& job, const std::vector<std::pair<Samples, int64_t>>& counted) {
  double total = 0;
  if (job.is_pipeline()) {
    std::vector<MicroBatch> batch;
    for (const auto& [samples, count] : counted) {
      batch.emplace_back(for_this_stage(job, samples)).count = count;
      total += static_cast<double>(count);
    }
    total *= job.engine->eval_batch(batch);
  } else {
    const at::NoGradGuard no_grad;
    job.engine->model()->eval();
    for (const auto& [samples, count] : counted)
      total += loss_of(job, samples).item<double>() * static_cast<double>(count);
    job.engine->model()->train();
    job.engine->mesh().check();
  }
  job.engine->mesh().world().all_reduce(at::from_blob(&total, {1}, at::kDouble),
                                        {"the loss in eval mode"});
  const Mesh& mesh = job.engine->mesh();
  return total / mesh.tensor().size() / mesh.pipeline().size();
}

}  // namespace

MicroBatch micro_batch_of(Plugin& plugin, std::span<const int64_t> samples) {
  const std::vector<at::Tensor> all = plugin.batch(samples);
  if (all.size() < 2)
    fail("a pipeline's batch needs its inputs and then a target, but has {} tensors", all.size());
  return {{all.begin(), all.end() - 1}, {all.back()}};
}

/// A global batch is laid out as [micro-batch, rank, sample].
StepResult train_one_step(Job& job, const data::SampleOrder& order, bool verified) {
  const BatchSizes& sizes = job.engine->config().batch;
  const Group& data = job.engine->mesh().data();
  Samples samples(sizes.micro);
  std::vector<MicroBatch> batch;
  for (int64_t micro = 0; micro < sizes.accumulation; ++micro) {
    int64_t position = job.samples + (micro * data.size() + data.rank()) * sizes.micro;
    for (int64_t& sample : samples) sample = order[position++];
    if (job.is_pipeline()) {
      batch.push_back(for_this_stage(job, samples));
      continue;
    }
    if (verified) {
      job.engine->verify(&Plugin::loss, job.work.plugin.get(), job.work.plugin->batch(samples));
    } else {
      job.engine->backward(loss_of(job, samples));
    }
    if (StepResult result = job.engine->step()) return result;
  }
  return verified ? job.engine->verify_batch(batch) : job.engine->train_batch(batch);
}

double evaluate(Job& job) {
  constexpr size_t kMostAtOnce = 64;
  const Group& data = job.engine->mesh().data();
  const int64_t micro = job.engine->config().batch.micro;
  const int64_t count = job.held_out_samples;
  std::vector<std::pair<Samples, int64_t>> counted;
  double total = 0;
  for (int64_t round = 0; round < count; round += data.size() * micro) {
    if (counted.size() == kMostAtOnce) total += total_loss(job, std::exchange(counted, {}));
    // Stage 3 needs every rank in every pass, so one that has no sample left repeats the last.
    const int64_t first = round + data.rank() * micro;
    const int64_t local_count = std::clamp<int64_t>(count - first, 0, micro);
    Samples& samples =
        counted.emplace_back(Samples(std::max<int64_t>(local_count, 1)), local_count).first;
    std::iota(samples.begin(), samples.end(), job.training_samples + std::min(first, count - 1));
  }
  return (total + total_loss(job, counted)) / static_cast<double>(count);
}

bool gives_finite_loss(Job& job, int64_t sample) {
  return std::isfinite(total_loss(job, {{{sample}, 1}}));
}

}  // namespace deepshard::launcher

#include <ATen/ops/from_blob.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/dataset.h>
#include <deepshard/launcher/train/passes.h>
#include <deepshard/torch_ext/generators.h>

#include <cmath>
#include <numeric>

namespace deepshard::launcher {
namespace {

/// One of this rank's micro-batches.
struct Share {
  Samples samples;
  bool counts = true;
};

/// Returns this rank's micro-batches of `samples`. Stage 3 needs every rank in every pass, so a
/// rank that has no sample left repeats one, which does not count.
std::vector<Share> shares_of(const Job& job, const Samples& samples) {
  const Group& data = job.engine->mesh().data();
  const int64_t micro = job.engine->config().batch.micro;
  const int64_t rounds = (std::ssize(samples) - 1) / (micro * data.size()) + 1;
  const std::vector<Samples> slots = divide_samples(samples, rounds * data.size(), micro, job.work);
  std::vector<Share> shares;
  for (int64_t round = 0; round < rounds; ++round) {
    const Samples& own = slots[round * data.size() + data.rank()];
    shares.push_back(own.empty() ? Share{{samples.back()}, false} : Share{own});
  }
  return shares;
}

/// Returns the number of items that a micro-batch's loss is the mean of.
int64_t count_of(const Job& job, const Share& share, const std::vector<at::Tensor>& batch) {
  if (!share.counts) return 0;
  return job.work.is_language_model() ? batch.back().ne(data::kIgnored).sum().item<int64_t>()
                                      : std::ssize(share.samples);
}

/// Only the first and the last pipeline stage read data.
std::vector<MicroBatch> for_this_stage(Job& job, const std::vector<Share>& shares, bool counted) {
  const Group& stages = job.engine->mesh().pipeline();
  std::vector<MicroBatch> batches(shares.size());
  if (stages.rank() > 0 && stages.rank() + 1 < stages.size()) return batches;
  for (size_t i = 0; i < shares.size(); ++i) {
    batches[i] = micro_batch_of(*job.work.plugin, shares[i].samples);
    if (counted) batches[i].count = count_of(job, shares[i], batches[i].targets);
  }
  return batches;
}

/// The engine reads the experts' load from the graph if that is the step's only one, and has all
/// layers.
bool must_measure_load(const Engine& engine, size_t micro_batches) {
  return engine.has_balancing_loss() &&
         (micro_batches > 1 ||
          !std::ranges::all_of(engine.model()->parameters(), &at::Tensor::requires_grad));
}

/// Compares a model that several ranks divide with a second one in one piece.
void verify_split(Job& job, const Share& share) {
  Engine& engine = *job.engine;
  const Mesh& mesh = engine.mesh();
  if (!is_divided(mesh)) return;
  const torch_ext::GeneratorGuard generators(torch_ext::default_generators({&job.device, 1}));
  const std::unique_ptr<Plugin> second = job.work.make_second();
  const std::shared_ptr<torch::nn::Module> undivided =
      second->build(mesh.undivided(), engine.config());
  if (job.is_pipeline())
    return engine.verify_undivided(std::dynamic_pointer_cast<Pipeline>(undivided),
                                   micro_batch_of(*job.work.plugin, share.samples));
  const std::vector<at::Tensor> batch =
      engine::place(job.device, job.work.plugin->batch(share.samples));
  engine.verify_undivided(undivided, [&](const torch::nn::Module& model) {
    return (&model == undivided.get() ? second : job.work.plugin)->loss(batch);
  });
}

/// Returns two sums over all ranks: of the losses, each multiplied by its count, and of the counts.
std::array<double, 2> total_loss(Job& job, const std::vector<Share>& shares) {
  const Mesh& mesh = job.engine->mesh();
  std::array<double, 2> sums{};
  if (job.is_pipeline()) {
    const std::vector<MicroBatch> batches = for_this_stage(job, shares, true);
    for (const MicroBatch& batch : batches) sums[1] += static_cast<double>(batch.count.value_or(0));
    sums[0] = job.engine->eval_batch(batches) * sums[1];
  } else {
    const at::NoGradGuard no_grad;
    job.engine->model()->eval();
    for (const Share& share : shares) {
      const std::vector<at::Tensor> batch = job.work.plugin->batch(share.samples);
      const auto count = static_cast<double>(count_of(job, share, batch));
      sums[0] +=
          job.engine->forward(&Plugin::loss, job.work.plugin.get(), batch).item<double>() * count;
      sums[1] += count;
    }
    job.engine->model()->train();
    mesh.check();
  }
  if (mesh.tensor().rank() > 0 || mesh.sequence().rank() > 0 || mesh.pipeline().rank() > 0)
    sums = {};
  mesh.world().all_reduce(at::from_blob(sums.data(), {2}, at::kDouble), {"the loss in eval mode"});
  return sums;
}

}  // namespace

MicroBatch micro_batch_of(Plugin& plugin, std::span<const int64_t> samples) {
  const std::vector<at::Tensor> all = plugin.batch(samples);
  if (all.size() < 2)
    fail("a pipeline's batch needs its inputs and then a target, but has {} tensors", all.size());
  return {{all.begin(), all.end() - 1}, {all.back()}};
}

StepResult train_one_step(Job& job, const Samples& samples, bool verified) {
  const std::vector<Share> shares = shares_of(job, samples);
  // Otherwise all micro-batches weigh the same.
  const bool counted = job.work.layout != Workload::Layout::uniform ||
                       std::ssize(samples) < job.engine->config().batch.global;
  if (verified) verify_split(job, shares.front());
  if (job.is_pipeline()) {
    const std::vector<MicroBatch> batches = for_this_stage(job, shares, counted);
    return verified ? job.engine->verify_batch(batches) : job.engine->train_batch(batches);
  }
  Plugin* const plugin = job.work.plugin.get();
  const auto read = [&](const Share& share) {
    std::vector<at::Tensor> batch = plugin->batch(share.samples);
    const BackwardOptions options{counted ? std::optional(count_of(job, share, batch))
                                          : std::nullopt};
    return std::pair(std::move(batch), options);
  };
  for (size_t i = 0; must_measure_load(*job.engine, shares.size()) && i < shares.size(); ++i) {
    const auto [batch, options] = read(shares[i]);
    job.engine->measure_expert_load(options, &Plugin::loss, plugin, batch);
  }
  for (const Share& share : shares) {
    const auto [batch, options] = read(share);
    if (verified) {
      job.engine->verify(options, &Plugin::loss, plugin, batch);
    } else {
      job.engine->backward(job.engine->forward(&Plugin::loss, plugin, batch), options);
    }
    job.engine->step(false);
  }
  return job.engine->flush();
}

double evaluate(Job& job) {
  constexpr int64_t kRoundsAtOnce = 64;
  const int64_t at_once =
      kRoundsAtOnce * job.engine->mesh().data().size() * job.engine->config().batch.micro;
  double sum = 0;
  double count = 0;
  for (int64_t first = 0; first < job.held_out_samples; first += at_once) {
    Samples samples(std::min(at_once, job.held_out_samples - first));
    std::iota(samples.begin(), samples.end(), job.training_samples + first);
    const auto [part_sum, part_count] = total_loss(job, shares_of(job, samples));
    sum += part_sum;
    count += part_count;
  }
  return sum / count;
}

bool gives_finite_loss(Job& job, int64_t sample) {
  return std::isfinite(total_loss(job, {Share{{sample}}})[0]);
}

}  // namespace deepshard::launcher

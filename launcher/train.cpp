#include <ATen/ops/from_blob.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/launcher/job.h>
#include <deepshard/launcher/sample_order.h>

#include <cmath>
#include <numeric>

namespace deepshard::launcher {
namespace {

constexpr int kMostBadUpdatesInARow = 20;

at::Tensor loss_of(Job& job, std::span<const int64_t> samples) {
  const Batch batch = job.data->read(samples);
  return job.engine->forward(&models::LanguageModel::loss, job.model, batch.inputs, batch.targets);
}

/// A global batch is laid out as [micro-batch, rank, sample].
Update train_one_update(Job& job, const SampleOrder& order, int64_t updates_done, bool verified) {
  const BatchSizes& sizes = job.engine->config().batch;
  const Group& data = job.engine->mesh().data();
  std::vector<int64_t> samples(sizes.micro);
  for (int64_t micro = 0;; ++micro) {
    int64_t position =
        updates_done * sizes.global + (micro * data.size() + data.rank()) * sizes.micro;
    for (int64_t& sample : samples) sample = order[position++];
    if (verified) {
      const Batch batch = job.data->read(samples);
      job.engine->verify(&models::LanguageModel::loss, job.model, batch.inputs, batch.targets);
    } else {
      job.engine->backward(loss_of(job, samples));
    }
    if (const std::optional<Update> update = job.engine->step()) return *update;
  }
}

double evaluate(Job& job) {
  const at::NoGradGuard no_grad;
  job.model->eval();
  const Group& data = job.engine->mesh().data();
  const int64_t micro = job.engine->config().batch.micro;
  const int64_t count = job.data->held_out_samples();
  double total = 0;
  for (int64_t round = 0; round < count; round += data.size() * micro) {
    // Stage 3 needs every rank in every pass, so one that has no sample left repeats the last.
    const int64_t first = round + data.rank() * micro;
    const int64_t own = std::clamp<int64_t>(count - first, 0, micro);
    std::vector<int64_t> samples(std::max<int64_t>(own, 1));
    std::iota(samples.begin(), samples.end(),
              job.data->training_samples() + std::min(first, count - 1));
    total += loss_of(job, samples).item<double>() * static_cast<double>(own);
  }
  job.model->train();
  data.all_reduce(at::from_blob(&total, {1}, at::kDouble), {"the held-out loss"});
  return total / static_cast<double>(count);
}

bool has_finite_weights(Job& job) {
  const at::NoGradGuard no_grad;
  return job.engine->forward([&] {
    double sum = 0;  // finite only if every term is
    for (const at::Tensor& weight : job.model->parameters())
      sum += weight.sum(at::kFloat).item<double>();
    return std::isfinite(sum);
  });
}

void run(const TrainArguments& arguments, const Group& world) {
  Progress progress(world.rank() == 0 ? arguments.progress : ProgressStyle::silent,
                    arguments.steps());
  Job job = set_up(arguments, world, progress);
  const SampleOrder order(
      job.data->training_samples(),
      arguments.no_shuffle ? std::nullopt : std::optional<uint64_t>(arguments.seed));
  const int64_t tokens = job.engine->config().batch.global * job.data->length();
  int bad_updates = 0;
  int64_t verified = 0;  // a skipped update has nothing to compare
  for (int64_t done = 0; done < arguments.steps(); ++done) {
    const auto start = std::chrono::steady_clock::now();
    const Update update = train_one_update(job, order, done, verified < arguments.verify);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    progress.advance(update.step, update.loss, tokens, seconds.count());

    if (verified < arguments.verify) {
      verified += update.skipped ? 0 : 1;
      if (verified == arguments.verify || update.step == arguments.steps()) {
        progress.say(
            verified == 0
                ? "warning: nothing was verified, because every update was skipped"
                : fmt::format("verified: the first {} updates equal plain training", verified));
      }
    }
    const bool last = update.step == arguments.steps();
    std::optional<double> eval_loss;
    if (last && job.data->held_out_samples() > 0) {
      eval_loss = evaluate(job);
      progress.say(fmt::format("held-out loss {:.4f}", *eval_loss));
    }
    const bool sound =
        !last || (has_finite_weights(job) && std::isfinite(update.loss + eval_loss.value_or(0)));
    comm::fail_together(job.engine->mesh().world(), [&] {
      if (job.metrics) job.metrics->write(update, seconds.count(), eval_loss);
      if (!sound)
        fail(
            "training has diverged: the last loss or weights are not finite; lower the learning "
            "rate");
    });

    // A dynamic scale is expected to overflow, and fails by itself when it can go no lower.
    const bool adapts = update.loss_scale && job.engine->config().precision.loss_scale.fixed == 0;
    bad_updates = adapts || std::isfinite(update.grad_norm) ? 0 : bad_updates + 1;
    if (bad_updates == kMostBadUpdatesInARow || (last && bad_updates > 1)) {
      fail<comm::SharedError>(
          "training has diverged: the last {} gradients were not finite; lower the learning rate",
          bad_updates);
    }
  }
}

}  // namespace

int train(const TrainArguments& arguments) {
  const Group world = Group::world();
  try {
    run(arguments, world);
    return 0;
  } catch (const comm::SharedError& fault) {
    if (world.rank() == 0) fmt::print(stderr, "deepshard: error: {}\n", fault.what());
    world.barrier("the error report");  // the first rank to exit makes the launcher end the others
    return kFailed;
  }
}

void print_on_first_rank(const std::string& out, const std::string& error) {
  const Group world = Group::world();
  if (world.rank() == 0) {
    fmt::print("{}", out);
    std::fflush(stdout);
    fmt::print(stderr, "{}", error);
  }
  world.barrier("the usage message");
}

}  // namespace deepshard::launcher

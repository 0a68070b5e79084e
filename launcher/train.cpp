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
Update train_one_update(Job& job, const SampleOrder& order, int64_t updates_done) {
  const BatchSizes& sizes = job.engine->config().batch;
  const Group& data = job.engine->mesh().data();
  std::vector<int64_t> samples(sizes.micro);
  for (int64_t micro = 0;; ++micro) {
    int64_t position =
        updates_done * sizes.global + (micro * data.size() + data.rank()) * sizes.micro;
    for (int64_t& sample : samples) sample = order[position++];
    job.engine->backward(loss_of(job, samples));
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
  for (int64_t first = data.rank() * micro; first < count; first += data.size() * micro) {
    std::vector<int64_t> samples(std::min(micro, count - first));
    std::iota(samples.begin(), samples.end(), job.data->training_samples() + first);
    total += loss_of(job, samples).item<double>() * static_cast<double>(samples.size());
  }
  job.model->train();
  data.all_reduce(at::from_blob(&total, {1}, at::kDouble), {"the held-out loss"});
  return total / static_cast<double>(count);
}

void require_finite_result(const Job& job, double loss) {
  // A sum is finite only if every term is.
  const auto is_finite = [](const at::Tensor& weight) {
    return std::isfinite(weight.detach().sum().item<double>());
  };
  if (!std::isfinite(loss) || !std::ranges::all_of(job.model->parameters(), is_finite)) {
    fail("training has diverged: the last loss or weights are not finite; lower the learning rate");
  }
}

void run(const TrainArguments& arguments, const Group& world) {
  Progress progress(world.rank() == 0 ? arguments.progress : ProgressStyle::silent,
                    arguments.steps);
  Job job = set_up(arguments, world, progress);
  const SampleOrder order(
      job.data->training_samples(),
      arguments.no_shuffle ? std::nullopt : std::optional<uint64_t>(arguments.seed));
  const int64_t tokens = job.engine->config().batch.global * job.data->length();
  int bad_updates = 0;
  for (int64_t done = 0; done < arguments.steps; ++done) {
    const auto start = std::chrono::steady_clock::now();
    const Update update = train_one_update(job, order, done);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    progress.advance(update.step, update.loss, tokens, seconds.count());

    const bool last = update.step == arguments.steps;
    std::optional<double> eval_loss;
    if (last && job.data->held_out_samples() > 0) {
      eval_loss = evaluate(job);
      progress.say(fmt::format("held-out loss {:.4f}", *eval_loss));
    }
    comm::fail_together(job.engine->mesh().world(), [&] {
      if (job.metrics) job.metrics->write(update, seconds.count(), eval_loss);
      if (last) require_finite_result(job, update.loss + eval_loss.value_or(0));
    });

    bad_updates = std::isfinite(update.grad_norm) ? 0 : bad_updates + 1;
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

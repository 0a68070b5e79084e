#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/ranks.h>
#include <deepshard/launcher/train/job.h>
#include <deepshard/launcher/train/passes.h>
#include <deepshard/launcher/train/run_checkpointer.h>
#include <deepshard/launcher/train/stop_request.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <thread>

namespace deepshard::launcher {
namespace {

constexpr int kMostBadUpdatesInARow = 20;

/// Collective.
bool has_finite_weights(Job& job) {
  const at::NoGradGuard no_grad;
  double sum = 0;  // finite only if every term is
  job.engine->forward([&] {
    for (const at::Tensor& weight : job.engine->model()->parameters())
      sum += weight.sum(at::kFloat).item<double>();
  });
  job.engine->mesh().world().all_reduce(at::from_blob(&sum, {1}, at::kDouble),
                                        {"the check of the weights"});
  return std::isfinite(sum);
}

class Run {
 public:
  Run(Job& job, const TrainArguments& arguments, Progress& progress)
      : job_(job),
        arguments_(arguments),
        progress_(progress),
        world_(job.engine->mesh().world()),
        saver_(job, arguments, progress),
        order_(job.training_samples,
               arguments.no_shuffle ? std::nullopt : std::optional<uint64_t>(arguments.seed)),
        to_verify_(job.step == 0 ? arguments.verify : 0) {}

  int finish() {
    if (to_verify_ < arguments_.verify)
      progress_.print("note: --verify covers only a run's first updates, so it is skipped");
    if (job_.step == arguments_.steps()) {
      progress_.print("nothing is left to train; raise --steps to go on");
      if (arguments_.saves.output && checkpoints::list(*arguments_.saves.output).empty())
        saver_.save(false);
    }
    bool stops = false;
    const int64_t first = job_.step + 1;
    while (job_.step < arguments_.steps() && !stops) {
      if (job_.is_pipeline() && job_.step == first)
        job_.engine->pipeline_report();  // that one warmed up
      stops = advance();
    }
    if (job_.is_pipeline() && job_.step >= first)
      progress_.print(job_.engine->pipeline_report().to_string());
    saver_.finish();
    if (!saver_.has_folder() && !arguments_.saves.never)
      progress_.print("the weights were not saved; a short run saves only with --output");
    if (job_.step == arguments_.steps()) return 0;
    progress_.print(fmt::format(
        "stopped on request after step {}; deepshard train {}--output {} --resume goes on",
        job_.step, is_started_rank() ? fmt::format("--ranks {} ", world_.size()) : "",
        job_.folder->path()));
    return kStopped;
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Returns whether a rank has been asked to stop.
  bool advance() {
    if (!unread_) clock_ = Clock::now();
    const bool verifies = verified_ < to_verify_;
    const StepResult result = train_one_update(job_, order_, verifies);
    ++job_.step;
    job_.samples += job_.engine->config().batch.global;
    if (unread_) record(*std::exchange(unread_, {}));

    job_.folder->renew_lock();
    const auto [stops, is_saving, is_overdue] = ask_all_ranks();
    const bool last = job_.step == arguments_.steps();
    const bool is_due = arguments_.saves.every > 0 && job_.step % arguments_.saves.every == 0;
    const bool pauses = last || stops || is_due || is_overdue;
    // A GPU would run dry while the host waited for it, so its figures are read a step late.
    if (!job_.device.is_cpu() && !pauses && !verifies) unread_ = result;
    const std::optional<double> eval_loss = unread_ ? std::nullopt : record(*result);
    if (!is_saving) saver_.finish();
    if (!pauses) return false;

    const Update update = *result;
    const bool finite = std::isfinite(update.loss + eval_loss.value_or(0));
    // With fp16, an overflow in forward may pass.
    if (!finite && !last && !stops) return false;
    if ((!finite && (last || !update.skipped)) || !has_finite_weights(job_))
      diverge("the last loss or weights are not finite");
    saver_.finish();
    if (!stops && !is_overdue && !saver_.has_folder()) return false;
    // No update will follow to show that these weights work.
    if ((last || stops) && !update.skipped && !gives_finite_loss(job_, order_[job_.samples - 1]))
      diverge("the last weights give no finite loss");
    saver_.save(/*temporary=*/!last && !stops && !is_due);
    return stops;
  }

  /// Whether any has been asked to stop, is writing a save, and finds that one is overdue.
  std::array<bool, 3> ask_all_ranks() const {
    if (arguments_.saves.never) return {};
    std::array<int64_t, 3> counts{is_asked_to_stop() ? 1 : 0, job_.engine->is_saving() ? 1 : 0,
                                  saver_.is_overdue() ? 1 : 0};
    world_.all_reduce(at::from_blob(counts.data(), {3}, at::kLong), {"the requests to stop"});
    return {counts[0] > 0, counts[1] > 0, counts[2] > 0};
  }

  /// Returns the held-out loss, after the last update.
  std::optional<double> record(const Update& update) {
    const Clock::time_point start = std::exchange(clock_, Clock::now());
    const double seconds = std::chrono::duration<double>(clock_ - start).count();
    const std::optional<int64_t> gpu_bytes = peak_bytes(job_.device);
    progress_.advance(update.step, update.loss,
                      job_.engine->config().batch.global * job_.work.length, seconds, gpu_bytes);
    const bool last = update.step == arguments_.steps();
    count_verified(update, last);
    std::optional<double> eval_loss;
    if (last && job_.held_out_samples > 0) {
      eval_loss = evaluate(job_);
      progress_.print(fmt::format("held-out loss {:.4f}", *eval_loss));
    }
    comm::fail_together(
        world_,
        [&] {
          // Every save comes after this, so none holds an update from changed data.
          for (data::WatchedFile& file : job_.work.data) file.check();
          if (job_.metrics) job_.metrics->write(update, seconds, eval_loss, gpu_bytes);
        },
        "the metrics");
    count_bad_updates(update, last);
    return eval_loss;
  }

  void count_verified(const Update& update, bool last) {
    if (verified_ == to_verify_) return;
    verified_ += update.skipped ? 0 : 1;  // a skipped update has nothing to compare
    if (verified_ < to_verify_ && !last) return;
    progress_.print(
        verified_ == 0
            ? "warning: nothing was verified, because every update was skipped"
            : fmt::format("verified: the first {} updates equal plain training", verified_));
  }

  void count_bad_updates(const Update& update, bool last) {
    // A dynamic scale is expected to overflow, and fails by itself when it can go no lower.
    const bool adapts = update.loss_scale && job_.engine->config().precision.loss_scale.fixed == 0;
    int64_t& bad = job_.work.record.bad_updates;
    bad = adapts || std::isfinite(update.grad_norm) ? 0 : bad + 1;
    if (bad >= kMostBadUpdatesInARow || (last && bad > 1))
      diverge(fmt::format("the last {} gradients were not finite", bad));
  }

  [[noreturn]] void diverge(const std::string& sign) const {
    fail<comm::AllRanksError>(
        "training has diverged: {}; lower the learning rate{}", sign,
        saver_.has_folder() ? ". This state was not saved, and earlier saves are kept" : "");
  }

  Job& job_;
  const TrainArguments& arguments_;
  Progress& progress_;
  Group world_;
  RunCheckpointer saver_;
  data::SampleOrder order_;
  int64_t to_verify_;
  int64_t verified_ = 0;
  StepResult unread_;
  Clock::time_point clock_;  // when the step began, or the one before was read
};

/// LLVM's OpenMP notes itself in a file, to detect a second copy, and a killed rank would leave
/// that.
void remove_openmp_note() {
  at::init_num_threads();
  shm_unlink(fmt::format("/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid()).c_str());
}

/// It does not throw if nobody reads it any more.
void print_line(std::string_view kind, const std::string& message) {
  std::fputs(fmt::format("deepshard: {}: {}\n", kind, message).c_str(), stderr);
}

void print_error(const std::string& message) { print_line("error", message); }

/// Of a failure that only some ranks know. The first rank to exit makes mpirun end the others, so
/// those that have it at second hand wait, and speak only if nobody has.
void report_failure(const std::exception& fault, const Group& world) {
  const auto* of_group = dynamic_cast<const comm::GroupError*>(&fault);
  if (of_group != nullptr && of_group->is_secondary())
    std::this_thread::sleep_for(std::chrono::seconds(5));
  print_error(of_group != nullptr || world.size() == 1
                  ? comm::message_of(fault)
                  : fmt::format("on rank {}: {}", world.rank(), comm::message_of(fault)));
}

}  // namespace

int train(TrainArguments arguments) {
  remove_openmp_note();
  if (!arguments.saves.never) listen_for_stop_requests();
  comm::set_long_wait_listener([](const std::string& news) { print_line("warning", news); });
  const Group world = Group::world();
  Progress progress(world.rank() == 0 ? arguments.progress : ProgressStyle::silent);
  int status = kFailed;
  try {
    const Resumption from = prepare_resumption(arguments, world);
    progress.count_to(arguments.steps());
    Job job = set_up(arguments, from, world, progress);
    try {
      status = Run(job, arguments, progress).finish();
    } catch (const comm::AllRanksError&) {
      throw;
    } catch (const std::exception& fault) {
      // At once: taking the engine down could wait for ranks that are gone.
      report_failure(fault, world);
      std::_Exit(kFailed);
    }
  } catch (const comm::AllRanksError& fault) {
    progress.end_bar();
    if (world.rank() == 0) print_error(fault.what());
  } catch (const std::exception& fault) {
    report_failure(fault, world);
    return kFailed;
  }
  world.barrier("the end of the run");
  // Slurm kills a step from which a rank exits without MPI_Finalize, and the status would be lost.
  comm::finalize_at_any_exit();
  return status;
}

void print_on_first_rank(const std::string& out, const std::string& error) {
  const Group world = Group::world();
  if (world.rank() == 0) {
    fmt::print("{}", out);
    std::fflush(stdout);
    fmt::print(stderr, "{}", error);
  }
  world.barrier("the usage message");
  comm::finalize_at_any_exit();
}

}  // namespace deepshard::launcher

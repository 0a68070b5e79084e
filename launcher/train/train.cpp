#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/sample_order.h>
#include <deepshard/launcher/devices.h>
#include <deepshard/launcher/ranks.h>
#include <deepshard/launcher/train/evaluator.h>
#include <deepshard/launcher/train/job.h>
#include <deepshard/launcher/train/passes.h>
#include <deepshard/launcher/train/resumption.h>
#include <deepshard/launcher/train/run_checkpointer.h>
#include <deepshard/launcher/train/stop_request.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <thread>

namespace deepshard::launcher {
namespace {

constexpr int kMaxBadStepsInARow = 20;

/// Collective. Returns whether the parameters are finite on all ranks.
bool has_finite_parameters(Job& job) {
  const at::NoGradGuard no_grad;
  double sum = 0;  // finite only if every term is
  job.engine->forward([&] {
    for (const at::Tensor& parameter : job.engine->model()->parameters())
      sum += parameter.sum(at::kFloat).item<double>();
  });
  job.engine->mesh().world().all_reduce(at::from_blob(&sum, {1}, at::kDouble),
                                        {"the check of the parameters"});
  return std::isfinite(sum);
}

/// The training loop, which also reports progress, saves checkpoints and detects divergence.
class Run {
 public:
  Run(Job& job, const TrainArguments& arguments, Progress& progress)
      : job_(job),
        arguments_(arguments),
        progress_(progress),
        world_(job.engine->mesh().world()),
        checkpointer_(job, arguments, progress),
        evaluator_(job, arguments, progress),
        order_(job.training_samples,
               arguments.no_shuffle ? std::nullopt : std::optional<uint64_t>(arguments.seed)),
        to_verify_(job.step == 0 ? arguments.verify : 0) {}

  int finish() {
    if (to_verify_ < arguments_.verify)
      progress_.print("note: --verify covers only a run's first steps, so it is skipped");
    if (job_.step == job_.steps) {
      progress_.print(fmt::format("nothing is left to train; raise {} to continue",
                                  arguments_.epochs ? "--epochs" : "--steps"));
      if (arguments_.saves.output && checkpoints::list(*arguments_.saves.output).empty())
        checkpointer_.save(false);
    }
    baseline_ = evaluator_.baseline();
    bool stops = false;
    const int64_t first = job_.step + 1;
    while (job_.step < job_.steps && !stops) {
      if (job_.is_pipeline() && job_.step == first)
        job_.engine->pipeline_report();  // discards the warm-up step's times
      stops = advance();
    }
    if (job_.is_pipeline() && job_.step >= first)
      progress_.print(job_.engine->pipeline_report().to_string());
    checkpointer_.finish();
    evaluator_.conclude();
    if (!checkpointer_.has_folder() && !arguments_.saves.never)
      progress_.print("the model was not saved; a short run saves only with --output");
    if (job_.step == job_.steps) return 0;
    progress_.print(
        fmt::format("stopped on request after step {}; deepshard train {}--output {} --resume "
                    "continues the run",
                    job_.step, is_started_rank() ? fmt::format("--ranks {} ", world_.size()) : "",
                    job_.folder->path()));
    return kStopped;
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// A step whose statistics may be yet to read.
  struct Taken {
    StepResult result;
    int64_t tokens = 0;
    std::optional<double> epoch{};
  };

  Taken take_step(bool verifies) {
    Samples samples(job_.epochs ? job_.epochs->step_size(job_.position)
                                : job_.engine->config().batch.global);
    for (int64_t& sample : samples) sample = order_[job_.position++];
    Taken taken{train_one_step(job_, samples, verifies)};
    ++job_.step;
    for (const int64_t sample : samples) taken.tokens += job_.work.length_of(sample);
    if (job_.epochs) taken.epoch = job_.epochs->reached(job_.position, 0);
    return taken;
  }

  /// Trains one step, and saves a checkpoint if one is due. Returns whether a rank has been asked
  /// to stop.
  bool advance() {
    if (!pending_.result) clock_ = Clock::now();
    const bool verifies = verified_ < to_verify_;
    const Taken taken = take_step(verifies);
    if (pending_.result) record(std::exchange(pending_, {}), false);

    job_.folder->renew_lock();
    const auto [stops, is_saving, is_overdue] = ask_all_ranks();
    const bool last = job_.step == job_.steps;
    const bool is_due = arguments_.saves.every > 0 && job_.step % arguments_.saves.every == 0;
    const bool evaluates = evaluator_.is_due();
    const bool may_save = last || stops || is_due || is_overdue;
    // A GPU would run out of work while the host waited for it, so its statistics are read a step
    // late.
    if (!job_.device.is_cpu() && !may_save && !verifies && !evaluates) pending_ = taken;
    const std::optional<double> eval_loss =
        pending_.result ? std::nullopt : record(taken, evaluates);
    const bool is_best = evaluator_.is_best() && checkpointer_.has_folder();
    if (!is_saving) checkpointer_.finish();
    if (!may_save && !is_best) return false;

    const Update stats = *taken.result;
    const bool finite = std::isfinite(stats.loss + eval_loss.value_or(0));
    // With fp16, an overflow in the forward pass may be transient.
    if (!finite && !last && !stops) return false;
    if ((!finite && (last || !stats.skipped)) || !has_finite_parameters(job_))
      diverge("the last loss or parameters are not finite");
    checkpointer_.finish();
    if (!stops && !is_overdue && !checkpointer_.has_folder()) return false;
    // No step will follow to show that these parameters work.
    if ((last || stops) && !stats.skipped && !gives_finite_loss(job_, order_[job_.position - 1]))
      diverge("the last parameters give no finite loss");
    checkpointer_.save(/*temporary=*/!last && !stops && !is_due, evaluator_.is_best());
    return stops;
  }

  /// Returns three flags: whether any rank has been asked to stop, whether any is writing a
  /// checkpoint, and whether any finds that a checkpoint is overdue.
  std::array<bool, 3> ask_all_ranks() const {
    if (arguments_.saves.never) return {};
    std::array<int64_t, 3> counts{is_asked_to_stop() ? 1 : 0, job_.engine->is_saving() ? 1 : 0,
                                  checkpointer_.is_overdue() ? 1 : 0};
    world_.all_reduce(at::from_blob(counts.data(), {3}, at::kLong), {"the requests to stop"});
    return {counts[0] > 0, counts[1] > 0, counts[2] > 0};
  }

  /// Reports and checks a step's statistics. If it `evaluates`, it returns the held-out loss.
  std::optional<double> record(const Taken& taken, bool evaluates) {
    const Update stats = *taken.result;
    const Clock::time_point start = std::exchange(clock_, Clock::now());
    MetricsFile::Extras extras{std::chrono::duration<double>(clock_ - start).count(), taken.epoch,
                               peak_bytes(job_.device), std::exchange(baseline_, {})};
    progress_.advance(
        {stats.step, stats.loss, taken.tokens, extras.seconds, taken.epoch, extras.gpu_bytes});
    const bool last = stats.step == job_.steps;
    count_verified(stats, last);
    if (evaluates) extras.eval_loss = evaluator_.evaluate();
    comm::fail_together(
        world_,
        [&] {
          // This precedes every checkpoint, so none includes a step on changed data.
          for (data::WatchedFile& file : job_.work.data) file.check();
          for (data::WatchedFile& file : job_.work.sources) file.check();
          if (job_.metrics) job_.metrics->write(stats, extras);
        },
        "the metrics");
    count_bad_steps(stats, last);
    return extras.eval_loss;
  }

  void count_verified(const Update& stats, bool last) {
    if (verified_ == to_verify_) return;
    verified_ += stats.skipped ? 0 : 1;  // a skipped step has nothing to compare
    if (verified_ < to_verify_ && !last) return;
    const char* const plain = is_divided(job_.engine->mesh())
                                  ? "plain training of the undivided model"
                                  : "plain training";
    progress_.print(verified_ == 0 ? "warning: nothing was verified, because every step was skipped"
                    : verified_ == 1
                        ? fmt::format("verified: the first step equals {}", plain)
                        : fmt::format("verified: the first {} steps equal {}", verified_, plain));
  }

  void count_bad_steps(const Update& stats, bool last) {
    // A dynamic scale is expected to overflow, and fails by itself when it can go no lower.
    const bool adapts = stats.loss_scale && job_.engine->config().precision.loss_scale.fixed == 0;
    int64_t& bad = job_.work.record.bad_steps;
    bad = adapts || std::isfinite(stats.grad_norm) ? 0 : bad + 1;
    if (bad >= kMaxBadStepsInARow || (last && bad > 1))
      diverge(fmt::format("the last {} gradients were not finite", bad));
  }

  [[noreturn]] void diverge(const std::string& sign) const {
    fail<comm::AllRanksError>("training has diverged: {}; lower the learning rate{}", sign,
                              checkpointer_.has_folder()
                                  ? ". This state was not saved, and earlier checkpoints are kept"
                                  : "");
  }

  Job& job_;
  const TrainArguments& arguments_;
  Progress& progress_;
  Group world_;
  RunCheckpointer checkpointer_;
  Evaluator evaluator_;
  data::SampleOrder order_;
  int64_t to_verify_;
  int64_t verified_ = 0;
  Taken pending_;
  std::optional<double> baseline_;  // until the first step has been recorded
  Clock::time_point clock_;  // when the step began, or when the previous step's result was read
};

/// LLVM's OpenMP registers itself in a shared-memory file, to detect a second copy of the library.
/// A killed rank would leave that file behind.
void remove_openmp_registration() {
  at::init_num_threads();
  shm_unlink(fmt::format("/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid()).c_str());
}

/// Prints a line to stderr. It does not throw if the reader has closed the stream.
void print_line(std::string_view kind, const std::string& message) {
  std::fputs(fmt::format("deepshard: {}: {}\n", kind, message).c_str(), stderr);
}

void print_error(const std::string& message) { print_line("error", message); }

/// Reports a failure that only some ranks know about. The first rank to exit makes mpirun end the
/// others, so ranks with a secondary error wait, and print it only if they are still running.
void report_failure(const std::exception& fault, const Group& world) {
  const auto* of_group = dynamic_cast<const comm::GroupError*>(&fault);
  if (of_group != nullptr && of_group->is_secondary())
    std::this_thread::sleep_for(std::chrono::seconds(5));
  print_error(of_group != nullptr || world.size() == 1
                  ? comm::message_of(fault)
                  : fmt::format("on rank {}: {}", world.rank(), comm::message_of(fault)));
  // The others need a moment to learn of the failure. Open MPI aborts a rank that is still waiting
  // when a peer's socket closes, with a message that would hide this one.
  if (world.size() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(500));
}

}  // namespace

int train(TrainArguments arguments) {
  remove_openmp_registration();
  if (!arguments.saves.never) listen_for_stop_requests();
  comm::set_long_wait_listener([](const std::string& message) { print_line("warning", message); });
  const Group world = Group::world();
  Progress progress(world.rank() == 0 ? arguments.progress : ProgressStyle::silent);
  int status = kFailed;
  try {
    const Resumption from = prepare_resumption(arguments, world);
    Job job = set_up(arguments, from, world, progress);
    try {
      status = Run(job, arguments, progress).finish();
    } catch (const comm::AllRanksError&) {
      throw;
    } catch (const std::exception& fault) {
      // Exit at once, because destroying the engine could wait for ranks that are gone.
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

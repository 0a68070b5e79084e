#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <deepshard/comm/failure.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/comm/transport/nccl_communicator.h>
#include <deepshard/common/fail.h>

#include <set>

namespace deepshard::comm {
namespace {

constexpr Seconds kNcclGrace(5);

/// Holds the process's communicators and their lock. NCCL allows one thread at a time for each GPU,
/// and none while a communicator is being aborted.
struct NcclUsers {
  std::mutex mutex;
  std::set<Communicator*> all;
};

NcclUsers& nccl_users() {
  static auto* const users = new NcclUsers;  // groups may outlive static objects
  return *users;
}

/// Measures elapsed time, without the time for which this process was itself stopped.
class Stopwatch {
 public:
  Seconds read() {
    const auto now = std::chrono::steady_clock::now();
    return total_ += std::min<Seconds>(now - std::exchange(last_, now), std::chrono::seconds(1));
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds total_{};
};

bool is_error(Communicator::Result result) {
  return result != Communicator::Result::success && result != Communicator::Result::in_progress;
}

std::string overdue(Seconds timeout) {
  return fmt::format(
      "NCCL did not finish within {:g} s; a rank, its GPU or the network has failed, or "
      "deepshard.timeout_seconds is too low",
      timeout.count());
}

}  // namespace

Communicator::Communicator(device::Nccl& nccl, Transport& host, Options options)
    : nccl_(nccl), options_(std::move(options)) {
  const c10::DeviceGuard on_device(options_.device);
  device::Nccl::Id id{};
  Lock lock(nccl_users().mutex);
  if (host.rank() == 0) check_result(nccl_.get_unique_id(id));
  lock.unlock();
  host.broadcast(at::from_blob(id.data(), {std::ssize(id)}, at::kByte), 0);
  lock.lock();
  nccl_users().all.insert(this);
  try {
    check_result(nccl_.init_rank(comm_, host.size(), id, host.rank()));
    await_launch(lock);
    watchdog_ = std::thread(&Communicator::run_watchdog, this);
  } catch (...) {
    release(lock);
    throw;
  }
}

Communicator::~Communicator() {
  Lock lock(nccl_users().mutex);
  try {
    close(lock);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is aborted instead
  }
  release(lock);
}

void Communicator::launch(const std::vector<Call>& calls) {
  if (calls.empty()) return;
  const device::Stream stream = device::current_stream(options_.device);
  Lock lock(nccl_users().mutex);
  throw_if_failed();
  check_result(nccl_.group_start());
  Result called = Result::success;
  for (const Call& call : calls) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): an accelerator has streams
    if (!is_error(called)) called = call(comm_, stream.value());
  }
  const Result ended = nccl_.group_end();
  check_result(is_error(called) ? called : ended);
  // Until then the stream does not have the work, and an event would not cover it.
  await_launch(lock);
  queued_.emplace_back(stream);
}

void Communicator::check() {
  const Lock lock(nccl_users().mutex);
  throw_if_failed();
  check_result(poll());
}

void Communicator::abort() {
  const Lock lock(nccl_users().mutex);
  abort_requested_ = true;
}

Communicator::Result Communicator::poll() {
  Result state = Result::success;
  const Result asked = nccl_.get_async_error(comm_, state);
  return asked == Result::success ? state : asked;
}

void Communicator::check_result(Result result) {
  if (!is_error(result)) return;
  for (Communicator* each : nccl_users().all) {
    if (each->failure_.empty()) each->failure_is_remote_ = result == Result::remote_error;
  }
  abort_all(fmt::format("NCCL failed: {}; NCCL_DEBUG=WARN shows more", nccl_.describe(result)));
  throw_if_failed();
}

void Communicator::abort_all(const std::string& cause) {
  if (failure_.empty()) failure_ = cause;
  // The aborts form one NCCL group, because each waits for kernels that may be queued behind
  // another communicator's.
  nccl_.group_start();
  // An abort also joins a launch in progress, so such a communicator comes last.
  for (const bool launching : {false, true}) {
    for (Communicator* other : nccl_users().all) {
      if (other->failure_.empty()) other->failure_ = cause;
      if (other->comm_ != nullptr && other->launching_ == launching)
        nccl_.abort(std::exchange(other->comm_, nullptr));
    }
  }
  nccl_.group_end();
}

void Communicator::throw_if_failed() const {
  if (failure_is_remote_) throw BrokenConnection(failure_);
  if (!failure_.empty()) throw Error(failure_);
}

void Communicator::await(Lock& lock, Seconds timeout, const std::function<bool()>& is_over) {
  Stopwatch stopwatch;
  for (throw_if_failed(); !is_over(); throw_if_failed()) {
    const Seconds waited = stopwatch.read();
    if (waited > timeout) throw Error(overdue(timeout));
    lock.unlock();
    if (waited < std::chrono::milliseconds(2)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      if (options_.poll_failures) options_.poll_failures();
    }
    lock.lock();
  }
}

void Communicator::await_launch(Lock& lock) {
  launching_ = true;
  try {
    await(lock, options_.timeout, [&] {
      const Result state = poll();
      check_result(state);
      return state == Result::success;
    });
    launching_ = false;
  } catch (const std::exception& error) {
    // NCCL's own thread may yet launch the work, on memory that is about to be freed.
    if (!lock.owns_lock()) lock.lock();
    abort_all(message_of(error));
    throw;
  }
}

void Communicator::run_watchdog() {
  Lock lock(nccl_users().mutex);
  Stopwatch without_progress;
  try {
    device::make_current(options_.device);
    while (!stop_.wait_for(lock, std::chrono::milliseconds(10), [&] { return stopping_; }) &&
           failure_.empty()) {
      // A launch may wait for the other ranks too, when NCCL first connects to them.
      if (queued_.empty() ? !launching_ : queued_.front().is_done()) without_progress = {};
      while (!queued_.empty() && queued_.front().is_done()) queued_.pop_front();
      check_result(poll());
      const Seconds stalled = without_progress.read();
      lock.unlock();
      options_.watch(stalled);
      lock.lock();
      const Seconds timeout =
          abort_requested_ ? std::min(kNcclGrace, options_.timeout) : options_.timeout;
      if (stalled > timeout) abort_all(overdue(timeout));
    }
  } catch (const std::exception& error) {  // asking for an event also reports a kernel's fault
    if (!lock.owns_lock()) lock.lock();
    abort_all(message_of(error));
  }
}

void Communicator::close(Lock& lock) {
  options_.poll_failures = nullptr;
  // Freeing may wait for the whole GPU, while the lock keeps every watchdog from its deadline.
  await(lock, Seconds::max(), [] {
    return std::ranges::all_of(nccl_users().all, [](const Communicator* each) {
      return each->queued_.empty() || each->comm_ == nullptr;
    });
  });
  if (abort_requested_) return;
  stopping_ = true;
  if (is_error(nccl_.finalize(comm_))) return;
  Result state = Result::success;
  await(lock, kNcclGrace, [&] { return (state = poll()) != Result::in_progress; });
  if (state != Result::success) return;
  // Destroying blocks until every other rank has released the communicator too, so first wait for
  // their farewells. If some are missing, this rank is leaving early, and must stay free to notify
  // its other groups.
  await(lock, kNcclGrace, options_.leave);
  nccl_.destroy(std::exchange(comm_, nullptr));
}

void Communicator::release(Lock& lock) {
  if (comm_ != nullptr) nccl_.abort(std::exchange(comm_, nullptr));
  nccl_users().all.erase(this);
  stopping_ = true;
  lock.unlock();
  stop_.notify_all();
  if (watchdog_.joinable()) watchdog_.join();
}

}  // namespace deepshard::comm

#include <c10/core/StreamGuard.h>
#include <deepshard/comm/work.h>
#include <deepshard/common/host_language.h>

namespace deepshard::comm {

bool WorkImpl::Turn::is_over() const {
  return !ended.valid() || ended.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void WorkImpl::Turn::await() const {
  if (is_over()) return;
  const std::shared_ptr<CollectiveMonitor> awaited = monitor.lock();
  const CollectiveMonitor::Blocked blocked(awaited.get());
  wait_interruptibly([&](auto time) { return ended.wait_for(time) == std::future_status::ready; });
}

WorkImpl::WorkImpl(std::shared_ptr<CollectiveMonitor> monitor, at::Device where,
                   device::Stream stream, std::function<void()> work)
    : work_(std::move(work)),
      stream_(stream),
      caller_(device::current_stream(where)),
      called_(caller_),
      turn_{promise_.get_future().share(), monitor} {
  if (caller_) previous_ = last_turn(&turn_);
}

WorkImpl::Turn WorkImpl::last_turn(const Turn* next) {
  static std::mutex mutex;
  static auto* const last = new Turn;  // groups may outlive static objects
  const std::scoped_lock lock(mutex);
  return next != nullptr ? std::exchange(*last, *next) : *last;
}

void WorkImpl::await_all_turns() { last_turn(nullptr).await(); }

void WorkImpl::await_turn() const { previous_.await(); }

void WorkImpl::run(bool on_worker_thread) {
  std::exception_ptr error;
  try {
    if (on_worker_thread && caller_) device::make_current(caller_->device());
    if (previous_.ended.valid()) previous_.ended.wait();
    const c10::OptionalStreamGuard on_stream(stream_);
    called_.await();
    try {
      work_();
    } catch (...) {  // a part of it may have been queued
      error = std::current_exception();
    }
    finished_ = device::Event(stream_);
  } catch (...) {
    if (!error) error = std::current_exception();
  }
  if (!caller_) work_ = nullptr;  // before any waiter sees that it is done
  error ? promise_.set_exception(error) : promise_.set_value();
}

bool WorkImpl::is_done() const { return turn_.is_over() && finished_.is_done(); }

void WorkImpl::wait() {
  turn_.await();
  finished_.await();
  release();
  turn_.ended.get();
}

void WorkImpl::precede() const {
  turn_.ended.get();
  finished_.await();
}

/// Releases the tensors, after ordering the caller's stream behind the work. The allocator knows
/// only that stream, and may reuse the memory on it at once.
void WorkImpl::release() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!work_) return;
  try {
    finished_.await(caller_);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed for good
  }
  work_ = nullptr;
}

}  // namespace deepshard::comm

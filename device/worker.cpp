#include <deepshard/common/host_language.h>
#include <deepshard/device/worker.h>
#include <deepshard/torch_ext/threads.h>

#include <utility>

namespace deepshard::device {

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Worker::post(std::function<void()> job) {
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    if (!thread_.joinable()) thread_ = std::thread(&Worker::serve, this);
  }
  changed_.notify_all();
}

void Worker::wait_until_idle() {
  wait_interruptibly([this](auto time) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, time, [this] { return jobs_.empty(); });
  });
}

void Worker::serve() {
  torch_ext::use_single_thread();
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    std::function<void()> job = std::exchange(jobs_.front(), nullptr);
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    jobs_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace deepshard::device

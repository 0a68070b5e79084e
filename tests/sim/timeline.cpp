#include <c10/core/impl/alloc_cpu.h>
#include <deepshard/tests/sim/timeline.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace deepshard::testing::sim {
namespace {

constexpr int kPoison = 0xFF;  // NaN in every floating type

void merge(Clock& into, const Clock& other) {
  for (int i = 0; i < kStreams; ++i) into[i] = std::max(into[i], other[i]);
}

}  // namespace

Timeline& Timeline::instance() {
  static auto* const timeline = new Timeline;  // tensors may outlive static objects
  return *timeline;
}

int& Timeline::current_stream() {
  thread_local int stream = 0;
  return stream;
}

void* Timeline::allocate(size_t bytes, bool pinned) {
  if (bytes == 0) return nullptr;
  auto* memory = static_cast<std::byte*>(std::memset(c10::alloc_cpu(bytes), kPoison, bytes));
  const std::scoped_lock lock(mutex_);
  Block& block = blocks_[memory] = {bytes, pinned, current_stream(), {}};
  // A caching allocator hands out memory that its stream's earlier work may still be using.
  if (!pinned)
    block.uses.push_back({{memory, memory + bytes, true}, block.stream, advance(block.stream)});
  Usage& usage = usage_[pinned ? 1 : 0];
  usage.live += static_cast<int64_t>(bytes);
  usage.peak = std::max(usage.peak, usage.live);
  ++usage.allocations;
  if (!pinned) highest_ = std::max(highest_, usage.live);
  if (!pinned) recent_peak_ = std::max(recent_peak_, usage.live);
  return memory;
}

void Timeline::release(void* memory) {
  if (memory == nullptr) return;
  const std::scoped_lock lock(mutex_);
  const auto* begin = static_cast<const std::byte*>(memory);
  Block& block = blocks_.at(begin);
  const size_t faults = faults_.size();
  if (!block.pinned) {
    run_until(block.stream, advance(block.stream));
    check("freeing", block, {begin, begin + block.bytes, true}, block.stream);
  }
  if (block.pinned || faults_.size() > faults) run_all();  // no queued job may outlive its memory
  usage_[block.pinned ? 1 : 0].live -= static_cast<int64_t>(block.bytes);
  c10::free_cpu(std::memset(memory, kPoison, block.bytes));
  blocks_.erase(begin);
}

bool Timeline::is_pinned(const void* address) {
  const std::scoped_lock lock(mutex_);
  const Block* block = find(address);
  return block != nullptr && block->pinned;
}

void Timeline::issue(const std::string& what, std::span<const Access> accesses,
                     std::function<void()> deferred) {
  const std::scoped_lock lock(mutex_);
  const int stream = current_stream();
  const int64_t tick = advance(stream);
  if (recorded_) recorded_->push_back({what, {stream, lanes_[stream].clock}});
  for (const Access& access : accesses) {
    if (access.begin == access.end) continue;
    if (Block* block = find(access.begin)) {
      check(what, *block, access, stream);
    } else {
      faults_.push_back(what + " uses memory that has been freed");
    }
  }
  if (deferred) {
    lanes_[stream].queue.emplace_back(tick, std::move(deferred));
  } else {
    run_until(stream, tick);
  }
}

Event Timeline::record(int stream) {
  const std::scoped_lock lock(mutex_);
  advance(stream);
  return {stream, lanes_[stream].clock};
}

void Timeline::wait(int stream, const Event& event) {
  const std::scoped_lock lock(mutex_);
  if (stream == event.stream || (dropped_ && dropped_(stream, event.stream))) return;
  merge(lanes_[stream].clock, event.clock);
  lanes_[stream].queue.emplace_back(
      advance(stream), [this, event] { run_until(event.stream, event.clock[event.stream]); });
}

void Timeline::synchronize(const Event& event) {
  std::unique_lock lock(mutex_);
  if (event.clock[event.stream] > old_[event.stream]) ++stalls_;
  resumed_.wait(lock, [&] { return !is_stuck(event); });
  run_until(event.stream, event.clock[event.stream]);
  merge(host_, event.clock);
}

void Timeline::synchronize_device() {
  for (int stream = 0; stream < kStreams; ++stream) synchronize(record(stream));
  const std::scoped_lock lock(mutex_);
  ++synchronizations_;
}

bool Timeline::is_done(const Event& event) {
  const std::scoped_lock lock(mutex_);
  if (is_stuck(event)) return false;
  run_until(event.stream, event.clock[event.stream]);
  return true;
}

bool Timeline::is_stuck(const Event& event) const {
  return std::ranges::any_of(
      stuck_, [&](const Event& at) { return event.clock[at.stream] >= at.clock[at.stream]; });
}

void Timeline::stall(int stream) {
  const std::scoped_lock lock(mutex_);
  stuck_.push_back(record(stream));
}

void Timeline::resume() {
  const std::scoped_lock lock(mutex_);
  stuck_.clear();
  resumed_.notify_all();
}

void Timeline::report(std::string fault) {
  const std::scoped_lock lock(mutex_);
  faults_.push_back(std::move(fault));
}

void Timeline::start_recording() {
  const std::scoped_lock lock(mutex_);
  recorded_.emplace();
}

std::vector<Launch> Timeline::stop_recording() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(recorded_, std::nullopt).value_or(std::vector<Launch>());
}

int64_t Timeline::highest_usage() {
  const std::scoped_lock lock(mutex_);
  return highest_;
}

int64_t Timeline::take_recent_peak() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(recent_peak_, usage_[0].live);
}

int64_t Timeline::advance(int stream) {
  merge(lanes_[stream].clock, host_);
  return ++lanes_[stream].clock[stream];
}

void Timeline::run_until(int stream, int64_t tick) {
  auto& queue = lanes_[stream].queue;
  while (!queue.empty() && queue.front().first <= tick) {
    const std::function<void()> job = std::move(queue.front().second);
    queue.pop_front();
    job();
  }
}

void Timeline::run_all() {
  for (int stream = 0; stream < kStreams; ++stream) run_until(stream, INT64_MAX);
}

Timeline::Block* Timeline::find(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  auto next = blocks_.upper_bound(byte);
  if (next == blocks_.begin()) return nullptr;
  auto& [begin, block] = *--next;
  return byte < begin + block.bytes ? &block : nullptr;
}

void Timeline::check(const std::string& what, Block& block, const Access& access, int stream) {
  const Clock& known = lanes_[stream].clock;
  for (const Use& use : block.uses) {
    if (use.access.begin < access.end && access.begin < use.access.end &&
        (use.access.write || access.write) && use.tick > known[use.stream]) {
      faults_.push_back(fmt::format("{} on stream {} races with a {} on stream {}", what, stream,
                                    use.access.write ? "write" : "read", use.stream));
    }
  }
  std::erase_if(block.uses, [&](const Use& use) {
    const bool covered = access.begin <= use.access.begin && use.access.end <= access.end;
    return use.tick <= host_[use.stream] ||
           (covered && (access.write || (use.stream == stream && !use.access.write)));
  });
  block.uses.push_back({access, stream, known[stream]});
}

std::vector<std::string> take_faults() {
  Timeline& timeline = Timeline::instance();
  const std::scoped_lock lock(timeline.mutex_);
  return std::exchange(timeline.faults_, {});
}

Usage take_usage(bool pinned) {
  Timeline& timeline = Timeline::instance();
  const std::scoped_lock lock(timeline.mutex_);
  Usage& usage = timeline.usage_[pinned ? 1 : 0];
  return std::exchange(usage, {usage.live, usage.live, 0});
}

int64_t device_synchronizations() {
  Timeline& timeline = Timeline::instance();
  const std::scoped_lock lock(timeline.mutex_);
  return timeline.synchronizations_;
}

int64_t take_stalls() {
  Timeline& timeline = Timeline::instance();
  const std::scoped_lock lock(timeline.mutex_);
  for (int stream = 0; stream < kStreams; ++stream)
    timeline.old_[stream] = timeline.lanes_[stream].clock[stream];
  return std::exchange(timeline.stalls_, 0);
}

void drop_waits(std::function<bool(int, int)> dropped) {
  Timeline& timeline = Timeline::instance();
  const std::scoped_lock lock(timeline.mutex_);
  timeline.dropped_ = std::move(dropped);
}

}  // namespace deepshard::testing::sim

#include <deepshard/comm/object_collectives.h>
#include <deepshard/monitors/timeline.h>
#include <fmt/format.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

namespace deepshard::monitors {
namespace {

constexpr std::string_view kTimelineEnd = "\n]}\n";

std::string trace_line(const nlohmann::json& event) {
  return "\n" + event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string naming_line(const char* what, int rank, int thread, const std::string& name) {
  return trace_line(
      {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", thread}, {"args", {{"name", name}}}});
}

}  // namespace

Timeline::Timeline(const std::string& path, Group world) : world_(std::move(world)) {
  comm::fail_together(world_, [&] {
    if (world_.rank() != 0) return;
    std::string text = R"({"displayTimeUnit": "ms", "traceEvents": [)";
    for (int rank = 0; rank < world_.size(); ++rank)
      text += (rank > 0 ? "," : "") +
              naming_line("process_name", rank + 1, 0, fmt::format("rank {}", rank));
    file_ = std::make_unique<OutputFile>(path, std::ios::out);
    file_->write(text, kTimelineEnd);
  });
  // The hosts' clocks differ, but the ranks have just synchronized.
  origin_ = TraceEvent::Time::clock::now();
}

void Timeline::flush(int64_t step) {
  constexpr std::array kKinds{"compute", "communication", "copy"};
  const int process = world_.rank() + 1;  // viewers take 0 for the idle process
  const auto microseconds = [](auto time) {
    return std::chrono::duration<double, std::micro>(time).count();
  };
  std::string text;
  for (const TraceEvent& event : queue_.take()) {
    if (event.begin < origin_) continue;
    const char* kind = kKinds[static_cast<size_t>(event.kind)];
    if (named_threads_.insert(event.thread).second)
      text += "," + naming_line(
                        "thread_name", process, event.thread,
                        event.thread == gettid() ? "training" : fmt::format("background {}", kind));
    nlohmann::json details{{"step", step}};
    if (event.bytes > 0) details["bytes"] = event.bytes;
    if (!event.detail.empty()) details["what"] = event.detail;
    text += "," + trace_line({{"ph", "X"},
                              {"name", event.name},
                              {"cat", kind},
                              {"pid", process},
                              {"tid", event.thread},
                              {"ts", microseconds(event.begin - origin_)},
                              {"dur", microseconds(event.end - event.begin)},
                              {"args", details}});
  }
  const std::vector<std::string> parts = comm::gather_text(world_, text, "the timeline");
  auto file = std::move(file_);  // a file that fails is dropped
  if (!file) return;
  for (const std::string& part : parts) file->write(part, kTimelineEnd);
  file_ = std::move(file);
}

}  // namespace deepshard::monitors

// This writes TensorBoard's event files, which are checksummed records that each hold a protocol
// buffer. Five kinds of field do not justify the protobuf library, whose version would also have to
// match the one inside LibTorch.
#include <deepshard/comm/object_collectives.h>
#include <deepshard/monitors/output_file.h>
#include <deepshard/monitors/scalars.h>
#include <deepshard/storage/checksum.h>
#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <chrono>

namespace deepshard::monitors {
namespace {
namespace protobuf {

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

std::string field(int number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + raw(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + raw(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string checked(const std::string& bytes) {
  return bytes + raw<uint32_t>(std::rotr(storage::checksum(bytes), 15) + 0xA282EAD8);
}

}  // namespace protobuf

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class EventFile final : public ScalarSink {
 public:
  explicit EventFile(const std::filesystem::path& folder)
      : file_(folder / fmt::format("events.out.tfevents.{:.6f}.{}.{}", unix_seconds(),
                                   comm::host_name(), getpid()),
              std::ios::out) {
    add(0, protobuf::field(kVersion, std::string("brain.Event:2")));
  }

  void write(int64_t samples, std::span<const Scalar> scalars) override {
    std::string values;
    for (const auto& [name, value] : scalars)
      values += protobuf::field(1, protobuf::field(1, fmt::format("Train/Samples/{}", name)) +
                                       protobuf::field(2, static_cast<float>(value)));
    add(samples, protobuf::field(kSummary, values));
  }

  /// On the start of a session, TensorBoard hides the earlier points from its step on. One of its
  /// loaders ignores the first start that it sees.
  void resume_after(int64_t samples) override {
    for (int i = 0; i < 2; ++i)
      add(samples + 1, protobuf::field(kSession, protobuf::field(1, int64_t{1})));
  }

 private:
  static constexpr int kTime = 1;
  static constexpr int kStep = 2;
  static constexpr int kVersion = 3;
  static constexpr int kSummary = 5;
  static constexpr int kSession = 7;

  void add(int64_t step, const std::string& content) {
    const std::string event =
        protobuf::field(kTime, unix_seconds()) + protobuf::field(kStep, step) + content;
    file_.write(protobuf::checked(protobuf::raw<uint64_t>(event.size())) +
                protobuf::checked(event));
  }

  OutputFile file_;
};

}  // namespace

std::unique_ptr<ScalarSink> open_event_file(const SinkConfig& config) {
  return std::make_unique<EventFile>(
      std::filesystem::path(config.output_path.empty() ? "runs" : config.output_path) /
      config.job_name);
}

}  // namespace deepshard::monitors

#pragma once

#include <deepshard/config_schemas/config.h>

#include <memory>
#include <span>
#include <string_view>

namespace deepshard::monitors {

struct Scalar {
  std::string_view name;
  double value;
};

/// A destination for each step's metrics. All calls throw Error if the file cannot be written.
class ScalarSink {
 public:
  virtual ~ScalarSink() = default;
  virtual void write(int64_t samples, std::span<const Scalar> scalars) = 0;
  /// Tells the sink that training will repeat what an earlier process logged beyond `samples`.
  virtual void resume_after(int64_t samples) = 0;
};

std::unique_ptr<ScalarSink> open_event_file(const SinkConfig& config);
std::unique_ptr<ScalarSink> open_csv_files(const SinkConfig& config);

}  // namespace deepshard::monitors

#include <deepshard/monitors/output_file.h>
#include <deepshard/monitors/scalars.h>
#include <fmt/format.h>

#include <map>

namespace deepshard::monitors {
namespace {

/// Rows are only ever added, so no run erases another's.
class CsvFiles final : public ScalarSink {
 public:
  explicit CsvFiles(std::filesystem::path folder) : folder_(std::move(folder)) {
    file_for("train_loss");
  }

  void write(int64_t samples, std::span<const Scalar> scalars) override {
    for (const auto& [name, value] : scalars)
      file_for(name).write(fmt::format("{},{}\n", samples, value));
  }
  void resume_after(int64_t /*samples*/) override {}

 private:
  OutputFile& file_for(std::string_view name) {
    if (const auto found = files_.find(name); found != files_.end()) return found->second;
    const std::filesystem::path path = folder_ / fmt::format("Train_Samples_{}.csv", name);
    OutputFile& file = files_.try_emplace(name, path, std::ios::app).first->second;
    if (std::filesystem::is_empty(path)) file.write(fmt::format("step,{}\n", name));
    return file;
  }

  std::filesystem::path folder_;
  std::map<std::string_view, OutputFile> files_;
};

}  // namespace

std::unique_ptr<ScalarSink> open_csv_files(const SinkConfig& config) {
  return std::make_unique<CsvFiles>(
      std::filesystem::absolute(config.output_path.empty() ? "csv_monitor" : config.output_path) /
      config.job_name);
}

}  // namespace deepshard::monitors

#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/metrics.h>
#include <deepshard/storage/folder_lock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace deepshard::launcher {

MetricsFile::MetricsFile(std::string path, const std::string& resumed_line)
    : path_(std::move(path)) {
  std::FILE* const file = std::fopen(path_.c_str(), "ae");
  if (file == nullptr) refuse();
  file_.reset(file, [](std::FILE* open) { std::fclose(open); });
  // /dev/stdout may lead to a regular file, which must not be truncated.
  const bool is_stream =
      path_.starts_with("/dev/std") || path_.starts_with("/dev/fd/") || path_.starts_with("/proc/");
  if (is_stream || !std::filesystem::is_regular_file(path_)) return;
  if (!storage::try_to_lock(fileno(file)))
    fail("another run is writing its metrics to {}; stop it, or name another file", path_);
  cut_after(resumed_line);
}

void MetricsFile::cut_after(const std::string& line_start) {
  namespace fs = std::filesystem;
  uintmax_t kept = 0;
  std::ifstream lines(path_);
  for (std::string line; !line_start.empty() && kept == 0 && std::getline(lines, line);) {
    if (!line.starts_with(line_start) || lines.eof()) continue;
    kept = static_cast<uintmax_t>(lines.tellg());
    last_line_ = line;
  }
  if (kept == fs::file_size(path_)) return;
  for (int number = 1; copy_.empty() || fs::exists(fs::symlink_status(copy_)); ++number)
    copy_ = fmt::format("{}.{}", path_, number);
  if (std::error_code fault; !fs::copy_file(path_, copy_, fault))
    fail("cannot keep the earlier metrics in {}: {}; name another file", copy_, fault.message());
  fs::resize_file(path_, kept);
}

void MetricsFile::write(const Update& stats, const Extras& extras) {
  const auto& [seconds, epoch, gpu_bytes, baseline, eval_loss] = extras;
  nlohmann::ordered_json line{{"step", stats.step},
                              {"loss", stats.loss},
                              {"lr", stats.lr},
                              {"grad_norm", stats.grad_norm},
                              {"seconds", seconds}};
  if (epoch) line["epoch"] = *epoch;
  if (stats.loss_scale) line["loss_scale"] = *stats.loss_scale;
  if (stats.skipped || stats.loss_scale) line["skipped"] = stats.skipped;
  if (stats.gain) line["gain"] = *stats.gain;
  if (stats.aux_loss) line["aux_loss"] = *stats.aux_loss;
  if (!stats.expert_load.empty()) line["expert_load"] = stats.expert_load;
  if (gpu_bytes) line["gpu_peak_bytes"] = *gpu_bytes;
  if (baseline) line["baseline_eval_loss"] = *baseline;
  if (eval_loss) line["eval_loss"] = *eval_loss;
  last_line_ = line.dump();
  if (std::fputs((last_line_ + '\n').c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0)
    refuse();
}

void MetricsFile::refuse() const {
  fail("cannot write metrics to {}: {}", path_, std::generic_category().message(errno));
}

}  // namespace deepshard::launcher

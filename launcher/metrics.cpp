#include <deepshard/config_schemas/fail.h>
#include <deepshard/launcher/metrics.h>

#include <nlohmann/json.hpp>
#include <system_error>

namespace deepshard::launcher {

MetricsFile::MetricsFile(std::string path, bool resumes) : path_(std::move(path)) {
  // A link may be /dev/stdout.
  if (resumes && std::filesystem::is_regular_file(std::filesystem::symlink_status(path_)) &&
      !std::filesystem::is_empty(path_)) {
    std::ofstream earlier(path_ + ".earlier", std::ios::app);
    if (!(earlier << std::ifstream(path_).rdbuf() << std::flush))
      fail("cannot keep the earlier metrics in {}.earlier: {}", path_,
           std::generic_category().message(errno));
  }
  file_.open(path_);
  require_written();
}

void MetricsFile::write(const Update& update, double seconds, std::optional<double> eval_loss,
                        std::optional<int64_t> gpu_bytes) {
  nlohmann::ordered_json line{{"step", update.step},
                              {"loss", update.loss},
                              {"lr", update.lr},
                              {"grad_norm", update.grad_norm},
                              {"seconds", seconds}};
  if (update.loss_scale) line["loss_scale"] = *update.loss_scale;
  if (update.skipped || update.loss_scale) line["skipped"] = update.skipped;
  if (update.gain) line["gain"] = *update.gain;
  if (gpu_bytes) line["gpu_peak_bytes"] = *gpu_bytes;
  if (eval_loss) line["eval_loss"] = *eval_loss;
  file_ << line.dump() << '\n' << std::flush;
  require_written();
}

void MetricsFile::require_written() const {
  if (!file_) fail("cannot write metrics to {}: {}", path_, std::generic_category().message(errno));
}

}  // namespace deepshard::launcher

#include <deepshard/config_schemas/sizes.h>
#include <deepshard/launcher/estimate/step_report.h>
#include <fmt/format.h>

#include <cmath>

namespace deepshard::launcher {

void StepReport::set_suggestion(std::optional<Suggestion> suggestion) {
  has_searched_ = true;
  suggestion_ = std::move(suggestion);
}

double StepReport::tokens_per_second(const engine::DryTotals& step) const {
  return static_cast<double>(config_.batch.global) * static_cast<double>(deployment_.sequence) /
         static_cast<double>(deployment_.ranks) / step.seconds;
}

nlohmann::ordered_json StepReport::as_json() const {
  nlohmann::ordered_json answer{{"sent_per_update", nullptr}};
  if (step_) answer["sent_per_update"] = std::round(step_->sent);
  if (step_ && deployment_.accelerator) {
    answer["sent_between_hosts"] = std::round(step_->sent_by_host);
    answer["collectives"] = std::llround(step_->collectives);
    answer["control_messages"] = std::llround(step_->control_messages);
  }
  if (step_ && has_time()) {
    answer["step_seconds"] = step_->seconds;
    answer["compute_seconds"] = step_->compute_seconds;
    answer["tokens_per_second"] = tokens_per_second(*step_);
  }
  if (has_searched_) answer["suggestion"] = nullptr;
  if (suggestion_) {
    answer["suggestion"] = {{"config", suggestion_->config},
                            {"device_bytes", std::round(suggestion_->bytes)},
                            {"step_seconds", suggestion_->step.seconds},
                            {"tokens_per_second", tokens_per_second(suggestion_->step)}};
  }
  return answer;
}

std::string StepReport::describe_step() const {
  if (!step_)
    return fmt::format("the traffic is not predicted for more than {} ranks, or for experts\n",
                       kMostPredictedRanks);
  std::string text =
      fmt::format("sent by each rank in a step: {}\n", config::in_binary_units(step_->sent));
  if (!deployment_.accelerator) return text;
  if (deployment_.hosts > 1)
    text += fmt::format("sent by each host to the others: {}\n",
                        config::in_binary_units(step_->sent_by_host));
  text += fmt::format("calls of each rank in a step: {:.0f} collectives, {:.0f} control messages\n",
                      step_->collectives, step_->control_messages);
  if (!gpu_) return text;
  if (!has_time()) return text + "the step time is not predicted for a config that offloads\n";
  if (config_.fp8.enabled && gpu_->fp8_flops == 0)
    text +=
        fmt::format("note: the {} has no FP8 matmuls, so they are emulated in fp32\n", gpu_->name);
  const PrecisionConfig& precision = config_.precision;
  const char* const type = precision.bf16       ? "bf16"
                           : precision.fp16     ? "fp16"
                           : precision.autocast ? "autocast"
                                                : "fp32";
  return text +
         fmt::format(
             "predicted step on {} in {}: {:.3g} s, of which {:.3g} s is compute; {:.0f} tokens/s "
             "for each GPU\n",
             gpu_->name, type, step_->seconds, step_->compute_seconds, tokens_per_second(*step_));
}

std::string StepReport::describe_suggestion() const {
  if (!has_searched_) return {};
  if (!suggestion_)
    return "\nno config fits without offload or a pipeline; use more GPUs, or lower --seq-len\n";
  return fmt::format(
      "\nthe fastest config within {:.0f}% of a GPU's memory needs {}, and takes {:.3g} s a step, "
      "or {:.0f} "
      "tokens/s for each GPU:\n{}\n",
      100 * kUsableMemoryShare, config::in_binary_units(suggestion_->bytes),
      suggestion_->step.seconds, tokens_per_second(suggestion_->step), suggestion_->config.dump(2));
}

}  // namespace deepshard::launcher

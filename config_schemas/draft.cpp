#include <deepshard/config_schemas/draft.h>

namespace deepshard::config {

void Draft::add(Finding finding) {
  // A rejected key falls back to its default, and remarks about that default would mislead.
  if (finding.severity != Finding::Severity::error && rejected.contains(finding.key)) return;
  if (finding.severity == Finding::Severity::error) rejected.emplace(finding.key);
  if (const auto place = document.places.find(finding.key); place != document.places.end()) {
    const Span& span =
        finding.kind == Finding::Kind::invalid ? place->second.value : place->second.name;
    finding = document.locate(std::move(finding), span);
  }
  findings.push_back(std::move(finding));
}

void Draft::unlike_deepspeed(std::string_view key, std::string_view how) {
  if (!options.for_training)
    report(Finding::Severity::warning, Finding::Kind::invalid, key, "works here, but DeepSpeed {}",
           how);
}

}  // namespace deepshard::config

#include <deepshard/config_schemas/keys.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace deepshard::config {
namespace {

std::string applied_row(const Key& key) {
  const std::string types =
      key.only_for.empty() ? "" : fmt::format(" ({})", fmt::join(key.only_for, ", "));
  std::string fallback = key.required ? "required" : "";
  if (!key.fallback.is_null()) fallback = fmt::format("`{}`", key.fallback.dump());
  return fmt::format("| `{}`{} | {} | {} | {} |\n", key.path, types, allowed(key), fallback,
                     key.help);
}

}  // namespace

std::string reference_page() {
  std::string applied;
  std::string idle;
  std::string unwired;
  std::string refused;
  for (const Key& key : keys()) {
    switch (key.support) {
      case Support::applied:
        if (!key.help.empty()) applied += applied_row(key);
        break;
      case Support::idle:
        idle += fmt::format("| `{}` | {} |\n", key.path, key.help);
        break;
      case Support::unwired:
        unwired += fmt::format("- `{}`\n", key.path);
        break;
      case Support::refused:
        refused += fmt::format("- `{}`\n", key.path);
        break;
    }
  }
  return fmt::format(
      "# Config keys\n\n"
      "`deepshard keys` prints this page from the table of keys. [Configuration](config.md) "
      "explains how they combine.\n\n"
      "## Applied\n\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n{}\n"
      "## Idle\n\nThese are valid, and draw a note.\n\n| Key | Why it has no effect "
      "|\n|---|---|\n{}\n"
      "## Refused\n\nThese would change the results, so switching one on is an error.\n\n{}\n"
      "## Not implemented\n\nTraining gives the same results without these. Switching one on "
      "draws a warning.\n\n{}",
      applied, idle, refused, unwired);
}

}  // namespace deepshard::config

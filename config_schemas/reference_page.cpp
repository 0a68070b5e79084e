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
  std::string no_effect;
  std::string ignored;
  std::string refused;
  for (const Key& key : keys()) {
    switch (key.support) {
      case Support::applied:
        if (!key.help.empty()) applied += applied_row(key);
        break;
      case Support::idle:
        no_effect += fmt::format("| `{}` | {} |\n", key.path, key.help);
        break;
      case Support::ignored:
        ignored += fmt::format("- `{}`\n", key.path);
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
      "## No effect\n\nThese keys are valid, and produce a note.\n\n"
      "| Key | Why it has no effect |\n|---|---|\n{}\n"
      "## Refused\n\nThese keys would change the results, so switching one on is an error.\n\n{}\n"
      "## Not implemented\n\nTraining gives the same results without these keys. Switching one on "
      "produces a warning.\n\n{}",
      applied, no_effect, refused, ignored);
}

}  // namespace deepshard::config

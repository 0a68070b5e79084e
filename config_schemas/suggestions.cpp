#include <deepshard/common/text.h>
#include <deepshard/config_schemas/keys.h>
#include <deepshard/config_schemas/suggestions.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace deepshard::config {
namespace {

/// Returns the keys that are spelt most like `path`, within `most` edits. With `full_path`, the
/// names of the blocks are compared too.
std::set<std::string_view> nearest_keys(std::string_view path, bool full_path, size_t most) {
  std::set<std::string_view> nearest;
  const std::string_view wanted = full_path ? path : last_name(path);
  for (const Key& key : keys()) {
    const std::string_view name = full_path ? key.path : last_name(key.path);
    if (std::max(name.size(), wanted.size()) > std::min(name.size(), wanted.size()) + most)
      continue;
    const size_t distance = edit_distance(wanted, name);
    if (distance > most || distance * 2 >= last_name(key.path).size()) continue;
    if (distance < most) nearest.clear();
    most = distance;
    nearest.insert(key.path);
  }
  return nearest;
}

}  // namespace

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1);
  std::vector<size_t> old(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    std::swap(older, old);
    std::swap(old, row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

std::string hint_for_unknown(std::string_view given) {
  const std::string path = lower_case(given);
  if (last_name(path) == "max_grad_norm") return "; use gradient_clipping";
  if (path == "zero") return "; did you mean zero_optimization?";
  if (last_name(path) == "learning_rate") return "; did you mean optimizer.params.lr?";
  if (path == "scheduler.params.warmup_steps") return "; did you mean warmup_num_steps?";
  if (path.starts_with("optimizer.") || path.starts_with("scheduler.")) {
    const std::string inner = fmt::format("{}.params.{}", top_block(path), last_name(path));
    if (std::ranges::count(keys(), inner, &Key::path) > 0)
      return fmt::format("; this belongs in {}.params", top_block(path));
  }
  if (edit_distance(path, "zero_optimization.cpu_offload") <= 2)
    return "; did you mean zero_optimization.offload_optimizer?";
  const auto misspelt = nearest_keys(path, true, 3);
  const auto misplaced = nearest_keys(path, false, 0);
  if (!misplaced.empty() && misplaced.size() < 3 &&
      (misspelt.empty() || misplaced.contains(*misspelt.begin()))) {
    std::vector<std::string> blocks;
    blocks.reserve(misplaced.size());
    for (const std::string_view key : misplaced) {
      blocks.push_back(key == last_name(key) ? "at the top level"
                                             : fmt::format("in {}", key.substr(0, key.rfind('.'))));
    }
    return fmt::format("; this belongs {}", fmt::join(blocks, " or "));
  }
  auto candidates = misspelt.empty() ? nearest_keys(path, false, 2) : misspelt;
  if (candidates.empty()) {
    for (const Key& key : keys()) {
      if (key.path.starts_with(path + "_")) candidates.insert(key.path);
    }
  }
  return candidates.empty() || candidates.size() > 2
             ? ""
             : fmt::format("; did you mean {}?", fmt::join(candidates, " or "));
}

bool is_placeholder(std::string_view text) {
  if (text.size() < 2) return false;
  const bool is_macro_name =
      text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") == std::string_view::npos &&
      (text.find('_') != std::string_view::npos || text.ends_with("SIZE")) &&
      std::isdigit(text[0]) == 0;
  const auto wrapped = [&](char open, char close) {
    return text.front() == open && text.back() == close;
  };
  return is_macro_name || text.front() == '$' || text.find("${") != std::string_view::npos ||
         wrapped('{', '}') || wrapped('<', '>') || wrapped('%', '%') || wrapped('@', '@');
}

}  // namespace deepshard::config

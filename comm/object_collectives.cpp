#include <ATen/ops/from_blob.h>
#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

namespace deepshard::comm {
namespace {

at::Tensor view_of(std::string& text) {
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
}

std::string line_at(std::string_view text, size_t position) {
  const size_t begin = position == 0 ? 0 : text.rfind('\n', position - 1) + 1;
  const std::string_view line = text.substr(begin, text.find('\n', begin) - begin);
  return line.empty() ? "nothing" : fmt::format("`{}`", line.substr(0, 200));
}

}  // namespace

std::vector<int64_t> gather_numbers(const Group& group, std::span<const int64_t> mine,
                                    const std::string& label) {
  std::vector<int64_t> all(mine.size() * group.size());
  std::ranges::copy(mine, all.begin() + std::ssize(mine) * group.rank());
  group.all_gather(at::from_blob(all.data(), {std::ssize(all)}, at::kLong), {label});
  return all;
}

std::vector<std::string> gather_text(const Group& group, const std::string& text,
                                     const std::string& label) {
  const std::vector<int64_t> lengths = gather_numbers(group, std::array{std::ssize(text)}, label);
  const size_t longest = std::ranges::max(lengths);
  std::string all(longest * group.size(), '\0');
  all.replace(longest * group.rank(), text.size(), text);
  if (longest > 0) group.all_gather(view_of(all), {label});
  std::vector<std::string> texts(group.size());
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank] = all.substr(longest * rank, lengths[rank]);
  }
  return texts;
}

void fail_together(const Group& group, const std::function<void()>& work,
                   const std::string& label) {
  std::string mine;
  try {
    work();
  } catch (const std::exception& error) {
    mine = message_of(error);
    if (mine.empty()) mine = "an exception without a message";
  }
  const auto all = gather_text(group, mine, label);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return;
  if (first == all.begin()) throw AllRanksError(*first);
  fail<AllRanksError>("on rank {}: {}", first - all.begin(), *first);
}

void across_stages(const Mesh& mesh, const std::function<void()>& work) {
  if (mesh.pipeline().size() == 1) return work();
  std::string mine;
  try {
    work();
  } catch (const AllRanksError& error) {
    mine = fmt::format("in pipeline stage {}: {}", mesh.pipeline().rank(), error.what());
  }
  for (const std::string& error : gather_text(mesh.world(), mine, "the outcome in each stage")) {
    if (!error.empty()) throw AllRanksError(error);
  }
}

std::vector<std::string> gather_names(const Group& group, const std::vector<std::string>& names,
                                      const std::string& label) {
  std::string joined;
  for (const std::string& name : names) joined += name + '\0';
  std::vector<std::string> all;
  std::set<std::string> seen;
  for (const std::string& text : gather_text(group, joined, label)) {
    std::istringstream list(text);
    for (std::string name; std::getline(list, name, '\0');) {
      if (seen.insert(name).second) all.push_back(name);
    }
  }
  return all;
}

void require_same(const Group& group, const std::string& text, const std::string& what) {
  int64_t length = std::ssize(text);
  group.broadcast(at::from_blob(&length, {1}, at::kLong), 0, {what});
  std::string first = text;
  first.resize(length);
  group.broadcast(view_of(first), 0, {what});
  fail_together(group, [&] {
    if (text == first) return;
    const size_t at = std::ranges::mismatch(text, first).in1 - text.begin();
    fail("{} has {}, where rank 0 has {}; it must be the same on all ranks", what,
         line_at(text, at), line_at(first, at));
  });
}

std::string host_name() {
  if (const char* given = std::getenv("DEEPSHARD_HOST"); given != nullptr && *given != 0)
    return given;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

int64_t local_rank(const Group& world) {
  const std::vector<std::string> hosts = gather_text(world, host_name(), "the hosts");
  return local_rank().value_or(
      std::count(hosts.begin(), hosts.begin() + world.rank(), hosts[world.rank()]));
}

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace deepshard::comm

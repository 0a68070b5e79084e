#pragma once

#include <deepshard/comm/failure.h>
#include <deepshard/comm/mesh.h>

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace deepshard::comm {

/// Gathers every rank's text, indexed by rank.
std::vector<std::string> gather_text(const Group& group, const std::string& text,
                                     const std::string& label);

/// Gathers every rank's numbers, as one row for each rank. All ranks must pass equally many.
std::vector<int64_t> gather_numbers(const Group& group, std::span<const int64_t> mine,
                                    const std::string& label);

/// Returns the elementwise maximum over the ranks.
template <size_t Count>
std::array<int64_t, Count> max_numbers(const Group& group, std::array<int64_t, Count> mine,
                                       const std::string& label) {
  const std::vector<int64_t> all = gather_numbers(group, mine, label);
  for (size_t i = 0; i < all.size(); ++i) mine[i % Count] = std::max(mine[i % Count], all[i]);
  return mine;
}

/// Runs `work`, which must make no collective call. If it throws on any rank, throws AllRanksError
/// on all.
void fail_together(const Group& group, const std::function<void()>& work,
                   const std::string& label = "the outcome of set-up");

/// Runs `work`, which may throw AllRanksError on all ranks of one pipeline stage. If it does, all
/// stages throw that error.
void across_stages(const Mesh& mesh, const std::function<void()>& work);

/// Collective over `group`. Returns the names of all its ranks, in order and without duplicates.
std::vector<std::string> gather_names(const Group& group, const std::vector<std::string>& names,
                                      const std::string& label);

/// Throws AllRanksError, quoting the first line that differs, unless all ranks pass the same text.
void require_same(const Group& group, const std::string& text, const std::string& what);

/// Returns DEEPSHARD_HOST if it is set, or else the system's host name.
std::string host_name();

/// Collective. Returns the local rank that the launcher gives, or else the number of earlier ranks
/// on this host.
int64_t local_rank(const Group& world);

/// Returns an exception's message, without LibTorch's stack trace.
std::string message_of(const std::exception& error);

}  // namespace deepshard::comm

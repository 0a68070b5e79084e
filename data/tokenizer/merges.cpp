#include <deepshard/data/tokenizer/merges.h>

#include <queue>
#include <tuple>

namespace deepshard::data {

void Merges::add(Token left, Token right, Token joined) {
  rules_[key(left, right)] = {added_++, joined};
}

// This uses a heap over a linked list, so that a long word costs n log n.
void Merges::apply(std::vector<Token>& tokens) const {
  constexpr Token kGone = UINT32_MAX;
  const auto size = static_cast<int>(tokens.size());
  std::vector<int> before(size);
  std::vector<int> after(size);
  using Candidate = std::tuple<uint32_t, int, uint64_t, Token>;  // rank, place, pair and result
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto pair_at = [&](int left) {
    return key(tokens[left], after[left] < size ? tokens[after[left]] : kGone);
  };
  const auto add_candidate = [&](int left) {
    if (const auto rule = rules_.find(pair_at(left)); rule != rules_.end())
      candidates.emplace(rule->second.rank, left, rule->first, rule->second.joined);
  };
  for (int i = 0; i < size; ++i) {
    before[i] = i - 1;
    after[i] = i + 1;
    add_candidate(i);
  }
  while (!candidates.empty()) {
    const auto [rank, left, pair, joined] = candidates.top();
    candidates.pop();
    if (pair_at(left) != pair) continue;
    tokens[left] = joined;
    tokens[after[left]] = kGone;
    after[left] = after[after[left]];
    if (after[left] < size) before[after[left]] = left;
    add_candidate(left);
    if (before[left] >= 0) add_candidate(before[left]);
  }
  std::erase(tokens, kGone);
}

}  // namespace deepshard::data

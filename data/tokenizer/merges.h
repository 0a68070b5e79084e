#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace deepshard::data {

using Token = uint32_t;

/// The merge rules of byte-pair encoding, each of which joins two neighbouring tokens.
class Merges {
 public:
  /// Adds a rule. Earlier rules take priority.
  void add(Token left, Token right, Token joined);
  /// Applies the best rule at its first place, until none applies.
  void apply(std::vector<Token>& tokens) const;

 private:
  struct Rule {
    uint32_t rank;
    Token joined;
  };

  static uint64_t key(Token left, Token right) { return uint64_t{left} << 32 | right; }

  std::unordered_map<uint64_t, Rule> rules_;
  uint32_t added_ = 0;
};

}  // namespace deepshard::data

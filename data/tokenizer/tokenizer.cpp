#include <deepshard/common/fail.h>
#include <deepshard/data/tokenizer/tokenizer.h>

namespace deepshard::data {

void Tokenizer::encode(std::string_view text, Sink sink) {
  sink(prefix_);
  if (!text.empty()) cut(text, 0, sink);
  sink(suffix_);
}

std::vector<Token> Tokenizer::encode(std::string_view text) {
  std::vector<Token> all;
  encode(text, [&](std::span<const Token> tokens) {
    all.insert(all.end(), tokens.begin(), tokens.end());
  });
  return all;
}

std::string_view Tokenizer::decode(int64_t token) const {
  return token >= 0 && token < size() ? spellings_[token] : std::string_view();
}

void Tokenizer::cut(std::string_view text, size_t stage, Sink sink) {
  if (stage == cuts_.size()) return encode_word(text, sink);
  const Cut& rule = cuts_[stage];
  const auto pass_on = [&](std::string_view piece, bool matched) {
    if (matched && rule.finds_added) return sink({&added_.at(std::string(piece)), 1});
    if (matched || rule.keeps_rest) cut(piece, stage + 1, sink);
  };
  std::string start;
  if (rule.adds_space && !text.starts_with(' ')) {
    // Only the start is copied: GPT-2's pattern always cuts between a letter and a space.
    size_t end = rule.pattern ? 1 : text.size();
    while (end < text.size() &&
           (text[end] != ' ' || std::isalpha(static_cast<unsigned char>(text[end - 1])) == 0))
      ++end;
    start = " " + std::string(text.substr(0, end));
    text.remove_prefix(end);
  }
  for (const std::string_view part : {std::string_view(start), text}) {
    if (part.empty()) continue;
    rule.pattern ? rule.pattern->split(part, pass_on) : pass_on(part, false);
  }
}

void Tokenizer::encode_word(std::string_view word, Sink sink) {
  constexpr size_t kLongestWord = size_t{16} << 20;
  constexpr size_t kLongestCached = 64;
  constexpr size_t kMostCached = 200'000;
  if (word.size() > kLongestWord)
    fail("the text has a word of {} bytes, and the tokenizer takes at most {}", word.size(),
         kLongestWord);
  std::string key(word);
  if (const auto known = word_cache_.find(key); known != word_cache_.end())
    return sink(known->second);
  if (const auto whole = whole_words_.find(key); whole != whole_words_.end())
    return sink({&whole->second, 1});
  std::vector<Token> tokens;
  for (const char byte : word) {
    if (const std::optional<Token> token = byte_tokens_[static_cast<unsigned char>(byte)]) {
      tokens.push_back(*token);
    } else if (!drops_unknown_) {
      fail<UnknownByte>("the tokenizer's vocabulary has no token for the byte 0x{:02X}",
                        static_cast<unsigned char>(byte));
    }
  }
  merges_.apply(tokens);
  sink(tokens);
  if (word_cache_.size() == kMostCached) word_cache_.clear();
  if (word.size() <= kLongestCached) word_cache_.emplace(std::move(key), std::move(tokens));
}

}  // namespace deepshard::data

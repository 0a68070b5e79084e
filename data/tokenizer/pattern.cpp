#define PCRE2_CODE_UNIT_WIDTH 8

#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/data/tokenizer/pattern.h>
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <set>

namespace deepshard::data {
namespace {

std::string pcre_message(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// The expressions are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's also has
/// U+180E.
std::string with_unicode_spaces(std::string_view expression) {
  constexpr std::string_view kSpaces = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view token = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    i += token.size() - 1;
    if (in_class && (token == "[" || expression.substr(i, 2) == "&&"))
      fail("the pattern {} nests character classes, which is not supported",
           config::show(expression));
    // Oniguruma reads \h as a hexadecimal digit, and {1,2}+ as a repeated repetition.
    const size_t brace = token == "{" ? expression.find_first_not_of("0123456789,", i + 1) : i;
    const bool is_count = brace > i + 1 && brace < expression.size() && !result.ends_with("\\x");
    if (token == "\\h" || token == "\\H" ||
        (!in_class && is_count && expression.substr(brace, 2) == "}+"))
      fail("the pattern {} has {}, which is not supported", config::show(expression),
           token == "{" ? "a count before +" : token);
    if (token == "[" || token == "]") in_class = token == "[";
    if (token == "\\s") {
      result += in_class ? std::string(kSpaces) : fmt::format("[{}]", kSpaces);
    } else if (token == "\\S" && !in_class) {
      result += fmt::format("[^{}]", kSpaces);
    } else {
      result += token;
    }
  }
  return result;
}

}  // namespace

/// A match's data is read before `visit` runs, so one set serves nested calls.
struct Pattern::Compiled {
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  // `any_of` uses these instead of `code`, which could hold only a few thousand words.
  std::set<std::string, std::less<>> words;
  std::array<std::set<size_t, std::greater<>>, 256> lengths;  // by first byte

  /// Returns the first match from `at` on, or an empty view at the end of the text.
  std::string_view find(std::string_view text, size_t at) const {
    for (; !code && at < text.size(); ++at) {
      for (const size_t length : lengths[static_cast<unsigned char>(text[at])]) {
        if (words.contains(text.substr(at, length))) return text.substr(at, length);
      }
    }
    if (!code) return text.substr(text.size());
    const int found =
        pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (found == PCRE2_ERROR_NOMATCH) return text.substr(text.size());
    if (found < 0) fail("the tokenizer's pattern cannot split this text: {}", pcre_message(found));
    const PCRE2_SIZE* const bounds = pcre2_get_ovector_pointer(match.get());
    return text.substr(bounds[0], bounds[1] - bounds[0]);
  }
};

Pattern::Pattern() : compiled_(std::make_shared<Compiled>()) {}

Pattern::Pattern(const std::string& expression) : Pattern() {
  const std::string source = with_unicode_spaces(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset,
                                      nullptr));
  if (!compiled_->code)
    fail("the pattern {} is not supported: {}", config::show(expression), pcre_message(error));
  uint32_t matches_nothing = 0;
  pcre2_pattern_info(compiled_->code.get(), PCRE2_INFO_MATCHEMPTY, &matches_nothing);
  if (matches_nothing != 0)
    fail("the pattern {} can match the empty text, which is not supported",
         config::show(expression));
  // If this fails, matching is only slower.
  pcre2_jit_compile(compiled_->code.get(), PCRE2_JIT_COMPLETE);
}

Pattern Pattern::any_of(const std::vector<std::string>& words) {
  Pattern pattern;
  for (const std::string& word : words) {
    if (word.empty()) continue;
    pattern.compiled_->words.insert(word);
    pattern.compiled_->lengths[static_cast<unsigned char>(word[0])].insert(word.size());
  }
  return pattern;
}

void Pattern::split(std::string_view text,
                    c10::function_ref<void(std::string_view, bool)> visit) const {
  for (size_t at = 0; at < text.size();) {
    const std::string_view match = compiled_->find(text, at);
    const size_t begin = match.data() - text.data();
    if (begin > at) visit(text.substr(at, begin - at), false);
    if (!match.empty()) visit(match, true);
    at = begin + match.size();
  }
}

}  // namespace deepshard::data

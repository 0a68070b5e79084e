#define PCRE2_CODE_UNIT_WIDTH 8

#include <deepshard/config_schemas/document.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/launcher/text/pattern.h>
#include <pcre2.h>

#include <algorithm>
#include <array>

namespace deepshard::text {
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
};

Pattern::Pattern(const std::string& expression) : compiled_(std::make_shared<Compiled>()) {
  const std::string source = with_unicode_spaces(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset,
                                      nullptr));
  if (!compiled_->code)
    fail("the pattern {} is not supported: {}", config::show(expression), pcre_message(error));
  pcre2_jit_compile(compiled_->code.get(),
                    PCRE2_JIT_COMPLETE);  // without it, matching is only slower
}

Pattern Pattern::any_of(std::vector<std::string> words) {
  std::ranges::sort(words, std::greater{}, &std::string::size);
  std::string expression;
  for (const std::string& word : words) {
    if (!expression.empty()) expression += '|';
    for (const char c : word) {
      const auto byte = static_cast<unsigned char>(c);
      expression += byte < 0x80 && std::isalnum(byte) == 0 ? fmt::format("\\x{:02x}", byte)
                                                           : std::string(1, c);
    }
  }
  return Pattern(expression);
}

void Pattern::split(std::string_view text,
                    c10::function_ref<void(std::string_view, bool)> visit) const {
  size_t at = 0;
  while (at < text.size()) {
    const int found =
        pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                    at, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, compiled_->match.get(), nullptr);
    if (found == PCRE2_ERROR_NOMATCH) return visit(text.substr(at), false);
    if (found < 0) fail("the tokenizer's pattern cannot split this text: {}", pcre_message(found));
    const PCRE2_SIZE* const bounds = pcre2_get_ovector_pointer(compiled_->match.get());
    const size_t begin = bounds[0];
    const size_t end = bounds[1];
    if (begin > at) visit(text.substr(at, begin - at), false);
    visit(text.substr(begin, end - begin), true);
    at = end;
  }
}

}  // namespace deepshard::text

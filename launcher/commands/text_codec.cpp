#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/commands/text_codec.h>
#include <deepshard/launcher/prepare/requests.h>

namespace deepshard::launcher {
namespace {

void require_utf8_prompt(std::string_view text) {
  if (valid_utf8_length(text) < text.size()) fail("the prompt is not UTF-8");
}

class ByteCodec final : public TextCodec {
 public:
  explicit ByteCodec(int64_t vocabulary) : vocabulary_(vocabulary) {}

  int64_t size() const override { return 256; }
  Tokens encode(const std::string& text) override {
    Tokens tokens;
    for (const char byte : text.empty() ? "\n" : text)
      tokens.push_back(static_cast<unsigned char>(byte));
    if (std::ranges::max(tokens) >= vocabulary_)
      fail("--prompt has a byte beyond the model's {} tokens", vocabulary_);
    return tokens;
  }
  std::string decode(const Tokens& tokens, size_t first) override {
    std::string text;
    for (const int64_t token : std::span(tokens).subspan(first)) text += static_cast<char>(token);
    return text;
  }

 private:
  int64_t vocabulary_;
};

class NativeCodec final : public TextCodec {
 public:
  explicit NativeCodec(std::unique_ptr<data::Tokenizer> tokenizer)
      : tokenizer_(std::move(tokenizer)) {}

  int64_t size() const override { return tokenizer_->size(); }
  Tokens encode(const std::string& text) override {
    require_utf8_prompt(text);
    const std::vector<data::Token> tokens = tokenizer_->encode(text);
    // A prompt that spells its own BOS token gets no second one.
    const bool repeats = tokens.size() > 1 && tokens[0] == tokens[1] &&
                         !tokenizer_->encode("").empty() &&
                         tokenizer_->encode("").front() == tokens[0];
    return {tokens.begin() + (repeats ? 1 : 0), tokens.end()};
  }
  std::string decode(const Tokens& tokens, size_t first) override {
    std::string text;
    for (const int64_t token : std::span(tokens).subspan(first)) text += tokenizer_->decode(token);
    return text;
  }

 private:
  std::unique_ptr<data::Tokenizer> tokenizer_;
};

class TransformersCodec final : public TextCodec {
 public:
  TransformersCodec(const data::TokenizerFiles& files, const models::Architecture& model,
                    const char* purpose, PythonProcess& python)
      : python_(python),
        purpose_(purpose),
        size_(call({{"do", "open_tokenizer"}, {"folder", python.stage(files, model.json())}})) {}

  int64_t size() const override { return size_; }
  Tokens encode(const std::string& text) override {
    require_utf8_prompt(text);
    return call({{"do", "encode"}, {"text", text}});
  }
  Tokens encode_chat(const config::Json& messages) override {
    for (const config::Json& message : messages)
      require_utf8_prompt(message["content"].get<std::string>());
    return call({{"do", "encode_chat"}, {"messages", messages}});
  }
  std::string decode(const Tokens& tokens, size_t first) override {
    // SentencePiece drops the space that starts a text, so the token before is decoded too.
    const auto start = tokens.begin() + static_cast<int64_t>(first);
    const auto text_until = [&](auto end) -> std::string {
      return call({{"do", "decode"}, {"ids", Tokens(start - 1, end)}});
    };
    const std::string before = text_until(start);
    std::string text = text_until(tokens.end());
    text.erase(text.begin(), std::ranges::mismatch(text, before).in1);
    // The last character may be incomplete.
    constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
    while (text.ends_with(kReplacement)) text.resize(text.size() - kReplacement.size());
    return text;
  }

 private:
  config::Json call(const config::Json& request) const { return python_.call(request, purpose_); }

  PythonProcess& python_;
  const char* purpose_;
  int64_t size_;
};

}  // namespace

std::unique_ptr<TextCodec> TextCodec::of_bytes(int64_t vocabulary) {
  return std::make_unique<ByteCodec>(vocabulary);
}

std::unique_ptr<TextCodec> TextCodec::of_tokenizer(const data::TokenizerFiles& files,
                                                   const models::Architecture& model, bool chats,
                                                   PythonProcess& python) {
  if (!chats && is_native_tokenizer(files, model))
    return std::make_unique<NativeCodec>(files.open(model.config().vocabulary));
  return std::make_unique<TransformersCodec>(files, model,
                                             chats ? "--chat" : "this model's tokenizer", python);
}

TextCodec::Tokens TextCodec::encode_chat(const config::Json& /*messages*/) {
  fail("--chat needs a tokenizer with a chat template, but the model takes bytes");
}

}  // namespace deepshard::launcher

#pragma once

#include <deepshard/launcher/prepare/python_process.h>
#include <deepshard/models/architecture.h>

namespace deepshard::launcher {

/// Turns `generate`'s prompts into tokens, and its tokens into text.
class TextCodec {
 public:
  using Tokens = std::vector<int64_t>;

  /// Treats each byte as a token.
  static std::unique_ptr<TextCodec> of_bytes(int64_t vocabulary);
  /// Uses Transformers' tokenizer, through `python`, if `chats` or if the built-in one does not
  /// fit.
  static std::unique_ptr<TextCodec> of_tokenizer(const data::TokenizerFiles& files,
                                                 const models::Architecture& model, bool chats,
                                                 PythonProcess& python);
  virtual ~TextCodec() = default;

  /// Returns one more than the highest token that stands for some text.
  virtual int64_t size() const = 0;
  virtual Tokens encode(const std::string& text) = 0;
  /// Applies the chat template to a list of messages, and asks for the assistant's turn.
  virtual Tokens encode_chat(const config::Json& messages);
  /// Returns the text of `tokens` from `first` on. A longer list gives a text that starts with
  /// this one.
  virtual std::string decode(const Tokens& tokens, size_t first) = 0;
};

}  // namespace deepshard::launcher

// Reads a tokenizer.json into a Tokenizer. Each setting that affects tokens is applied or refused.
#include <deepshard/common/fail.h>
#include <deepshard/data/tokenizer/json.h>
#include <deepshard/data/tokenizer/tokenizer.h>

namespace deepshard::data {

class TokenizerReader {
  using Json = config::Json;

 public:
  explicit TokenizerReader(Tokenizer& tokenizer) : to_(tokenizer) {
    // The file spells each byte as one printable character.
    for (int byte = 0, stand_in = 256; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      bytes_[printable ? byte : stand_in++] = static_cast<char>(byte);
    }
  }

  void read(const Json& root) {
    const Json& model = root.at("model");
    if (model.value("type", "BPE") != "BPE") refuse("the model " + config::show(model["type"]));
    for (const char* key :
         {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      if (is_set(model, key)) refuse(fmt::format("BPE with {}", key));
    }
    for (const Json& step : steps(root, "normalizer", "normalizers"))
      refuse("the normalizer " + config::show(step.at("type")));
    read_vocabulary(model);
    read_added(config::lookup(root, "added_tokens"));
    bool on_bytes = false;
    for (const Json& step : steps(root, "pre_tokenizer", "pretokenizers")) {
      if (on_bytes) refuse("a pre-tokenizer after ByteLevel");
      on_bytes = step.at("type") == "ByteLevel";
      read_cut(step);
    }
    if (!on_bytes) refuse("BPE without the ByteLevel pre-tokenizer");
    for (const Json& step : steps(root, "post_processor", "processors")) read_template(step);
  }

 private:
  static constexpr int64_t kMostTokens = int64_t{1} << 24;

  [[noreturn]] static void refuse(const std::string& what) {
    fail(
        "{} is not supported, only byte-level BPE; tokenize the data elsewhere, into a .npy or "
        ".bin file",
        what);
  }

  static bool is_set(const Json& object, const char* key) {
    const Json& value = config::lookup(object, key);
    return !value.is_null() && value != false && value != 0 && value != Json("");
  }

  /// Returns the steps under `key` as a flat list, which may be empty.
  static std::vector<Json> steps(const Json& root, const char* key, const char* list) {
    std::vector<Json> flat;
    const std::function<void(const Json&)> add = [&](const Json& step) {
      if (step.at("type") != "Sequence") return flat.push_back(step);
      for (const Json& inner : step.at(list)) add(inner);
    };
    if (is_set(root, key)) add(root[key]);
    return flat;
  }

  static Token token_of(const Json& id) {
    if (!id.is_number_unsigned() || id >= kMostTokens)
      fail("the token id {} is not from 0 to {}", config::show(id), kMostTokens - 1);
    return id;
  }

  /// Returns the bytes that a vocabulary entry spells, or "" if no text can have that spelling.
  std::string bytes_of(std::string_view spelling) const {
    std::string bytes;
    for (size_t i = 0; i < spelling.size(); ++i) {
      int code = static_cast<unsigned char>(spelling[i]);
      if (code >= 0xE0) return "";
      if (code >= 0x80) code = (code & 0x1F) << 6 | (spelling[++i] & 0x3F);
      const auto found = bytes_.find(code);
      if (found == bytes_.end()) return "";
      bytes += found->second;
    }
    return bytes;
  }

  void spell(Token token, std::string bytes) {
    if (token >= to_.spellings_.size()) to_.spellings_.resize(token + 1);
    to_.spellings_[token] = std::move(bytes);
  }

  void read_vocabulary(const Json& model) {
    std::unordered_map<std::string, Token> tokens;
    for (const auto& [spelling, id] : model.at("vocab").items()) {
      const Token token = tokens[spelling] = token_of(id);
      const std::string bytes = bytes_of(spelling);
      spell(token, bytes.empty() ? spelling : bytes);
      if (bytes.size() == 1) to_.byte_tokens_[static_cast<unsigned char>(bytes[0])] = token;
      if (is_set(model, "ignore_merges")) to_.whole_words_[bytes] = token;
    }
    if (is_set(model, "unk_token") &&
        std::ranges::count(to_.byte_tokens_, std::optional<Token>()) > 0)
      refuse("BPE with an unk_token for missing bytes");
    const auto find = [&](const std::string& spelling) {
      const auto found = tokens.find(spelling);
      if (found == tokens.end())
        fail("a merge needs {}, which is not in the vocabulary", config::show(spelling));
      return found->second;
    };
    for (const Json& merge : model.at("merges")) {
      // Older files write "a b", and newer ones ["a", "b"].
      const std::string both = merge.is_string() ? merge.get<std::string>() : "";
      const std::string left =
          merge.is_string() ? both.substr(0, both.find(' ')) : merge.at(0).get<std::string>();
      const std::string right =
          merge.is_string() ? both.substr(both.find(' ') + 1) : merge.at(1).get<std::string>();
      to_.merges_.add(find(left), find(right), find(left + right));
    }
  }

  /// Reads the added tokens. Those that skip the normalizer are matched first.
  void read_added(const Json& list) {
    std::array<std::vector<std::string>, 2> passes;
    for (const Json& entry : list) {
      const std::string content = entry.at("content");
      for (const char* key : {"single_word", "lstrip", "rstrip"}) {
        if (is_set(entry, key))
          refuse(fmt::format("the added token {} with {}", config::show(content), key));
      }
      if (content.empty()) continue;
      spell(to_.added_[content] = token_of(entry.at("id")), content);
      passes[is_set(entry, "normalized") ? 1 : 0].push_back(content);
    }
    for (const std::vector<std::string>& words : passes) {
      if (!words.empty()) to_.cuts_.push_back({Pattern::any_of(words), true});
    }
  }

  void read_cut(const Json& step) {
    Tokenizer::Cut& cut = to_.cuts_.emplace_back();
    if (step["type"] == "ByteLevel") {
      cut.adds_space = step.at("add_prefix_space");
      if (step.value("use_regex", true))
        cut.pattern.emplace(
            R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
    } else if (step["type"] == "Digits") {
      cut.pattern.emplace(is_set(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
    } else if (step["type"] == "Split") {
      cut.keeps_rest = step.at("behavior") == "Isolated";
      if (!cut.keeps_rest && (step["behavior"] != "Removed" || !is_set(step, "invert")))
        refuse("a Split with the behavior " + config::show(step["behavior"]));
      const Json& pattern = step.at("pattern");
      cut.pattern = pattern.contains("Regex")
                        ? Pattern(pattern["Regex"].get<std::string>())
                        : Pattern::any_of({pattern.at("String").get<std::string>()});
    } else {
      refuse("the pre-tokenizer " + config::show(step["type"]));
    }
  }

  void read_template(const Json& step) {
    if (step["type"] == "ByteLevel") return;  // it changes only offsets
    if (step["type"] != "TemplateProcessing")
      refuse("the post-processor " + config::show(step["type"]));
    std::vector<Token> before;
    std::vector<Token>* side = &before;
    for (const Json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        side = &to_.suffix_;
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        side->push_back(token_of(id));
        if (side->back() >= to_.spellings_.size()) spell(side->back(), name);
      }
    }
    to_.prefix_.insert(to_.prefix_.begin(), before.begin(), before.end());
  }

  Tokenizer& to_;
  std::unordered_map<int, char> bytes_;  // by code point
};

Tokenizer::Tokenizer(const std::string& file, std::string_view json) {
  try {
    TokenizerReader(*this).read(parse_json(json));
  } catch (const Error& fault) {
    fail("{}: {}", file, fault.what());
  } catch (const config::Json::exception& fault) {
    const std::string_view message = fault.what();
    fail("{} is not a tokenizer.json: {}", file, message.substr(message.find(']') + 2, 160));
  }
}

}  // namespace deepshard::data

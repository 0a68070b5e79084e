#include <ATen/ops/tensor.h>
#include <deepshard/common/text.h>
#include <deepshard/data/tokenizer/tokenizer.h>
#include <deepshard/launcher/commands/sampling.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/support/expect.h>

#include <random>

namespace deepshard::testing {
namespace {

data::Tokenizer tokenizer_with(const Json& patch) {
  Json described = Json::parse(read_file(small_llama() + "/tokenizer.json"));
  described.merge_patch(patch);
  return {"tokenizer.json", described.dump()};
}

TEST(Tokenizer, GivesTheIdsOfTheTokenizersLibraryInEveryVariant) {
  const Json recorded = recorded_llama();
  ASSERT_EQ(recorded["tokenizers"].size(), 5);
  for (const Json& variant : recorded["tokenizers"]) {
    EXPECT_EQ(Json(tokenizer_with(variant["patch"]).encode(recorded["text"].get<std::string>())),
              variant["ids"])
        << variant["patch"];
  }
}

TEST(Tokenizer, DecodesAnyValidTextBackToItself) {
  data::Tokenizer tokenizer = tokenizer_with(Json::object());
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string original;
    while (original.size() < 40) {
      std::string bytes(4, ' ');
      for (char& byte : bytes)
        byte = static_cast<char>(random() % 3 == 0 ? random() : 0x80 + random() % 0x70);
      original += bytes.substr(0, valid_utf8_length(bytes)) +
                  std::string(random() % 3, " e\n"[random() % 3]);
    }
    ASSERT_NO_THROW(Json(original).dump());
    std::string decoded;
    for (const data::Token token : tokenizer.encode(original)) decoded += tokenizer.decode(token);
    ASSERT_EQ(decoded, original);
  }
  for (const char c : {' ', 'e'}) EXPECT_FALSE(tokenizer.encode(std::string(1 << 19, c)).empty());
  for (const char* bad : {"\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82", "\x80"})
    EXPECT_EQ(valid_utf8_length(bad), 0);
}

TEST(Tokenizer, RefusesByNameWhatItWouldGetWrong) {
  for (const auto& [patch, name] : std::map<std::string, std::string>{
           {R"({"model": {"type": "Unigram"}})", "Unigram"},
           {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
           {R"({"model": {"dropout": 0.1}})", "dropout"},
           {R"({"model": {"merges": ["q qq"]}})", "not in the vocabulary"},
           {R"({"model": {"vocab": {"a": -1}}})", "token id -1"},
           {R"({"normalizer": {"type": "NFC"}})", "NFC"},
           {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
           {R"({"pre_tokenizer": null})", "without the ByteLevel"},
           {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
           {R"({"added_tokens": [{"id": 0, "content": "<mask>", "lstrip": true}]})", "lstrip"},
           {R"({"model": null})", "is not a tokenizer.json"}})
    EXPECT_TRUE(fails_with(name, [&] { tokenizer_with(Json::parse(patch)); }));
  EXPECT_TRUE(fails_with("nested", [] { data::Tokenizer("t", std::string(100'000, '[')); }));
}

TEST(Tokenizer, RefusesPatternsThatOnigurumaReadsOtherwise) {
  EXPECT_TRUE(fails_with("a count before +", [] { data::Pattern(R"(\p{N}{1,3}+)"); }));
  EXPECT_TRUE(fails_with("has \\h", [] { data::Pattern(R"(\h+)"); }));
  EXPECT_TRUE(fails_with("the empty text", [] { data::Pattern("a*"); }));
  EXPECT_NO_THROW(data::Pattern(R"(\x{85}+|\p{L}+|\p{N}{1,3})"));
}

TEST(Tokenizer, FindsTheLongestOfManyAddedTokens) {
  Json added;
  for (int i = 0; i < 20'000; ++i)
    added.push_back({{"id", 1000 + i}, {"content", fmt::format("<extra_{}", i)}});
  EXPECT_EQ(tokenizer_with({{"added_tokens", added}}).encode("<extra_19999<extra_1"),
            (std::vector<data::Token>{20'999, 1001}));
}

TEST(Sampling, TemperatureThenTopKThenTopP) {
  const at::Tensor logits = at::tensor({0.1, 0.4, 0.2, 0.3}).log();
  const auto gives = [&](double temperature, int64_t k, double p,
                         const std::vector<double>& weights) {
    launcher::GenerateArguments arguments;
    arguments.temperature = temperature;
    arguments.top_k = k;
    arguments.top_p = p;
    return close(launcher::token_probabilities(logits, arguments),
                 at::tensor(weights).div(at::tensor(weights).sum()), 1e-6);
  };
  EXPECT_TRUE(gives(0.5, 0, 1, {1, 16, 4, 9}));
  EXPECT_TRUE(gives(0, 0, 1, {0, 1, 0, 0}));
  EXPECT_TRUE(gives(1, 3, 1, {0, 4, 2, 3}));
  EXPECT_TRUE(gives(1, 3, 0.75, {0, 4, 0, 3}));
  EXPECT_TRUE(gives(1, 99, 0, {0, 1, 0, 0}));
}

}  // namespace
}  // namespace deepshard::testing

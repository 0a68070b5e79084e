#include <deepshard/data/corpus.h>
#include <deepshard/data/dataset.h>
#include <deepshard/data/sample_order.h>
#include <deepshard/models/model_source.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>

#include <algorithm>
#include <numeric>

namespace deepshard::testing {
namespace {

std::vector<int64_t> epoch_of(const data::SampleOrder& order, int64_t samples, int64_t epoch) {
  std::vector<int64_t> seen(samples);
  for (int64_t i = 0; i < samples; ++i) seen[i] = order[epoch * samples + i];
  return seen;
}

TEST(SampleOrder, EveryEpochVisitsEverySampleOnceInANewOrder) {
  for (int64_t samples = 1; samples < 300; samples += 1 + samples / 16) {
    std::vector<int64_t> all(samples);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(epoch_of({samples, std::nullopt}, samples, 2), all);
    std::set<std::vector<int64_t>> orders{all};
    for (const uint64_t seed : {0, 1}) {
      for (const int64_t epoch : {0, 1}) {
        std::vector<int64_t> seen = epoch_of({samples, seed}, samples, epoch);
        orders.insert(seen);
        std::ranges::sort(seen);
        ASSERT_EQ(seen, all);
      }
    }
    EXPECT_TRUE(samples < 12 || orders.size() == 5) << samples;
  }
}

using Ids = std::vector<int64_t>;

Ids ids_in(const data::TokenFile& file) {
  Ids ids(file.size());
  file.read(0, ids);
  return ids;
}

template <class Element>
std::string raw_bytes(const std::vector<Element>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Element)};
}

std::string npy_bytes(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x01") + '\0' + static_cast<char>(header.size()) + '\0' + header +
         data;
}

class Corpus : public ::testing::Test {
 protected:
  void SetUp() override { setenv("DEEPSHARD_CACHE", (scratch / "cache").c_str(), 1); }

  Ids read(const std::string& name, std::string_view bytes,
           const std::string& model = "gpt2-nano") {
    arguments.files = {scratch.write(name, bytes)};
    return open(model);
  }

  Ids open(const std::string& model) const {
    return ids_in(
        data::Corpus(
            arguments,
            models::ModelSource(model, models::ModelSource::Weights::random).architecture(),
            data::TokenizerFiles::find(model, ""))
            .open([](const std::string&) {}));
  }

  Verdict refuses(std::string_view part, const std::string& name, std::string_view bytes) {
    return fails_with(part, [&] { read(name, bytes, small_llama()); });
  }

  const Scratch scratch;
  data::DataArguments arguments;
};

TEST_F(Corpus, JsonLinesAreTheirTextsWithAnEndAfterEach) {
  const std::string lines =
      "\xEF\xBB\xBF{\"text\": \"a\\u00e9\", \"body\": \"x\"}\r\n\r\n{\"body\": \"\", \"text\": "
      "\"The\"}";
  EXPECT_EQ(read("a.jsonl", lines), (Ids{'a', 0xC3, 0xA9, '\n', 'T', 'h', 'e', '\n'}));
  EXPECT_EQ(read("a.JSONL", lines, small_llama()), read("a.txt",
                                                        "\xEF\xBB\xBF"
                                                        "a\xC3\xA9<|endoftext|>The<|endoftext|>",
                                                        small_llama()));
  arguments.text_field = "body";
  EXPECT_EQ(read("a.jsonl", lines), (Ids{'x', '\n', '\n'}));
  EXPECT_TRUE(refuses("--text-field is for JSON Lines", "a.txt", "a"));
}

TEST_F(Corpus, AnEditedFileIsTokenizedAnew) {
  EXPECT_NE(read("a.txt", "one", small_llama()), read("a.txt", "two", small_llama()));
}

TEST_F(Corpus, ABadLineIsNamedAndLeavesNoTokensBehind) {
  EXPECT_TRUE(refuses("a.jsonl:2: it is not JSON", "a.jsonl", "{\"text\": \"a\"}\n{\"text\": "));
  EXPECT_TRUE(refuses("has no \"text\", but has \"content\"", "a.jsonl", "{\"content\": \"a\"}"));
  EXPECT_TRUE(refuses("is 5, not text", "a.jsonl", "{\"text\": 5}"));
  EXPECT_TRUE(refuses("nested more than 64", "a.jsonl", std::string(1 << 20, '[')));
  EXPECT_TRUE(refuses("not UTF-8 at offset 3", "a.txt", "caf\xE9 au lait"));
  EXPECT_TRUE(refuses("gzip", "a.jsonl", "\x1F\x8B\x08 and more"));
  EXPECT_TRUE(refuses("bzip2", "a.bin", "BZh51AY&SY"));
  EXPECT_TRUE(
      refuses("tar archive", "a.txt", std::string(257, 'a') + "ustar" + std::string(250, '\0')));
  for (const auto& entry : std::filesystem::directory_iterator(scratch / "cache/tokens"))
    EXPECT_EQ(entry.path().extension(), ".lock");
}

TEST_F(Corpus, JsonLinesMayEndInAnyWay) {
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    EXPECT_EQ(read("a.jsonl", fmt::format(R"({{"text": "a"}}{0}{{"text": "b"}}{0})", end)),
              (Ids{'a', '\n', 'b', '\n'}));
    EXPECT_TRUE(refuses("a.jsonl:2:", "a.jsonl", R"({"text": "a"})" + end + "{"));
  }
}

TEST_F(Corpus, RefusesWhatIsNotTheTextThatWasMeant) {
  for (const char* name : {"a.csv", "a.TSV"})
    EXPECT_TRUE(refuses("is a table", name, "text\n\"a, b\"\n"));
  EXPECT_TRUE(refuses("looks like JSON Lines", "a.txt", R"({"text": "a"})"));
  EXPECT_TRUE(refuses(R"("text" is empty in every line)", "a.jsonl",
                      "{\"text\": \"\"}\n{\"text\": \" \"}"));
  arguments.format = "text";
  EXPECT_EQ(read("a.csv", "a,b"), (Ids{'a', ',', 'b'}));
}

TEST_F(Corpus, BytesWithoutATokenAreDroppedOnlyOnRequest) {
  Json tokenizer = Json::parse(read_file(small_llama() + "/tokenizer.json"));
  Json& vocabulary = tokenizer["model"]["vocab"];
  vocabulary["~~~"] = vocabulary["~"];
  vocabulary.erase("~");
  scratch.write("model/tokenizer.json", tokenizer.dump());
  scratch.write("model/config.json", read_file(small_llama() + "/config.json"));
  const std::string lines = "{\"text\": \"a\"}\n{\"text\": \"~\"}";
  EXPECT_TRUE(fails_with("a.jsonl:2: the tokenizer's vocabulary has no token for the byte 0x7E",
                         [&] { read("a.jsonl", lines, scratch / "model"); }));
  arguments.drop_unknown_bytes = true;
  EXPECT_EQ(read("a.txt", "a~", scratch / "model"), read("a.txt", "a", small_llama()));
}

TEST_F(Corpus, RefusesTokensThatTransformersWouldNotGive) {
  scratch.write("model/tokenizer.json", read_file(small_llama() + "/tokenizer.json"));
  scratch.write("model/config.json", R"({"model_type": "gpt2", "vocab_size": 9000})");
  EXPECT_TRUE(fails_with("no eos_token_id",
                         [&] { read("a.jsonl", R"({"text": "a"})", scratch / "model"); }));
  scratch.write("model/tokenizer_config.json", R"({"add_prefix_space": true})");
  EXPECT_TRUE(fails_with("sets add_prefix_space", [&] { read("a.txt", "a", scratch / "model"); }));
}

TEST_F(Corpus, ATruncatedCacheIsMadeAgain) {
  const Ids expected = read("a.txt", "one two three", small_llama());
  for (const size_t size : {130, 20, 0}) {
    for (const auto& entry : std::filesystem::directory_iterator(scratch / "cache/tokens")) {
      if (entry.path().extension() == ".npy") std::filesystem::resize_file(entry.path(), size);
    }
    EXPECT_EQ(open(small_llama()), expected);
  }
}

TEST_F(Corpus, ReadsBinAndNpyOfEveryWidth) {
  EXPECT_EQ(read("a.bin", raw_bytes<uint16_t>({1, 50'000, 7}), "gpt2"), (Ids{1, 50'000, 7}));
  std::vector<int32_t> header(256);
  header[0] = 20240520;
  header[2] = 2;
  EXPECT_EQ(read("a.bin", raw_bytes(header) + raw_bytes<uint16_t>({4, 5})), (Ids{4, 5}));
  const std::string wide = raw_bytes(std::vector<uint32_t>(40, 9));
  EXPECT_TRUE(refuses("wider integers", "a.bin", wide));
  EXPECT_TRUE(refuses("looks like text", "a.bin", std::string(100, 'a')));
  EXPECT_TRUE(refuses("2-byte tokens", "a.bin", "abc"));

  const auto header_of = [](const char* type, const char* shape, const char* by_columns = "False") {
    return fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n", type, by_columns,
                       shape);
  };
  EXPECT_EQ(read("a.npy",
                 npy_bytes(header_of("<i4", "(2, 2)"), raw_bytes<int32_t>({1, -100, 3, 70'000}))),
            (Ids{1, -100, 3, 70'000}));
  EXPECT_EQ(read("a.npy", npy_bytes(header_of("<i8", "(1,)"), raw_bytes<int64_t>({6}))), Ids{6});
  EXPECT_EQ(read("a.npy", npy_bytes(header_of("|u1", "(1,)"), "\xFE")), Ids{254});
  EXPECT_TRUE(
      refuses("little-endian integers", "a.npy", npy_bytes(header_of("<f4", "(1,)"), "abcd")));
  EXPECT_TRUE(
      refuses("little-endian integers", "a.npy", npy_bytes(header_of(">u2", "(1,)"), "ab")));
  EXPECT_TRUE(refuses("by columns", "a.npy", npy_bytes(header_of("<u2", "(1, 1)", "True"), "ab")));
  const std::string whole = npy_bytes(header_of("<u2", "(2,)"), "abcd");
  for (size_t length = 0; length < whole.size(); ++length)
    ASSERT_TRUE(refuses("the data file", "a.npy", whole.substr(0, length))) << length;
  arguments.token_type = "uint32";
  EXPECT_EQ(read("a.bin", wide), Ids(40, 9));
}

TEST(Dataset, SamplesOverlapByOneToken) {
  const Scratch scratch;
  const auto open = [&](std::string_view bytes, int64_t vocabulary) {
    return data::TokenStream("text", data::TokenFile::of_bytes(scratch.write("text", bytes)), 3,
                             vocabulary);
  };
  EXPECT_TRUE(fails_with("token 122 at position 2", [&] { open("abzab", 100); }));
  EXPECT_TRUE(fails_with("position 2000001", [&] {
    open(std::string(2'000'001, 'a') + "zaaa", 100).read(Ids{666'667});
  }));
  const data::TokenStream data = open("abcdefghijk\xC3\xA9z", 256);
  EXPECT_EQ(data.samples(), 4);
  const data::Batch batch = data.read(Ids{1, 3});
  const auto tokens = [](const at::Tensor& t) {
    return Ids(t.data_ptr<int64_t>(), t.data_ptr<int64_t>() + t.numel());
  };
  EXPECT_EQ(tokens(batch.inputs), (Ids{'d', 'e', 'f', 'j', 'k', 0xC3}));
  EXPECT_EQ(tokens(batch.targets), (Ids{'e', 'f', 'g', 'k', 0xC3, 0xA9}));
}

}  // namespace
}  // namespace deepshard::testing

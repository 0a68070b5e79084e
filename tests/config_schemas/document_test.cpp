#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>

#include <random>

namespace deepshard::testing {
namespace {

Verdict faults(std::string_view text, int64_t line, std::string_view part) {
  const config::Document document = config::parse_document(text);
  if (document.faults.empty()) return ::testing::AssertionFailure() << "it was accepted";
  return document.faults[0].line == line
             ? contains(document.faults[0].message, part)
             : ::testing::AssertionFailure() << "at line " << document.faults[0].line;
}

std::string as_utf16(std::string_view ascii, bool big_endian, bool marked) {
  std::string bytes = !marked ? "" : big_endian ? "\xFE\xFF" : "\xFF\xFE";
  for (const char letter : ascii)
    bytes += big_endian ? std::string{'\0', letter} : std::string{letter, '\0'};
  return bytes;
}

TEST(Document, EveryWayOfSavingGivesTheCleanResult) {
  const std::string clean = R"({"a": {"b": [0.5, 1000], "c": true}, "d": "x y", "e": null})";
  for (const std::string& text : std::vector<std::string>{
           // NOLINTNEXTLINE(bugprone-suspicious-missing-comma)
           "\xEF\xBB\xBF{ // note\r\n\"a\": {\r\n\"b\": /* x */ [5e-1, 1e3,], # more\r\"c\": "
           "true,},\r\n\"d\": \"x y\", \"e\": null}\r\n\x1A",
           "a: {\n  b: [\n    .5\n    1_000\n  ]\n  c: TRUE // caf\xE9\n}\nd: x y\ne: null\n",
           "{'a': {'b': (0.5, +1000.), 'c': True}, 'd': 'x\\u0020y', 'e': None}",
           "{\u201Ca\u201D:\u00A0{b: [0.5, 1000], c: true\u00A0}, d: \u2018x y\u2019, e: null}",
           as_utf16(clean, false, true), as_utf16(clean, true, true),
           as_utf16(clean, false, false)}) {
    const config::Document document = config::parse_document(text);
    EXPECT_TRUE(document.faults.empty()) << text;
    EXPECT_EQ(document.root, Json::parse(clean)) << text;
    EXPECT_FALSE(document.plain_json);
  }
  EXPECT_TRUE(config::parse_document(clean).plain_json);
}

TEST(Document, NamesTheLineAndTheCauseOfWhatIsAmbiguous) {
  EXPECT_TRUE(faults("{\"a\": 1,\n\"a\": 2\n}\n", 2, "twice"));
  EXPECT_TRUE(faults("{\n\"a\": 1 \"b\": 2}", 2, "comma is missing"));
  EXPECT_TRUE(faults("{\"a\": 1,,}", 1, "nothing before this comma"));
  EXPECT_TRUE(faults("{\"a\": {\n\"b\": 1}", 1, "cut short"));
  EXPECT_TRUE(faults("{\"a\": 0,001}", 1, "decimal point"));
  EXPECT_TRUE(faults("{\"a\": 010}", 1, "octal"));
  EXPECT_TRUE(faults(R"({"a": "C:\data"})", 1, "backslash"));
  EXPECT_TRUE(faults("{\"a\": \"caf\xE9\"}", 1, "UTF-8"));
  EXPECT_TRUE(faults("a:\n  b: 1\n", 2, "YAML"));
  EXPECT_TRUE(faults("{}\n{}", 2, "follows the closing brace"));
  EXPECT_TRUE(faults("config = {}", 1, "not Python"));
  EXPECT_TRUE(faults("[1]", 1, "object"));
  EXPECT_TRUE(faults(" \n", 0, "empty"));
  EXPECT_TRUE(faults(as_utf16("{}", false, true) + "x", 0, "not text"));
}

TEST(Document, AWrongPathGetsItsOwnMessage) {
  const Scratch scratch;
  scratch.write("ds_config.json.txt", "{}");
  EXPECT_TRUE(fails_with("did you mean", [&] { config::read_text(scratch / "ds_config.json"); }));
  EXPECT_TRUE(fails_with("the file inside it", [&] { config::read_text(scratch / ""); }));
  EXPECT_TRUE(fails_with("a file's path", [] { config::read_text(R"({"a": 1})"); }));
}

TEST(Document, RefusesPastItsLimits) {
  EXPECT_TRUE(faults("{\"a\": " + std::string(1'000'000, '['), 1, "64 levels"));
  EXPECT_TRUE(faults("{}" + std::string(config::kMaxBytes, ' '), 0, "16 MiB"));
  EXPECT_TRUE(faults("{\"" + std::string(2000, 'k') + "\": 1}", 1, "1024 bytes"));
}

TEST(Document, OverridesCreateBlocksAndKeepTextAsText) {
  config::Document document = config::parse_document(R"({"a": 1})");
  config::apply_override(document, "b.c.d=[1, 2]");
  config::apply_override(document, R"(e=1, "f": 2)");
  EXPECT_EQ(document.root,
            Json::parse(R"({"a": 1, "b": {"c": {"d": [1, 2]}}, "e": "1, \"f\": 2"})"));
  for (const char* bad : {"a.b=1", "a", "b..c=1", "=1", "b={"}) {
    document.faults.clear();
    config::apply_override(document, bad);
    EXPECT_EQ(document.faults.size(), 1) << bad;
  }
}

TEST(Document, AgreesWithAStrictParserOnDamagedText) {
  const std::string original = read_file(source_file("examples/ds_config.json"));
  const std::string alphabet = "{}[]\",:\\/*-.e019 \n\xFF#'u";
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string text = original;
    for (int edit = 0; edit <= trial % 3; ++edit) {
      text.replace(random() % text.size(), random() % 3, random() % 2,
                   alphabet[random() % alphabet.size()]);
    }
    const config::Document document = config::parse_document(text);
    const bool plain = document.faults.empty() && document.plain_json;
    ASSERT_EQ(plain, Json::accept(text)) << text;
    if (plain) {
      ASSERT_EQ(document.root, Json::parse(text));
    }
    accepted += plain ? 1 : 0;
    ASSERT_NO_THROW(resolve(ConfigSource::from_text(text), {}));
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace deepshard::testing

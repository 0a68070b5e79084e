#include <deepshard/config_schemas/document.h>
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

TEST(Document, ReadsCommentsAByteOrderMarkAndWindowsLineEnds) {
  const auto document =
      config::parse_document("\xEF\xBB\xBF{ // note\r\n\"a\": {\r\n\"b\": /* x */ 2}\r\n}\r\n");
  EXPECT_TRUE(document.faults.empty());
  EXPECT_EQ(config::lookup(document.root, "a.b"), 2);
  EXPECT_EQ(document.lines.at("a.b"), 3);
}

TEST(Document, NamesTheLineAndTheCause) {
  EXPECT_TRUE(faults("{\"a\": 1,\n\"a\": 2\n}\n", 2, "twice"));
  EXPECT_TRUE(faults("{\n\"a\": 1,\n}", 2, "comma"));
  EXPECT_TRUE(faults("{\n\n\"a\": True}", 3, "lower case"));
  EXPECT_TRUE(faults("[1]", 1, "object"));
  EXPECT_TRUE(faults(" \n", 0, "empty"));
  EXPECT_TRUE(faults(std::string_view("{\0}\0", 4), 0, "UTF-16"));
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

TEST(Document, DamagedTextIsValidOnlyIfItIsJson) {
  const std::string original = read_file(source_file("examples/ds_config.json"));
  const std::string alphabet = "{}[]\",:\\/*-.e019 \n\xFF";
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = original;
    for (int edit = 0; edit <= trial % 3; ++edit) {
      text.replace(random() % text.size(), random() % 3, random() % 2,
                   alphabet[random() % alphabet.size()]);
    }
    if (!resolve(ConfigSource::from_text(text), {.world_size = 2}).valid()) continue;
    ++accepted;
    ASSERT_TRUE(Json::accept(text, true)) << text;
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 2900);
}

}  // namespace
}  // namespace deepshard::testing

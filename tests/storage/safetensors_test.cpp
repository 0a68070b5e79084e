#include <deepshard/common/error.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/safetensors.h>

#include <random>

namespace deepshard::testing {
namespace {

using namespace std::string_view_literals;

constexpr auto kHeader = R"({"__metadata__": {"format": "pt"},
  "b": {"dtype": "F32", "shape": [1, 2], "data_offsets": [1, 9]},
  "a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
  "none": {"dtype": "BF16", "shape": [0, 3], "data_offsets": [9, 9]}})"sv;
constexpr auto kData = "\x07\0\0\x80\x3F\0\0\x20\xC0"sv;

TEST(Safetensors, ReadsUnalignedScalarAndEmptyTensors) {
  const Scratch scratch;
  const auto tensors =
      storage::read_safetensors(scratch.write("m", safetensors_bytes(kHeader, kData)));
  EXPECT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors.at("a").item<int>(), 7);
  EXPECT_EQ(tensors.at("b")[0][0].item<float>(), 1);
  EXPECT_EQ(tensors.at("b")[0][1].item<float>(), -2.5);
  EXPECT_EQ(tensors.at("none").sizes(), at::IntArrayRef({0, 3}));
}

TEST(Safetensors, RefusesEveryTruncation) {
  const Scratch scratch;
  const std::string whole = safetensors_bytes(kHeader, kData);
  for (size_t length = 0; length < whole.size(); ++length) {
    const std::string file = scratch.write("cut", whole.substr(0, length));
    EXPECT_TRUE(fails_with("cut is damaged", [&] { storage::read_safetensors(file); })) << length;
  }
}

TEST(Safetensors, RefusesHeadersThatDoNotDescribeTheData) {
  const Scratch scratch;
  for (const char* header :
       {R"({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}})",
        R"({"a": {"dtype": "F7", "shape": [2], "data_offsets": [0, 8]}})",
        R"({"a": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}})",
        R"({"a": {"dtype": "F32", "shape": [4611686018427387906], "data_offsets": [0, 8]}})",
        R"({"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
        R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
            "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
        R"({"a": 1})", "{}", "[]"}) {
    const std::string file = scratch.write("m", safetensors_bytes(header, "12345678"));
    EXPECT_TRUE(fails_with("is damaged", [&] { storage::read_safetensors(file); })) << header;
  }
}

TEST(Safetensors, ADamagedByteNeverLeadsOutsideTheFile) {
  const Scratch scratch;
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    std::string bytes = safetensors_bytes(kHeader, kData);
    const auto value = static_cast<char>(trial % 2 == 0 ? '0' + random() % 10 : random());
    bytes[random() % bytes.size()] = value;
    try {
      size_t total = 0;
      for (const auto& [name, tensor] : storage::read_safetensors(scratch.write("m", bytes))) {
        total += tensor.clone().nbytes();
      }
      ASSERT_EQ(total, kData.size());
    } catch (const Error& fault) {
      ASSERT_TRUE(contains(fault.what(), "is damaged"));
    }
  }
}

TEST(Safetensors, AnIndexNamesFilesBesideIt) {
  const Scratch scratch;
  scratch.write("one", safetensors_bytes(kHeader, kData));
  scratch.write("two", safetensors_bytes(
                           R"({"c": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}})", "x"));
  const auto read = [&](const char* index) {
    return storage::read_sharded_safetensors(scratch.write("index", index));
  };
  EXPECT_EQ(read(R"({"weight_map": {"a": "one", "b": "one", "c": "two"}})").size(), 4);
  EXPECT_TRUE(fails_with("beside it", [&] { read(R"({"weight_map": {"a": "../one"}})"); }));
  EXPECT_TRUE(fails_with("three", [&] { read(R"({"weight_map": {"a": "three"}})"); }));
}

}  // namespace
}  // namespace deepshard::testing

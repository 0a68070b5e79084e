#include <ATen/ops/empty.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/launcher/dataset.h>
#include <deepshard/storage/checksum.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace deepshard::launcher {
namespace {

int64_t token(char byte) { return static_cast<unsigned char>(byte); }

/// A model would train on these without complaint, and learn nothing of the text inside.
void refuse_containers(const std::string& name, std::string_view bytes) {
  using namespace std::string_view_literals;
  constexpr std::array kKinds{
      std::pair{"\x1F\x8B\x08"sv, "gzip data; unpack it"},
      std::pair{"\x28\xB5\x2F\xFD"sv, "zstd data; unpack it"},
      std::pair{"\xFD\x37zXZ\0"sv, "xz data; unpack it"},
      std::pair{"BZh91AY&SY"sv, "bzip2 data; unpack it"},
      std::pair{"PK\x03\x04"sv, "a zip archive; unpack it"},
      std::pair{"PAR1\x15"sv, "a Parquet table; export its text"},
      std::pair{"\xFF\xFE"sv, "UTF-16 or UTF-32 text; convert it to UTF-8"},
      std::pair{"\xFE\xFF"sv, "UTF-16 text; convert it to UTF-8"},
      std::pair{"version https://git-lfs"sv, "a Git LFS pointer; fetch the real file"}};
  for (const auto& [magic, kind] : kKinds) {
    if (bytes.starts_with(magic)) fail("the data file {} is {} first", name, kind);
  }
  // Without its mark, UTF-16 shows as letters with a zero between each two.
  const std::string_view head = bytes.substr(0, 256);
  for (const size_t zero : {0, 1}) {
    bool is_wide = head.size() >= 32;
    for (size_t i = 0; is_wide && i < head.size(); ++i)
      is_wide = i % 2 == zero ? head[i] == 0
                              : std::isprint(static_cast<unsigned char>(head[i])) != 0 ||
                                    std::isspace(static_cast<unsigned char>(head[i])) != 0;
    if (is_wide) fail("the data file {} is UTF-16 text; convert it to UTF-8 first", name);
  }
}

}  // namespace

Dataset::Dataset(const std::string& file, int64_t length, double eval_fraction, int64_t vocabulary)
    : name_(file), file_(file), length_(length) {
  const std::string_view bytes = file_.bytes();
  if (bytes.empty()) fail("the data file {} is empty", name_);
  refuse_containers(name_, bytes);
  if (vocabulary < 256) {
    const auto* stranger =
        std::ranges::find_if(bytes, [&](char c) { return token(c) >= vocabulary; });
    if (stranger != bytes.end()) {
      fail(
          "the data file {} has byte {} at offset {}, but the model has only {} tokens; use a "
          "vocab_size of 256 or more",
          name_, token(*stranger), stranger - bytes.begin(), vocabulary);
    }
  }
  samples_ = (std::ssize(bytes) - 1) / length_;
  held_out_ = std::llround(eval_fraction * static_cast<double>(samples_));
  if (eval_fraction > 0 && samples_ > 0) held_out_ = std::max<int64_t>(1, held_out_);
}

void Dataset::require_samples(int64_t global_batch) const {
  if (training_samples() >= global_batch) return;
  fail(
      "the data file {} is too short: its {} bytes give {} training samples of {} tokens, and one "
      "update needs {}; use more data, or lower --seq-len{} or train_batch_size",
      name_, file_.bytes().size(), training_samples(), length_, global_batch,
      held_out_ > 0 ? ", --eval-fraction" : "");
}

std::string Dataset::fingerprint() const {
  constexpr size_t kBlock = size_t{64} << 10;
  constexpr size_t kMostBlocks = 256;
  const std::string_view bytes = file_.bytes();
  uint32_t sum = 0;
  for (size_t at = 0; at < bytes.size(); at += std::max(kBlock, bytes.size() / kMostBlocks))
    sum = storage::checksum(bytes.substr(at, kBlock), sum);
  return fmt::format("{}-{:08x}", bytes.size(), sum);
}

Batch Dataset::read(std::span<const int64_t> samples) const {
  const at::Tensor tokens = at::empty({std::ssize(samples), length_ + 1}, at::kLong);
  auto* out = tokens.mutable_data_ptr<int64_t>();
  for (const int64_t sample : samples) {
    out =
        std::ranges::transform(file_.bytes().substr(sample * length_, length_ + 1), out, token).out;
  }
  return {tokens.slice(1, 0, length_).contiguous(), tokens.slice(1, 1).contiguous()};
}

}  // namespace deepshard::launcher

#include <deepshard/storage/checksum.h>

#include <array>
#include <cstring>

namespace deepshard::storage {
namespace {

constexpr std::array<uint32_t, 256> kRemainders = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t value = byte;
    for (int bit = 0; bit < 8; ++bit) value = value >> 1U ^ (value & 1U) * 0x82F63B78U;
    table[byte] = value;
  }
  return table;
}();

#ifdef __x86_64__
/// Consumes `bytes` eight at a time, and leaves the remainder in it.
[[gnu::target("sse4.2")]] uint32_t take_words(std::string_view& bytes, uint64_t state) {
  const size_t length = bytes.size() / 8 * 8;
  for (size_t at = 0; at < length; at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, 8);
    state = __builtin_ia32_crc32di(state, word);
  }
  bytes.remove_prefix(length);
  return static_cast<uint32_t>(state);
}
#endif

}  // namespace

uint32_t checksum(std::string_view bytes, uint32_t before) {
  uint32_t state = ~before;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) state = take_words(bytes, state);
#endif
  for (const char byte : bytes)
    state = state >> 8U ^ kRemainders[(state ^ static_cast<uint8_t>(byte)) & 0xFFU];
  return ~state;
}

}  // namespace deepshard::storage

#pragma once

#include <deepshard/storage/mapped_file.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

namespace deepshard::data {

/// Token ids in a file, which may be larger than memory. The constructors throw Error.
class TokenFile {
 public:
  /// Each byte is a token.
  static TokenFile of_bytes(const std::string& file);
  /// Little-endian ids of `width` bytes. With 0, a header or else the vocabulary decides.
  static TokenFile of_bin(const std::string& file, int width, int64_t vocabulary);
  /// A NumPy array of integers, in the order of its rows.
  static TokenFile of_npy(const std::string& file);

  /// The start of a .npy file, which is equally long for every count.
  static std::string npy_header(int width, int64_t count);
  static int width_for(int64_t vocabulary) { return vocabulary > 65536 ? 4 : 2; }

  int64_t size() const { return std::ssize(data_) / width_; }
  void read(int64_t first, std::span<int64_t> tokens) const;

  const std::string& name() const { return name_; }
  /// The bytes before the first token.
  int64_t header() const { return data_.data() - file_->bytes().data(); }

  /// Tells files apart by their size and by blocks from all over them, without reading all.
  std::string fingerprint() const;

 private:
  explicit TokenFile(const std::string& file);

  /// Of `data_`. Pages that were read through the mapping would count as this process's memory.
  std::string copy(size_t offset, size_t size) const;

  std::string name_;
  std::shared_ptr<storage::MappedFile> file_;
  std::shared_ptr<std::FILE> stream_;
  std::string_view data_;
  int width_ = 1;
  bool signed_ = false;
};

}  // namespace deepshard::data

#pragma once

#include <deepshard/storage/mapped_file.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

namespace deepshard::data {

/// Reads token ids from a file, which may be larger than memory. The `of_` functions throw Error if
/// the file is unreadable or not in their format.
class TokenFile {
 public:
  /// Opens a file in which each byte is a token.
  static TokenFile of_bytes(const std::string& file);
  /// Opens a file of little-endian ids of `width` bytes. If `width` is 0, the file's header or else
  /// the vocabulary size decides.
  static TokenFile of_bin(const std::string& file, int width, int64_t vocabulary);
  /// Opens a NumPy array of integers, which is read row by row.
  static TokenFile of_npy(const std::string& file);

  /// Returns the header of a .npy file, which has the same length for every count.
  static std::string npy_header(int width, int64_t count);
  static int width_for(int64_t vocabulary) { return vocabulary > 65536 ? 4 : 2; }

  int64_t size() const { return std::ssize(data_) / width_; }
  void read(int64_t first, std::span<int64_t> tokens) const;

  const std::string& name() const { return name_; }
  /// Returns the number of bytes before the first token.
  int64_t header() const { return data_.data() - file_->bytes().data(); }

  /// Identifies the file by its size and by evenly spaced blocks, without reading all of it.
  std::string fingerprint() const;

 private:
  explicit TokenFile(const std::string& file);

  /// Reads a part of `data_` with pread, because pages that were read through the mapping would
  /// count as this process's memory.
  std::string copy(size_t offset, size_t size) const;

  std::string name_;
  std::shared_ptr<storage::MappedFile> file_;
  std::shared_ptr<std::FILE> stream_;
  std::string_view data_;
  int width_ = 1;
  bool signed_ = false;
};

}  // namespace deepshard::data

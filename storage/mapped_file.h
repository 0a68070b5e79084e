#pragma once

#include <filesystem>
#include <string_view>

namespace deepshard::storage {

/// A regular file's bytes, read on demand. Processes that map one file share its pages.
class MappedFile {
 public:
  /// Maps the file. If that fails, it throws Error, naming the file and the cause.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

}  // namespace deepshard::storage

#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

// Writes that survive a power cut. Everything here throws Error, naming the file and the cause.
namespace deepshard::storage {

struct WriteResult {
  int64_t bytes = 0;
  uint32_t checksum = 0;
};

/// Writes a new file from start to end. Where it can, it bypasses the page cache, which would cost
/// more processor time than everything else, and push out the training data.
class FileWriter {
 public:
  explicit FileWriter(std::filesystem::path path);
  ~FileWriter();
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;

  void append(std::string_view bytes);
  /// Returns once the disk has it all.
  WriteResult finish();

 private:
  void drain();
  bool set_direct(bool on) const;

  std::filesystem::path path_;
  std::unique_ptr<char, void (*)(void*)> buffer_;
  int file_;
  bool direct_ = false;
  size_t filled_ = 0;
  WriteResult receipt_;
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Reads a whole file.
WriteResult examine(const std::filesystem::path& path);

/// With its missing parents.
void make_folder(const std::filesystem::path& folder);

/// Gives a finished file or folder its final name, at once and for good.
void publish(const std::filesystem::path& folder, const std::filesystem::path& name);

}  // namespace deepshard::storage

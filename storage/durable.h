#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

// These writes survive a power cut. On failure, everything here throws Error, naming the file and
// the cause.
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
  /// Closes the file, and returns once all of it is on disk.
  WriteResult finish();

 private:
  void drain();
  bool set_direct(bool on) const;

  std::filesystem::path path_;
  std::unique_ptr<char, void (*)(void*)> buffer_;
  int file_;
  bool direct_ = false;
  size_t filled_ = 0;
  WriteResult result_;
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Reads a file, and returns its size and checksum.
WriteResult checksum_file(const std::filesystem::path& path);

/// Creates a folder and its missing parents, and checks that it can be written to.
void make_folder(const std::filesystem::path& folder);

/// Gives a finished file or folder its final name, atomically and durably.
void publish(const std::filesystem::path& folder, const std::filesystem::path& name);

}  // namespace deepshard::storage

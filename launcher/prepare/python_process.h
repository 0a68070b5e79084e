#pragma once

#include <deepshard/data/tokenizer_files.h>
#include <deepshard/launcher/progress.h>
#include <sys/types.h>

namespace deepshard::launcher {

/// The Python program in prepare/, as a child process. It starts with the first call, and
/// prepare/channel.py describes the messages.
class PythonProcess {
 public:
  explicit PythonProcess(Progress& progress) : progress_(progress) {}
  /// Ends the program, and removes the folder that `stage` has made.
  ~PythonProcess();
  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;

  /// Returns the result of a request. Throws Error with the program's message, or with the way to
  /// install it, in which `purpose` says what needs it.
  config::Json call(const config::Json& request, std::string_view purpose);

  /// Writes a tokenizer's files and its model's config into a temporary folder, for Transformers.
  std::filesystem::path stage(const data::TokenizerFiles& files, const config::Json& model);

 private:
  void start();
  /// Returns nothing if the program has ended.
  std::optional<std::string> read_line();

  Progress& progress_;
  pid_t child_ = 0;
  int socket_ = -1;
  bool is_busy_ = false;
  std::string received_;
  std::filesystem::path staged_;
};

}  // namespace deepshard::launcher

#include <deepshard/common/fail.h>
#include <deepshard/monitors/output_file.h>
#include <deepshard/storage/durable.h>

namespace deepshard::monitors {

OutputFile::OutputFile(std::filesystem::path path, std::ios::openmode mode)
    : path_(std::move(path)) {
  if (path_.has_parent_path()) storage::make_folder(path_.parent_path());
  file_.open(path_, mode | std::ios::binary);
  write("");
}

void OutputFile::write(std::string_view bytes, std::string_view trailer) {
  file_ << bytes << trailer << std::flush;
  if (!trailer.empty()) file_.seekp(-std::ssize(trailer), std::ios::cur);
  if (!file_) fail("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
}

}  // namespace deepshard::monitors

#include <deepshard/tests/support/files.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

namespace deepshard::testing {

namespace fs = std::filesystem;

fs::path source_file(const fs::path& relative) { return DEEPSHARD_SOURCE_DIR / relative; }

std::string read_file(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw std::runtime_error("cannot read " + file.string());
  return {std::istreambuf_iterator<char>(stream), {}};
}

std::vector<Json> read_json_lines(const fs::path& file) {
  std::istringstream stream(read_file(file));
  std::vector<Json> rows;
  for (std::string line; std::getline(stream, line);) rows.push_back(Json::parse(line));
  return rows;
}

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "deepshard-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  folder_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

std::string Scratch::write(const std::string& name, std::string_view bytes) const {
  const fs::path file = folder_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

}  // namespace deepshard::testing

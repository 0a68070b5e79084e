#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <fmt/ranges.h>

#include <charconv>
#include <fstream>

namespace deepshard {
namespace checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnfinished = ".partial";

/// Returns the serial number in a checkpoint's name, or nothing for any other name.
std::optional<int64_t> serial_of(std::string_view name) {
  constexpr std::string_view kMiddle = "-step-";
  const auto is_number = [](std::string_view text) {
    return !text.empty() && text.size() <= 18 &&
           text.find_first_not_of("0123456789") == std::string_view::npos;
  };
  const size_t middle = name.find(kMiddle);
  if (middle == std::string_view::npos || !is_number(name.substr(0, middle)) ||
      !is_number(name.substr(middle + kMiddle.size())))
    return std::nullopt;
  return std::stoll(std::string(name.substr(0, middle)));
}

std::vector<Path> entries_of(const Path& folder) {
  std::error_code fault;
  const fs::directory_iterator entries(folder, fault);
  if (fault && fault != std::errc::no_such_file_or_directory && fault != std::errc::not_a_directory)
    fail("cannot read the folder {}: {}", folder.string(), fault.message());
  return {fs::begin(entries), fs::end(entries)};
}

/// Returns the folder that the file `latest` names, as in DeepSpeed's layout, or an empty path.
Path latest_tag(const Path& folder) {
  std::error_code absent;
  std::string tag;
  if (fs::is_regular_file(folder / "latest", absent))
    std::getline(std::ifstream(folder / "latest"), tag);
  tag.erase(tag.find_last_not_of(" \t\r") + 1);
  return tag.empty() ? Path() : folder / tag;
}

Path without_last_slash(const Path& path) {
  return path.has_filename() ? path : path.parent_path();
}

bool is_checkpoint(const Path& path) {
  std::error_code absent;
  return fs::exists(path / kManifestName, absent) ||
         (serial_of(without_last_slash(path).filename().string()) &&
          fs::is_directory(path, absent));
}

std::optional<Manifest> try_to_read(const Path& checkpoint_dir) {
  try {
    return Manifest::read(checkpoint_dir);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool has_its_files(const Path& checkpoint_dir, const Manifest& manifest) {
  return std::ranges::all_of(manifest.files, [&](const FileRecord& file) {
    std::error_code absent;
    return std::cmp_equal(fs::file_size(checkpoint_dir / file.name, absent), file.bytes);
  });
}

std::string check_file(const Path& file, const FileRecord& record) {
  std::error_code absent;
  const auto size = fs::file_size(file, absent);
  if (absent == std::errc::no_such_file_or_directory) return file.string() + " is missing";
  if (!absent && std::cmp_not_equal(size, record.bytes))
    return fmt::format("{} has {} bytes instead of {}", file.string(), size, record.bytes);
  return storage::checksum_file(file).checksum == record.crc32c
             ? ""
             : file.string() + " does not match its checksum";
}

}  // namespace

bool has_serial(const Path& checkpoint_dir) {
  return serial_of(checkpoint_dir.filename().string()).has_value();
}

std::vector<Path> list(const Path& folder) {
  std::vector<Path> dirs = entries_of(folder);
  const auto place = [](const Path& path) {
    return std::pair(serial_of(path.filename().string()), path);
  };
  std::erase_if(dirs, [&](const Path& path) { return !place(path).first; });
  std::ranges::sort(dirs, {}, place);
  return dirs;
}

Path find(const Path& path) {
  if (const std::vector<Path> dirs = list(path); !dirs.empty()) return dirs.back();
  if (is_checkpoint(path)) return without_last_slash(path);
  if (const Path tag = latest_tag(path); !tag.empty()) {
    if (const std::vector<Path> dirs = list(tag); !dirs.empty()) return dirs.back();
    fail(
        "there is no checkpoint in {}, which the file \"latest\" names; if DeepSpeed wrote it, "
        "convert it with `deepshard import`",
        tag.string());
  }
  std::error_code absent;
  fail("there is no checkpoint in {}{}", path.string(),
       fs::is_directory(path, absent) ? ""
       : fs::exists(path, absent)     ? ", which is not a folder"
                                      : ", which does not exist");
}

void require_same_run(const Path& folder, const std::string& run) {
  const std::vector<Path> dirs = list(folder);
  if (dirs.empty() && is_checkpoint(folder))
    fail("{} is itself a checkpoint; name the run's folder, which holds it", folder.string());
  std::string owner = dirs.empty() ? run : "";
  for (size_t i = dirs.size(); i > 0 && owner.empty(); --i)
    owner = try_to_read(dirs[i - 1]).value_or(Manifest()).counters.run;
  if (owner != run) {
    fail(
        "{} holds another run's checkpoints, up to {}; resume that run, name another folder, or "
        "ask to overwrite it",
        folder.string(), dirs.back().filename().string());
  }
}

Path begin(const Path& folder, int64_t step) {
  int64_t serial = 0;
  for (const Path& entry : entries_of(folder)) {
    if (entry.extension() == kUnfinished && serial_of(entry.stem().string())) discard(entry);
    serial = std::max(serial, serial_of(entry.filename().string()).value_or(0));
  }
  Path unfinished = folder / fmt::format("{:04}-step-{}{}", serial + 1, step, kUnfinished);
  storage::make_folder(unfinished);
  return unfinished;
}

Path commit(const Path& unfinished, const Manifest& manifest) {
  for (const FileRecord& file : manifest.files) {
    if (std::error_code absent; !fs::exists(unfinished / file.name, absent))
      fail("rank 0 cannot see {}; all ranks must share the folder",
           (unfinished / file.name).string());
  }
  storage::write_file(unfinished / kManifestName, manifest.text());
  Path checkpoint_dir = Path(unfinished).replace_extension();
  storage::publish(unfinished, checkpoint_dir);
  return checkpoint_dir;
}

void discard(const Path& checkpoint_dir) {
  // It is renamed first, so that a crash cannot leave half a checkpoint.
  const Path doomed = Path(checkpoint_dir).replace_extension(kUnfinished);
  std::error_code ignored;  // what remains is removed before the next checkpoint
  fs::rename(checkpoint_dir, doomed, ignored);
  fs::remove_all(doomed, ignored);
}

void prune(const Path& folder, const std::string& run, int64_t keep, bool others,
           const std::set<Path>& abandoned) {
  constexpr int64_t kTemporaryKept = 2;
  const std::vector<Path> dirs = list(folder);
  int64_t kept = 0;
  int64_t temporary_kept = 0;
  bool has_best = false;
  for (size_t i = dirs.size(); i-- > 0;) {
    // A checkpoint whose manifest cannot be read may come from a later version.
    const std::optional<Manifest> manifest = try_to_read(dirs[i]);
    if (!manifest || manifest->counters.run != run) {
      if (others) discard(dirs[i]);
      continue;
    }
    // The best of a branch that the run has left does not replace the best before that branch.
    if (manifest->best && abandoned.contains(dirs[i])) continue;
    const bool is_surplus =
        manifest->temporary
            ? manifest->best || temporary_kept == kTemporaryKept || (keep > 0 && kept > 0)
            : keep > 0 && kept == keep;
    const bool is_best = manifest->best && !std::exchange(has_best, true);
    if (is_best && manifest->temporary) continue;
    if (is_surplus && !is_best) {
      discard(dirs[i]);
    } else if (!is_surplus && !abandoned.contains(dirs[i]) && has_its_files(dirs[i], *manifest)) {
      ++(manifest->temporary ? temporary_kept : kept);
    }
  }
}

std::string find_damage(const Path& checkpoint_dir, const Group& readers) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> faults;
  try {
    const Manifest manifest = Manifest::read(checkpoint_dir);
    for (size_t i = readers.rank(); i < manifest.files.size(); i += readers.size())
      faults.push_back(check_file(checkpoint_dir / manifest.files[i].name, manifest.files[i]));
  } catch (const Error& fault) {
    faults.emplace_back(fault.what());
  }
  const auto join = [](std::vector<std::string> texts) {
    std::erase(texts, "");
    texts.erase(std::unique(texts.begin(), texts.end()), texts.end());
    if (texts.size() > kMostNamed) {
      texts.resize(kMostNamed);
      texts.emplace_back("...");
    }
    return fmt::format("{}", fmt::join(texts, "; "));
  };
  return join(comm::gather_text(readers, join(faults), "checking a checkpoint"));
}

void require_intact(const Path& checkpoint_dir, const Group& readers) {
  const std::string damage = find_damage(checkpoint_dir, readers);
  if (damage.empty()) return;
  std::vector<Path> others;
  comm::fail_together(
      readers,
      [&] {
        if (has_serial(checkpoint_dir))
          others = list(checkpoint_dir.has_parent_path() ? checkpoint_dir.parent_path() : ".");
      },
      "checking a checkpoint");
  for (size_t i = others.size(); i-- > 0;) {
    if (others[i].filename() != checkpoint_dir.filename() &&
        find_damage(others[i], readers).empty())
      fail<comm::AllRanksError>(
          "{}. The last good checkpoint is {}; name that one to resume from it", damage,
          others[i].string());
  }
  fail<comm::AllRanksError>("{}. There is no good checkpoint beside it; restore it from a copy",
                            damage);
}

}  // namespace checkpoints

bool has_save(const std::filesystem::path& folder) {
  return !checkpoints::list(folder).empty() || checkpoints::is_checkpoint(folder) ||
         !checkpoints::latest_tag(folder).empty();
}

}  // namespace deepshard

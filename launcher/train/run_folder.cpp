#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/run_folder.h>
#include <deepshard/storage/durable.h>

#include <ctime>

namespace deepshard::launcher {
namespace {

Origin origin_for(const CheckpointArguments& arguments) {
  const std::string output = arguments.output.value_or("");
  const bool is_used = arguments.output && has_save(output);
  if (arguments.resume && !is_used) {
    fail(
        "there is no checkpoint in {} to resume; check --output, or pass --resume-if-present to "
        "start afresh in that case",
        output);
  }
  if (is_used && (arguments.resume || arguments.resume_if_present))
    return {checkpoints::find(output)};
  if (!arguments.resume_from) return {};
  const std::filesystem::path checkpoint = checkpoints::find(*arguments.resume_from);
  std::error_code absent;
  return {checkpoint, !std::filesystem::equivalent(checkpoint / "..", output, absent)};
}

std::string make_new_folder() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 64> stem{};
  std::strftime(stem.data(), stem.size(), "deepshard-run-%Y%m%d-%H%M%S", localtime_r(&now, &local));
  std::string name = stem.data();
  for (int number = 2;; ++number) {
    std::error_code fault;
    if (std::filesystem::create_directory(name, fault)) return name;
    if (fault && fault != std::errc::file_exists)
      fail("cannot create the folder {}: {}; name one with --output", name, fault.message());
    name = fmt::format("{}-{}", stem.data(), number);
  }
}

}  // namespace

Origin Origin::find(const CheckpointArguments& arguments, const Group& world) {
  Origin origin;
  comm::fail_together(world, [&] {
    if (world.rank() == 0) origin = origin_for(arguments);
  });
  const std::string label = "the checkpoint to resume";
  return {
      comm::gather_text(world, origin.checkpoint, label).front(),
      comm::gather_numbers(world, std::array<int64_t, 1>{origin.fork ? 1 : 0}, label).front() != 0};
}

RunFolder::RunFolder(const CheckpointArguments& arguments, const Origin& origin, const Group& world)
    : path_(arguments.output.value_or("")) {
  comm::fail_together(world, [&] {
    if (world.rank() != 0 || path_.empty()) return;
    storage::make_folder(path_);
    lock_ = std::make_unique<storage::FolderLock>(path_);
    if (checkpoints::list(path_).empty()) checkpoints::require_same_run(path_, "");
    if (origin_for(arguments).checkpoint != origin.checkpoint)
      fail("another run has just saved in {}; start again", path_);
    if (has_save(path_) && !arguments.overwrite && (origin.checkpoint.empty() || origin.fork)) {
      fail(
          "{} already holds a run, up to {}; pass --resume to continue it, name another --output, "
          "or pass --overwrite",
          path_, checkpoints::find(path_).filename().string());
    }
  });
}

void RunFolder::create(const Group& world) {
  std::string made;
  comm::fail_together(
      world,
      [&] {
        if (world.rank() != 0) return;
        made = make_new_folder();
        lock_ = std::make_unique<storage::FolderLock>(made);
      },
      "the run's folder");
  path_ = comm::gather_text(world, made, "the run's folder").front();
}

void RunFolder::renew_lock() {
  if (lock_) lock_->renew();
}

}  // namespace deepshard::launcher

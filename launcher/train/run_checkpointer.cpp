#include <deepshard/checkpoints/catalog.h>
#include <deepshard/comm/failure.h>
#include <deepshard/launcher/train/run_checkpointer.h>
#include <deepshard/launcher/train/saved_flags.h>
#include <fmt/format.h>

namespace deepshard::launcher {

bool RunCheckpointer::is_overdue() const {
  const std::chrono::duration<double, std::ratio<60>> minutes(arguments_.saves.minutes);
  return minutes.count() > 0 && std::chrono::steady_clock::now() - last_ >= minutes;
}

void RunCheckpointer::save(bool temporary, bool best) {
  finish();
  temporary_ = temporary && !best;
  job_.work.record.position = job_.position;
  const Group& world = job_.engine->mesh().world();
  ClientState state{job_.work.record.text()};
  for (const auto& [name, bytes] : job_.work.files) {
    if (world.rank() == 0) state.tensors[RunRecord::kFile + name] = checkpoints::bytes_of(bytes);
  }
  const nlohmann::json metadata{{"flags", flags_to_json(arguments_, job_.follows_recipe)},
                                {"byte_tokens", job_.work.byte_tokens},
                                {"metrics", job_.metrics ? job_.metrics->last_line() : ""}};
  warn_if_temporary_fails([&] {
    if (job_.folder->path().empty()) job_.folder->create(world);
    job_.engine->save(job_.folder->path(),
                      {state, arguments_.saves.keep_last, arguments_.saves.overwrite, temporary,
                       metadata.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
                       best, job_.work.record.base.checksum});
  });
  last_ = std::chrono::steady_clock::now();
}

void RunCheckpointer::finish() {
  warn_if_temporary_fails([&] {
    const std::filesystem::path path = job_.engine->wait_for_save();
    if (path.empty()) return;
    has_saved_ = true;
    progress_.print("saved " + (job_.folder->path() / path.filename()).string());
  });
}

void RunCheckpointer::warn_if_temporary_fails(const std::function<void()>& work) {
  try {
    work();
  } catch (const comm::AllRanksError& fault) {
    if (!temporary_) throw;
    progress_.print(fmt::format("warning: {}. Training continues, and tries again in {:g} minutes",
                                fault.what(), arguments_.saves.minutes));
  }
}

}  // namespace deepshard::launcher

#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/reader.h>
#include <deepshard/common/error.h>
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/launcher/commands.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

namespace deepshard::launcher {
namespace {

using Listing = nlohmann::ordered_json;

Listing list_contents(const checkpoints::Reader& reader) {
  const checkpoints::Manifest& manifest = reader.manifest();
  int64_t bytes = 0;
  for (const checkpoints::FileRecord& file : manifest.files) bytes += file.bytes;
  int64_t parameters = 0;
  Listing tensors = Listing::array();
  for (const checkpoints::TensorRecord& record : manifest.tensors) {
    parameters += record.buffer ? 0 : c10::multiply_integers(record.shape);
    tensors.push_back(
        {{"names", record.names},
         {"shape", record.shape},
         {"dtype", record.pickled   ? "pickled"
                   : record.encoded ? "encoded"
                                    : storage::stored_type_name(reader.type_of(record))},
         {"buffer", record.buffer},
         {"moments", record.moments}});
  }
  return {{"step", manifest.counters.step},
          {"samples", manifest.counters.samples},
          {"ranks", manifest.files.size()},
          {"weights", parameters},
          {"optimizer", manifest.optimizer.empty() ? "custom" : manifest.optimizer},
          {"bytes", bytes},
          {"run", manifest.counters.run},
          {"best", manifest.best},
          {"base", manifest.base.empty() ? Listing() : Listing(manifest.base)},
          {"settings", manifest.settings},
          {"tensors", tensors}};
}

Listing examine_checkpoint(const std::filesystem::path& checkpoint) {
  Listing listing{{"path", checkpoint.string()},
                  {"whole", false},
                  {"damage", checkpoints::find_damage(checkpoint, Group())}};
  if (!listing["damage"].get<std::string>().empty()) return listing;
  try {
    listing.update(list_contents(checkpoints::Reader(checkpoint)));
    listing["whole"] = true;
    listing.erase("damage");
  } catch (const Error& fault) {
    listing["damage"] = fault.what();
  }
  return listing;
}

void print_listing(const Listing& checkpoint, bool tensors) {
  const auto text = [&](const char* key) { return printable(checkpoint[key].get<std::string>()); };
  const auto number = [&](const char* key) { return checkpoint[key].get<int64_t>(); };
  if (checkpoint["whole"] == false)
    return fmt::print("{}: DAMAGED: {}\n", text("path"), text("damage"));
  fmt::print("{}: intact; step {}, {} samples, {} parameters, {} state, {} from {} rank{}\n",
             text("path"), number("step"), number("samples"), number("weights"), text("optimizer"),
             config::in_binary_units(checkpoint["bytes"]), number("ranks"),
             number("ranks") == 1 ? "" : "s");
  if (checkpoint["best"] == true) fmt::print("  it was the run's best so far\n");
  if (!checkpoint["base"].is_null())
    fmt::print("  it leaves out the frozen parameters, whose checksum is {}\n", text("base"));
  if (!tensors) return;
  for (const Listing& tensor : checkpoint["tensors"]) {
    fmt::print("  {}  {} [{}]{}\n",
               printable(fmt::format(
                   "{}", fmt::join(tensor["names"].get<std::vector<std::string>>(), " = "))),
               tensor["dtype"].get<std::string>(),
               fmt::join(tensor["shape"].get<std::vector<int64_t>>(), ", "),
               tensor["buffer"] == true ? ", a buffer" : "");
  }
}

}  // namespace

int inspect(const InspectArguments& arguments) {
  std::vector<std::filesystem::path> all = checkpoints::list(arguments.path);
  if (all.empty()) all.push_back(checkpoints::find(arguments.path));
  Listing listings = Listing::array();
  bool intact = true;
  for (const auto& checkpoint : all) {
    Listing listing = examine_checkpoint(checkpoint);
    if (listing["whole"] == false && !std::filesystem::exists(checkpoint))
      continue;  // its run has removed it
    intact = intact && listing["whole"] == true;
    if (!arguments.json) print_listing(listing, arguments.tensors && checkpoint == all.back());
    if (!arguments.tensors) listing.erase("tensors");
    listings.push_back(std::move(listing));
  }
  if (arguments.json)
    fmt::print("{}\n", Listing{{"whole", intact}, {"saves", listings}}.dump(
                           2, ' ', false, Listing::error_handler_t::replace));
  return intact ? 0 : kFailed;
}

}  // namespace deepshard::launcher

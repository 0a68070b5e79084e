#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/resolve.h>

#include <cstdlib>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data,
                                      size_t size) {  // NOLINT(misc-use-internal-linkage)
  using deepshard::config::Json;
  const std::string text(reinterpret_cast<const char*>(data), size);
  const deepshard::config::Document document = deepshard::config::parse_document(text);
  // Whatever a strict parser reads must be read alike.
  if (document.faults.empty() && text.find('\0') == std::string::npos && Json::accept(text) &&
      Json::parse(text) != document.root)
    std::abort();
  for (const bool training : {false, true}) {
    const auto resolution =
        deepshard::resolve(deepshard::ConfigSource::from_text(text),
                           {.world_size = training ? std::optional<int64_t>(2) : std::nullopt,
                            .for_training = training});
    for (const deepshard::Finding& finding : resolution.findings) {
      if (deepshard::illustrate(finding, "file").find('\033') != std::string::npos) std::abort();
    }
  }
  return 0;
}

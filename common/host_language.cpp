#include <deepshard/common/host_language.h>

#include <atomic>

namespace deepshard {
namespace {

std::vector<std::pair<std::string, std::string>>& api_names() {
  // Engines may outlive static objects.
  static auto* const names = new std::vector<std::pair<std::string, std::string>>;
  return *names;
}

std::atomic<bool (*)()> interrupt_check;

}  // namespace

void set_api_names(std::vector<std::pair<std::string, std::string>> replacements) {
  api_names() = std::move(replacements);
}

std::string with_api_names(std::string message) {
  for (const auto& [name, replacement] : api_names()) {
    for (size_t at = 0; (at = message.find(name, at)) != std::string::npos;
         at += replacement.size())
      message.replace(at, name.size(), replacement);
  }
  return message;
}

void set_interrupt_check(bool (*check)()) { interrupt_check = check; }

bool is_interrupted() {
  auto* const check = interrupt_check.load();
  return check != nullptr && check();
}

}  // namespace deepshard

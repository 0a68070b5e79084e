#pragma once

#include <deepshard/common/error.h>
#include <deepshard/common/host_language.h>
#include <fmt/format.h>

#include <utility>

namespace deepshard {

/// Throws an `Exception` with a formatted message.
template <class Exception = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(with_api_names(fmt::format(message, std::forward<Args>(args)...)));
}

}  // namespace deepshard

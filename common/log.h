#pragma once

#include <functional>
#include <string>

namespace deepshard {

/// Receives notes, warnings and progress, one line at a time.
using Log = std::function<void(const std::string&)>;

}  // namespace deepshard

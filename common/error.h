#pragma once

#include <deepshard/common/api.h>

#include <stdexcept>

namespace deepshard {

/// What deepshard throws. The message names the cause and, where there is one, the way out.
class DEEPSHARD_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace deepshard

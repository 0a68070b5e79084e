#pragma once

#include <deepshard/common/api.h>

#include <stdexcept>

namespace deepshard {

/// deepshard throws this exception. Its message names the cause and, if there is one, the way out.
class DEEPSHARD_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace deepshard

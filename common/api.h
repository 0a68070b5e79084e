#pragma once

#define DEEPSHARD_VERSION "0.1.0"

/// The shared library exports only what has this mark.
#define DEEPSHARD_API __attribute__((visibility("default")))
/// For the private parts of such a class.
#define DEEPSHARD_INTERNAL __attribute__((visibility("hidden")))

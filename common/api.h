#pragma once

#define DEEPSHARD_VERSION "0.1.0"

/// The shared library exports only what has this mark.
#define DEEPSHARD_API __attribute__((visibility("default")))
/// This mark hides the private parts of an exported class.
#define DEEPSHARD_INTERNAL __attribute__((visibility("hidden")))

#pragma once

// The public API.
#include <deepshard/activation/checkpoint.h>  // IWYU pragma: export
#include <deepshard/config_schemas/error.h>   // IWYU pragma: export
#include <deepshard/engine/engine.h>          // IWYU pragma: export

#pragma once

// The public API.
#include <deepshard/activation/checkpoint.h>         // IWYU pragma: export
#include <deepshard/activation/replayed_state.h>     // IWYU pragma: export
#include <deepshard/activation/reversible/blocks.h>  // IWYU pragma: export
#include <deepshard/activation/sequential.h>         // IWYU pragma: export
#include <deepshard/comm/local_device.h>             // IWYU pragma: export
#include <deepshard/config_schemas/error.h>          // IWYU pragma: export
#include <deepshard/engine/engine.h>                 // IWYU pragma: export
#include <deepshard/parallel/linear.h>               // IWYU pragma: export
#include <deepshard/parallel/operators.h>            // IWYU pragma: export
#include <deepshard/parallel/random.h>               // IWYU pragma: export
#include <deepshard/parallel/vocabulary.h>           // IWYU pragma: export

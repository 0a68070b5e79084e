#pragma once

// This header includes all of the public API.
#include <deepshard/activation/checkpoint.h>         // IWYU pragma: export
#include <deepshard/activation/replayed_state.h>     // IWYU pragma: export
#include <deepshard/activation/reversible/blocks.h>  // IWYU pragma: export
#include <deepshard/activation/sequential.h>         // IWYU pragma: export
#include <deepshard/comm/local_device.h>             // IWYU pragma: export
#include <deepshard/common/error.h>                  // IWYU pragma: export
#include <deepshard/engine/engine.h>                 // IWYU pragma: export
#include <deepshard/parallel/expert/mixture.h>
#include <deepshard/parallel/operators.h>  // IWYU pragma: export
#include <deepshard/parallel/sequence/attention.h>
#include <deepshard/parallel/tensor/linear.h>      // IWYU pragma: export
#include <deepshard/parallel/tensor/random.h>      // IWYU pragma: export
#include <deepshard/parallel/tensor/vocabulary.h>  // IWYU pragma: export

#pragma once

#include <deepshard/deepshard.h>
#include <deepshard/tests/support/nets.h>

namespace deepshard::testing {

/// One model twice: as a pipeline whose input and target are the same samples, and written out by
/// hand.
struct Chained {
  std::function<void(Pipeline&)> add_layers;
  NetMaker make_twin;
};

/// Five layers. The first and the last are tied, and one has no parameters and edits its input.
Chained tied_chain();
/// Its boundaries carry many kinds of tensor, whose lengths follow the number of samples. One
/// result is never used, and one skips to the last layer.
Chained mixed_chain();
/// Four convolutions with BatchNorm, in channels-last order, and two nested skips.
Chained normed_chain();

}  // namespace deepshard::testing

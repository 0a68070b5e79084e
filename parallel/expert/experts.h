#pragma once

#include <deepshard/parallel/expert/router.h>

namespace deepshard::parallel {

/// Collective. Returns, for each of the `tokens`, the weighted sum of its experts' results. The
/// ranks of `group` hold equal, adjacent shares of the experts, and `gate_up` and `down` are this
/// rank's.
///
/// With several ranks, those weights' gradients come from all the ranks' losses, and so already
/// include each loss's weight in the mean. They are used through a `marked_alias`, so that the
/// engine can refuse any other use.
at::Tensor run_experts(const at::Tensor& tokens, const Routing& routing, const at::Tensor& gate_up,
                       const at::Tensor& down, const Group& group);

}  // namespace deepshard::parallel

#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>
#include <deepshard/kernels/cpu/rows/rows.h>

namespace deepshard::kernels::cpu {

/// Whether the row kernels' `bernoulli` draws what this LibTorch's `bernoulli_` does. The first
/// call tries it.
bool draws_as_libtorch();

/// Lets `draw` advance a CPU generator.
void with_twister(const at::Generator& generator, c10::function_ref<void(Twister&)> draw);

/// Overrides LibTorch's `bernoulli_`, which dropout calls, on threads with
/// CpuOptions::fused_kernels.
void install_dropout();

}  // namespace deepshard::kernels::cpu

#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <functional>
#include <string_view>

namespace deepshard::testing {

using Verdict = ::testing::AssertionResult;

Verdict contains(std::string_view text, std::string_view part);

/// Whether `work` throws, with `part` in the message.
Verdict fails_with(std::string_view part, const std::function<void()>& work);

/// Whether the L2 norm of the difference is at most `tolerance` times that of `expected`.
Verdict close(const at::Tensor& actual, const at::Tensor& expected, double tolerance);

/// The same type, shape and values.
Verdict identical(const at::Tensor& actual, const at::Tensor& expected);
Verdict identical(const std::vector<at::Tensor>& actual, const std::vector<at::Tensor>& expected);

}  // namespace deepshard::testing

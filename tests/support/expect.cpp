#include <deepshard/tests/support/expect.h>

namespace deepshard::testing {

using ::testing::AssertionFailure;
using ::testing::AssertionSuccess;

Verdict contains(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return AssertionSuccess();
  return AssertionFailure() << "'" << part << "' is not in: " << text;
}

Verdict fails_with(std::string_view part, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& fault) {
    return contains(fault.what(), part);
  }
  return AssertionFailure() << "nothing was thrown";
}

Verdict close(const at::Tensor& actual, const at::Tensor& expected, double tolerance) {
  if (!actual.defined() || !expected.defined() || actual.sizes() != expected.sizes()) {
    return AssertionFailure() << "a tensor is undefined, or the shapes differ";
  }
  const at::Tensor wanted = expected.detach().to(at::kCPU, at::kDouble);
  const auto error = actual.detach().to(at::kCPU, at::kDouble).sub(wanted).norm().item<double>();
  const auto size = wanted.norm().item<double>();
  if (error <= tolerance * size) return AssertionSuccess();
  return AssertionFailure() << "the error is " << error << " against a norm of " << size;
}

Verdict identical(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.dtype() != expected.dtype()) {
    return AssertionFailure() << actual.dtype() << " is not " << expected.dtype();
  }
  return close(actual, expected, 0);
}

Verdict identical(const std::vector<at::Tensor>& actual, const std::vector<at::Tensor>& expected) {
  if (actual.size() != expected.size())
    return AssertionFailure() << "the numbers of tensors differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (Verdict verdict = identical(actual[i], expected[i]); !verdict)
      return verdict << ", in tensor " << i;
  }
  return AssertionSuccess();
}

}  // namespace deepshard::testing

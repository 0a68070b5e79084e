#include <deepshard/torch_ext/custom_operator.h>
#include <torch/csrc/autograd/autograd.h>

namespace deepshard::torch_ext {

c10::OperatorHandle backend::define_operator(const char* schema, bool is_random,
                                             torch::CppFunction kernel) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  // It is never destroyed, because another thread may be inside a kernel.
  static auto* const library =
      new torch::Library(torch::Library::FRAGMENT, "deepshard", std::nullopt, __FILE__, __LINE__);
  const std::string name(schema, std::strcspn(schema, "("));
  const std::vector<at::Tag> tags(is_random ? 1 : 0, at::Tag::nondeterministic_seeded);
  library->def(schema, tags);
  library->impl(name.c_str(),
                torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel)));
  library->impl(name.c_str(),
                torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  return c10::Dispatcher::singleton().findSchemaOrThrow(("deepshard::" + name).c_str(), "");
}

std::vector<at::Tensor> differentiable_gradients(
    const std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>& plain,
    std::vector<at::Tensor> inputs, const std::vector<at::Tensor>& gradients) {
  const auto is_wanted = [](const at::Tensor& t) { return t.defined() && t.requires_grad(); };
  std::vector<at::Tensor> wanted;
  for (at::Tensor& input : inputs) {
    // The view keeps the gradients apart, if one input is another, or is made from it.
    if (is_wanted(input)) wanted.push_back(input = input.view_as(input));
  }
  std::vector<at::Tensor> results;
  std::vector<at::Tensor> given;
  for (size_t i = 0; const at::Tensor& result : plain(inputs)) {
    if (const at::Tensor& gradient = gradients[i++]; gradient.defined() && is_wanted(result)) {
      results.push_back(result);
      given.push_back(gradient);
    }
  }
  std::vector<at::Tensor> all(inputs.size());
  if (results.empty()) return all;
  const std::vector<at::Tensor> found =
      torch::autograd::grad(results, wanted, given, true, true, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < all.size(); ++i) {
    if (is_wanted(inputs[i])) all[i] = found[next++];
  }
  return all;
}

}  // namespace deepshard::torch_ext

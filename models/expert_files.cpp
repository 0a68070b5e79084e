#include <deepshard/models/expert_files.h>

namespace deepshard::models {

std::vector<std::string> matrices_of_stack(const DecoderConfig& c, const std::string& name) {
  const std::span<const std::string> all = c.names.expert_linears;
  const auto linears = name.ends_with(".experts.gate_up_proj") ? all.first(2)
                       : name.ends_with(".experts.down_proj")  ? all.last(1)
                                                               : all.first(0);
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < c.experts; ++expert) {
    for (const std::string& linear : linears)
      names.push_back(
          fmt::format("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, linear));
  }
  return names;
}

std::vector<storage::LazyTensor> unstack_experts(const DecoderConfig& c,
                                                 std::vector<storage::LazyTensor> tensors) {
  // The writer takes the matrices of a stack one after another, so one stack is kept.
  const auto last = std::make_shared<std::pair<std::string, at::Tensor>>();
  std::vector<storage::LazyTensor> result;
  for (storage::LazyTensor& tensor : tensors) {
    const std::vector<std::string> names = matrices_of_stack(c, tensor.name);
    if (names.empty()) {
      result.push_back(std::move(tensor));
      continue;
    }
    const int64_t rows = tensor.shape[0] * tensor.shape[1] / std::ssize(names);
    for (int64_t i = 0; i < std::ssize(names); ++i) {
      result.push_back({names[i], tensor.type, {rows, tensor.shape[2]}, [last, tensor, rows, i] {
                          if (last->first != tensor.name) *last = {tensor.name, tensor.make()};
                          return last->second.flatten(0, 1).narrow(0, i * rows, rows);
                        }});
    }
  }
  return result;
}

}  // namespace deepshard::models

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/kernels/cpu/matmul.h>
#include <deepshard/kernels/grouped_linear.h>
#include <deepshard/torch_ext/custom_operator.h>
#include <torch/autograd.h>

#include <numeric>

namespace deepshard::kernels {
namespace {

/// LibTorch's grouped kernel needs bf16, rows of a multiple of 16 bytes, and under 1,024 groups.
bool fits_grouped_kernel(const at::Tensor& rows, int64_t columns, at::IntArrayRef sizes) {
  return rows.is_cuda() && rows.scalar_type() == at::kBFloat16 && rows.size(0) > 0 &&
         rows.size(1) % 8 == 0 && columns % 8 == 0 && sizes.size() < 1024;
}

at::Tensor group_ends(at::IntArrayRef sizes, at::Device where) {
  std::vector<int64_t> ends(sizes.size());
  std::inclusive_scan(sizes.begin(), sizes.end(), ends.begin());
  return device::move_to(at::tensor(ends), where, at::kInt);
}

void multiply_groups(std::span<const cpu::Product> products) {
  if (products.front().out.is_cpu()) return cpu::matmul_group(products);
  for (auto [out, a, b] : products) at::mm_out(out, a, b);
}

/// Multiplies each group of rows by its matrix, or by that matrix transposed.
at::Tensor grouped_product(const at::Tensor& rows, const at::Tensor& matrices,
                           at::IntArrayRef sizes, bool transposed) {
  const at::Tensor right = transposed ? matrices.transpose(1, 2) : matrices;
  if (fits_grouped_kernel(rows, right.size(2), sizes))
    return at::_grouped_mm(rows, right, group_ends(sizes, rows.device()));
  at::Tensor out = at::empty({rows.size(0), right.size(2)}, rows.options());
  std::vector<cpu::Product> products;
  for (int64_t group = 0, at = 0; group < std::ssize(sizes); at += sizes[group++])
    products.push_back(
        {out.narrow(0, at, sizes[group]), rows.narrow(0, at, sizes[group]), right[group]});
  multiply_groups(products);
  return out;
}

/// Returns, for each group of rows, `left` transposed times `right`.
at::Tensor grouped_outer_product(const at::Tensor& left, const at::Tensor& right,
                                 at::IntArrayRef sizes) {
  if (fits_grouped_kernel(left, right.size(1), sizes)) {
    at::Tensor out = at::_grouped_mm(left.t(), right, group_ends(sizes, left.device()));
    for (int64_t group = 0; group < std::ssize(sizes); ++group) {
      if (sizes[group] == 0) out[group].zero_();
    }
    return out;
  }
  at::Tensor out = at::empty({std::ssize(sizes), left.size(1), right.size(1)}, left.options());
  std::vector<cpu::Product> products;
  for (int64_t group = 0, at = 0; group < std::ssize(sizes); at += sizes[group++])
    products.push_back(
        {out[group], left.narrow(0, at, sizes[group]).t(), right.narrow(0, at, sizes[group])});
  multiply_groups(products);
  return out;
}

const auto& grouped_product_operator() {
  static const torch_ext::CustomOperator<grouped_product> op(
      "grouped_mm(Tensor rows, Tensor matrices, int[] sizes, bool transposed) -> Tensor",
      {.is_matmul = true});
  return op;
}

struct GroupedLinear : torch::autograd::Function<GroupedLinear> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weights, const std::vector<int64_t>& sizes) {
    context->save_for_backward({weights.requires_grad() ? input : at::Tensor(), weights});
    context->saved_data["sizes"] = sizes;
    return grouped_product_operator()(input, weights, sizes, true);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    if (at::GradMode::is_enabled())
      fail("a mixture of experts cannot be differentiated twice; leave create_graph off");
    static const torch_ext::CustomOperator<grouped_outer_product> outer_product(
        "grouped_outer(Tensor left, Tensor right, int[] sizes) -> Tensor");
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const std::vector<int64_t> sizes = context->saved_data["sizes"].toIntVector();
    const at::Tensor gradient = gradients[0].contiguous();
    return {context->needs_input_grad(0)
                ? grouped_product_operator()(gradient, saved[1], sizes, false)
                : at::Tensor(),
            saved[0].defined() ? outer_product(gradient, saved[0], sizes) : at::Tensor(),
            {}};
  }
};

}  // namespace

at::Tensor grouped_linear(const at::Tensor& input, const at::Tensor& weights,
                          const std::vector<int64_t>& sizes) {
  const c10::DeviceType where = weights.device().type();
  const at::ScalarType type = at::autocast::is_autocast_enabled(where)
                                  ? at::autocast::get_autocast_dtype(where)
                                  : weights.scalar_type();
  // Only a cast that is needed may count as a use of the weights.
  const auto cast = [&](const at::Tensor& t) { return t.scalar_type() == type ? t : t.to(type); };
  return GroupedLinear::apply(cast(input).contiguous(), cast(weights), sizes);
}

}  // namespace deepshard::kernels

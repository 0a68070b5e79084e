// One step is X <- P(X X^T) X, for a quadratic polynomial P. The Gram form keeps the small matrix
// X X^T up to date by itself, and multiplies X only by the product of several steps' polynomials.
#include <ATen/ATen.h>
#include <deepshard/kernels/newton_schulz.h>

namespace deepshard::kernels {
namespace {

at::Tensor step_polynomial(const at::Tensor& gram) {
  constexpr std::array kCoefficients{3.4445, -4.7750, 2.0315};
  at::Tensor result = gram.mm(gram).mul_(kCoefficients[2]).add_(gram, kCoefficients[1]);
  result.diagonal().add_(kCoefficients[0]);
  return result;
}

at::Tensor take_steps(const at::Tensor& x, int steps) {
  at::Tensor gram = x.mm(x.t());
  at::Tensor polynomial = step_polynomial(gram);
  at::Tensor product = polynomial;
  for (int step = 1; step < steps; ++step) {
    gram = polynomial.mm(polynomial.mm(gram));
    polynomial = step_polynomial(gram);
    product = polynomial.mm(product);
  }
  return product.mm(x);
}

}  // namespace

at::Tensor orthogonalize(const at::Tensor& matrix, NewtonSchulz method, at::ScalarType type) {
  const bool is_tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = (is_tall ? matrix.t() : matrix).div(matrix.norm().add(1e-7)).to(type);
  // Rounding errors in the Gram matrix grow with each step, so it is made anew after the second.
  const bool keeps_gram = method == NewtonSchulz::gram && x.size(0) < x.size(1);
  for (const int steps : keeps_gram ? std::vector{2, 3} : std::vector(5, 1))
    x = take_steps(x, steps);
  x = x.to(matrix.dtype());
  if (!is_tall) return x;
  return x.t().mul(std::sqrt(static_cast<double>(x.size(1)) / static_cast<double>(x.size(0))));
}

double orthogonalization_cost(int64_t rows, int64_t columns) {
  const auto shorter = static_cast<double>(std::min(rows, columns));
  return shorter * shorter * (4 * static_cast<double>(std::max(rows, columns)) + 11 * shorter);
}

}  // namespace deepshard::kernels

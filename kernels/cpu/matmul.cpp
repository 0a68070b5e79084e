#include <ATen/Parallel.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/tensor.h>
#include <ATen/record_function.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/matmul.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::kernels::cpu {
namespace {

using at::Scalar;
using at::Tensor;

bool is_bf16(const Tensor& t) { return t.scalar_type() == at::kBFloat16; }
bool is_plain_float(const Tensor& t) {
  return (t.scalar_type() == at::kFloat || is_bf16(t)) && !t.is_neg();
}

bool has_rows(const Tensor& t) { return t.stride(-1) == 1 && t.stride(-2) >= t.size(-1); }
bool has_columns(const Tensor& t) { return t.stride(-2) == 1 && t.stride(-1) >= t.size(-2); }

bool is_matrix(const Tensor& t, int64_t dims = 2) {
  return is_plain_float(t) && t.dim() == dims && t.numel() > 0 && t.size(-2) > 1 &&
         t.size(-1) > 1 && (has_rows(t) || has_columns(t));
}

bool suits_builtin(const Tensor& a, const Tensor& b, int64_t dims = 2) {
  return torch_ext::current_cpu_options().matrix_library != MatrixLibrary::libtorch &&
         is_matrix(a, dims) && is_matrix(b, dims) && a.size(-1) == b.size(-2) &&
         a.dtype() == b.dtype() && uses_builtin({a.size(-2), b.size(-1), a.size(-1), is_bf16(a)});
}

bool fits_product(const Tensor& out, const Tensor& a, const Tensor& b) {
  return is_matrix(out) && out.size(0) == a.size(0) && out.size(1) == b.size(1);
}

bool can_receive(const Tensor& out, const Tensor& a, const Tensor& b) {
  return fits_product(out, a, b) && out.dtype() == a.dtype() && !out.is_alias_of(a) &&
         !out.is_alias_of(b);
}

bool is_one(const Scalar& factor) { return !factor.isComplex() && factor.toDouble() == 1; }

/// The gradient of a language model's logits is 0 for each token that the loss ignores. If `rows`
/// may be such a matrix, and many of them are 0, returns the indices of the others. `other` is the
/// matmul's other operand.
Tensor nonzero_rows(const Tensor& rows, const Tensor& other, int64_t other_side) {
  constexpr int64_t kSmallestVocabulary = 8192;
  if (!has_rows(rows) || rows.size(1) < std::max(kSmallestVocabulary, 4 * other_side) ||
      torch_ext::current_cpu_options().has_budget)
    return {};
  std::vector<int64_t> found;
  with_row_kernels(rows, [&]<class Element>(const auto&, Element) {
    for (int64_t i = 0; i < rows.size(0); ++i) {
      const Element* row = elements_of<Element>(rows) + i * rows.stride(0);
      // Blocks are compared without a branch, so that the compiler can vectorize them.
      constexpr int64_t kBlock = 256;
      uint32_t bits = 0;
      int64_t at = 0;
      const auto add = [&](int64_t j) { bits |= std::bit_cast<uint32_t>(widen(row[j])) << 1; };
      for (; bits == 0 && at + kBlock <= rows.size(1); at += kBlock) {
        for (int64_t j = 0; j < kBlock; ++j) add(at + j);
      }
      for (; bits == 0 && at < rows.size(1); ++at) add(at);
      if (bits != 0) found.push_back(i);
    }
  });
  const bool pays = found.size() > 1 && 10 * std::ssize(found) <= 9 * rows.size(0);
  // 0 times an infinity or a NaN is not 0.
  return pays && other.sum().isfinite().item<bool>() ? at::tensor(found) : Tensor();
}

void matmul_into(const Tensor& out, const Tensor& a, const Tensor& b, bool adds,
                 const Matrix& addend = {}) {
  // These are the two products of an output head's backward pass. The second has two forms.
  if (const Tensor rows = adds || addend.data != nullptr ? Tensor() : nonzero_rows(a, b, b.size(1));
      rows.defined()) {
    const Tensor part = at::empty({rows.numel(), b.size(1)}, out.options());
    matmul_into(part, a.index_select(0, rows), b, false);
    out.zero_().index_copy_(0, rows, part);
    return;
  }
  if (const Tensor rows = nonzero_rows(a.t(), b, b.size(1)); rows.defined())
    return matmul_into(out, a.t().index_select(0, rows).t(), b.index_select(0, rows), adds, addend);
  if (const Tensor rows = nonzero_rows(b, a, a.size(0)); rows.defined())
    return matmul_into(out, a.t().index_select(0, rows).t(), b.index_select(0, rows), adds, addend);

  Matrix c = matrix_of(out);
  c.data = out.mutable_data_ptr();
  if (has_rows(out)) {
    return multiply_builtin(
        {out.size(0), out.size(1), a.size(1), matrix_of(a), matrix_of(b), c, adds ? c : addend});
  }
  // A result stored by columns is the transposed result stored by rows.
  multiply_builtin({out.size(1), out.size(0), a.size(1), matrix_of(b).transposed(),
                    matrix_of(a).transposed(), c.transposed(), adds ? c.transposed() : Matrix{}});
}

Tensor new_matmul(const Tensor& a, const Tensor& b, const Matrix& addend) {
  Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
  matmul_into(out, a, b, false, addend);
  return out;
}

std::optional<Tensor> mm(const Tensor& a, const Tensor& b) {
  if (!suits_builtin(a, b)) return std::nullopt;
  return new_matmul(a, b, {});
}

std::optional<Tensor> mm_out(const Tensor& a, const Tensor& b, Tensor& out) {
  if (!suits_builtin(a, b) || !can_receive(out, a, b)) return std::nullopt;
  matmul_into(out, a, b, false);
  return out;
}

std::optional<Tensor> addmm(const Tensor& addend, const Tensor& a, const Tensor& b,
                            const Scalar& beta, const Scalar& alpha) {
  if (!suits_builtin(a, b) || !is_one(beta) || !is_one(alpha) || !is_plain_float(addend) ||
      addend.dtype() != a.dtype())
    return std::nullopt;
  if (fits_product(addend, a, b) && has_rows(addend)) return new_matmul(a, b, matrix_of(addend));
  if (addend.dim() != 1 || addend.size(0) != b.size(1) || addend.stride(0) != 1)
    return std::nullopt;
  return new_matmul(a, b, {const_cast<void*>(addend.const_data_ptr()), 0, 1, is_bf16(addend)});
}

std::optional<Tensor> addmm_in_place(Tensor& out, const Tensor& a, const Tensor& b,
                                     const Scalar& beta, const Scalar& alpha) {
  if (!suits_builtin(a, b) || !is_one(beta) || !is_one(alpha) || !can_receive(out, a, b))
    return std::nullopt;
  matmul_into(out, a, b, true);
  return out;
}

std::optional<Tensor> bmm(const Tensor& a, const Tensor& b) {
  if (!suits_builtin(a, b, 3) || a.size(0) != b.size(0)) return std::nullopt;
  Tensor out = at::empty({a.size(0), a.size(1), b.size(2)}, a.options());
  const auto multiply_one = [&](int64_t index) {
    const auto one_of = [&](const Tensor& all) {
      Matrix matrix = matrix_of(all, 1);
      matrix.data = static_cast<char*>(matrix.data) + index * all.stride(0) * all.element_size();
      return matrix;
    };
    multiply_builtin({a.size(1), b.size(2), a.size(2), one_of(a), one_of(b), one_of(out)});
  };
  if (a.size(0) >= at::get_num_threads()) {
    parallel_for(a.size(0), multiply_one);
  } else {
    for (int64_t index = 0; index < a.size(0); ++index) multiply_one(index);
  }
  return out;
}

}  // namespace

void install_matmul() {
  torch_ext::override_forward_on_cpu<at::_ops::mm, mm>();
  torch_ext::override_on_cpu<at::_ops::mm_out>(mm_out);
  torch_ext::override_forward_on_cpu<at::_ops::addmm, addmm>();
  torch_ext::override_on_cpu<at::_ops::addmm_>(addmm_in_place);
  torch_ext::override_forward_on_cpu<at::_ops::bmm, bmm>();
}

void matmul_group(std::span<const Product> products) {
  std::vector<Gemm> gemms;
  for (auto [out, a, b] : products) {
    if (suits_builtin(a, b) && can_receive(out, a, b) && has_rows(out)) {
      gemms.push_back(
          {out.size(0), out.size(1), a.size(1), matrix_of(a), matrix_of(b), matrix_of(out)});
    } else {
      at::mm_out(out, a, b);
    }
  }
  constexpr int64_t kLeastPerThread = 4;  // fewer would not even out the experts' loads
  if (std::ssize(gemms) < kLeastPerThread * at::get_num_threads()) {
    for (const Gemm& gemm : gemms) multiply_builtin(gemm);
    return;
  }
  std::ranges::sort(gemms, std::greater(), [](const Gemm& gemm) { return gemm.m * gemm.k; });
  parallel_for(std::ssize(gemms), [&](int64_t index) { multiply_builtin(gemms[index]); });
}

bool matmul_into_fp32(const Tensor& sum, const Tensor& a, const Tensor& b, bool adds) {
  if (!sum.is_cpu() || !suits_builtin(a, b) || !fits_product(sum, a, b)) return false;
  RECORD_FUNCTION("aten::mm", std::vector<c10::IValue>({a, b}));  // for profilers
  matmul_into(sum, a, b, adds);
  return true;
}

}  // namespace deepshard::kernels::cpu

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm_ops.h>
#include <deepshard/kernels/cpu/matmul.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/torch_ext/backend_kernels.h>

#include <mutex>

namespace deepshard::kernels::cpu {
namespace {

using at::Scalar;
using at::Tensor;

bool is_bf16(const Tensor& t) { return t.scalar_type() == at::kBFloat16; }
bool is_plain_float(const Tensor& t) {
  return (t.scalar_type() == at::kFloat || is_bf16(t)) && !t.is_neg();
}

bool has_rows(const Tensor& t) { return t.stride(1) == 1 && t.stride(0) >= t.size(1); }
bool has_columns(const Tensor& t) { return t.stride(0) == 1 && t.stride(1) >= t.size(0); }

bool is_matrix(const Tensor& t) {
  return is_plain_float(t) && t.dim() == 2 && t.size(0) > 1 && t.size(1) > 1 &&
         (has_rows(t) || has_columns(t));
}

bool suits_builtin(const Tensor& a, const Tensor& b) {
  const MatrixLibrary wanted = torch_ext::current_cpu_options().matrix_library;
  if (wanted == MatrixLibrary::libtorch || !is_matrix(a) || !is_matrix(b) ||
      a.size(1) != b.size(0) || a.dtype() != b.dtype()) {
    return false;
  }
  return choose_library(wanted, a.size(0), b.size(1), a.size(1), is_bf16(a)) ==
         MatrixLibrary::builtin;
}

bool can_receive(const Tensor& out, const Tensor& a, const Tensor& b) {
  return is_matrix(out) && out.dtype() == a.dtype() && out.size(0) == a.size(0) &&
         out.size(1) == b.size(1) && !out.is_alias_of(a) && !out.is_alias_of(b);
}

bool is_one(const Scalar& factor) { return !factor.isComplex() && factor.toDouble() == 1; }

template <class Element>
void matmul_as(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate,
               const void* bias) {
  // A result stored by columns is the transposed result stored by rows.
  const int row = has_rows(out) ? 0 : 1;
  const auto operand = [&](const Tensor& t) {
    return OperandOf<Element>{static_cast<const Element*>(t.const_data_ptr()), t.stride(row),
                              t.stride(1 - row)};
  };
  multiply_builtin(GemmOf<Element>{out.size(row), out.size(1 - row), a.size(1),
                                   operand(row == 0 ? a : b), operand(row == 0 ? b : a),
                                   static_cast<Element*>(out.mutable_data_ptr()), out.stride(row),
                                   accumulate, static_cast<const Element*>(bias)});
}

void matmul_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate,
                 const void* bias) {
  (is_bf16(out) ? matmul_as<Bf16Bits> : matmul_as<float>)(out, a, b, accumulate, bias);
}

Tensor new_matmul(const Tensor& a, const Tensor& b, const void* bias) {
  Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
  matmul_into(out, a, b, false, bias);
  return out;
}

std::optional<Tensor> mm(const Tensor& a, const Tensor& b) {
  if (!suits_builtin(a, b)) return std::nullopt;
  return new_matmul(a, b, nullptr);
}

std::optional<Tensor> mm_out(const Tensor& a, const Tensor& b, Tensor& out) {
  if (!suits_builtin(a, b) || !can_receive(out, a, b)) return std::nullopt;
  matmul_into(out, a, b, false, nullptr);
  return out;
}

std::optional<Tensor> addmm(const Tensor& bias, const Tensor& a, const Tensor& b,
                            const Scalar& beta, const Scalar& alpha) {
  if (!suits_builtin(a, b) || !is_one(beta) || !is_one(alpha) || !is_plain_float(bias) ||
      bias.dtype() != a.dtype() || bias.dim() != 1 || bias.size(0) != b.size(1) ||
      bias.stride(0) != 1)
    return std::nullopt;
  return new_matmul(a, b, bias.const_data_ptr());
}

std::optional<Tensor> addmm_in_place(Tensor& out, const Tensor& a, const Tensor& b,
                                     const Scalar& beta, const Scalar& alpha) {
  if (!suits_builtin(a, b) || !is_one(beta) || !is_one(alpha) || !can_receive(out, a, b))
    return std::nullopt;
  matmul_into(out, a, b, true, nullptr);
  return out;
}

}  // namespace

void install_matmul() {
  torch_ext::override_on_cpu<at::_ops::mm>(mm);
  torch_ext::override_on_cpu<at::_ops::mm_out>(mm_out);
  torch_ext::override_on_cpu<at::_ops::addmm>(addmm);
  torch_ext::override_on_cpu<at::_ops::addmm_>(addmm_in_place);
}

}  // namespace deepshard::kernels::cpu

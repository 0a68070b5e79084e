#include <ATen/ops/empty.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/gpu/launch.h>
#include <deepshard/kernels/reduce.h>

#include <algorithm>
#include <numeric>

namespace deepshard::kernels {
namespace {

constexpr int64_t kSumPiece = int64_t{32} * 1024;  // fixed, so that no sum depends on the threads

void sum_with_operators(const at::Tensor& out, std::span<const at::Tensor> parts, bool accumulate,
                        const at::Tensor& squares) {
  const bool narrow = out.is_floating_point() && out.element_size() < 4;
  at::Tensor total = parts[0].to(narrow ? at::kFloat : out.scalar_type(), false, true);
  for (const at::Tensor& part : parts.subspan(1)) total.add_(part);
  if (accumulate) total.add_(out);
  out.copy_(total);
  if (squares.defined()) squares.add_(out.to(at::kDouble).square().sum());
}

}  // namespace

bool fits_cpu_kernels(const at::Tensor& flat) {
  return flat.is_cpu() && flat.is_contiguous() &&
         (flat.scalar_type() == at::kFloat || flat.scalar_type() == at::kBFloat16);
}

void sum_into(const at::Tensor& out, std::span<const at::Tensor> parts, bool accumulate,
              const at::Tensor& squares) {
  const auto fits = [&](const at::Tensor& part) {
    return fits_cpu_kernels(part) && part.scalar_type() == parts[0].scalar_type();
  };
  if (!fits_cpu_kernels(out) || !std::ranges::all_of(parts, fits)) {
    return sum_with_operators(out, parts, accumulate, squares);
  }
  std::vector<const void*> addresses;
  for (const at::Tensor& part : parts) addresses.push_back(part.const_data_ptr());
  const cpu::SumTask task{
      out.mutable_data_ptr(), out.scalar_type() == at::kBFloat16,     accumulate, addresses.data(),
      std::ssize(addresses),  parts[0].scalar_type() == at::kBFloat16};
  std::vector<double> partial((out.numel() + kSumPiece - 1) / kSumPiece);
  cpu::parallel_for(std::ssize(partial), [&](int64_t i) {
    partial[i] =
        cpu::kernels().sum(task, i * kSumPiece, std::min(out.numel(), (i + 1) * kSumPiece));
  });
  if (squares.defined())
    *squares.mutable_data_ptr<double>() += std::accumulate(partial.begin(), partial.end(), 0.0);
}

void sum_rows(const at::Tensor& out, const at::Tensor& rows, bool accumulate,
              const at::Tensor& squares) {
  if (!fits_accelerator(out) || !fits_accelerator(rows))
    return sum_into(out, rows.unbind(), accumulate, squares);
  const int64_t blocks = gpu::blocks_for(out.numel());
  const at::Tensor partial = at::empty({blocks}, out.options().dtype(at::kDouble));
  launch(gpu::Sum{out.mutable_data_ptr(), element_type_of(out), rows.const_data_ptr(),
                  element_type_of(rows), rows.size(0), out.numel(), accumulate,
                  partial.mutable_data_ptr<double>()},
         blocks, {{rows}, {out, partial}});
  if (squares.defined()) squares.add_(partial.sum());
}

}  // namespace deepshard::kernels

#include <deepshard/device/cpu/parallel.h>
#include <deepshard/device/cpu/processor.h>
#include <deepshard/device/sum.h>

#include <algorithm>
#include <numeric>

namespace deepshard::device {
namespace {

constexpr int64_t kSumPiece = int64_t{32} * 1024;  // fixed, so that no sum depends on the threads

double sum_with_operators(const at::Tensor& out, std::span<const at::Tensor> parts,
                          bool accumulate) {
  const bool narrow = out.is_floating_point() && out.element_size() < 4;
  at::Tensor total = parts[0].to(narrow ? at::kFloat : out.scalar_type(), false, true);
  for (const at::Tensor& part : parts.subspan(1)) total.add_(part);
  if (accumulate) total.add_(out);
  out.copy_(total);
  return out.to(at::kDouble).square().sum().item<double>();
}

}  // namespace

bool fits_cpu_kernels(const at::Tensor& flat) {
  return flat.is_cpu() && flat.is_contiguous() &&
         (flat.scalar_type() == at::kFloat || flat.scalar_type() == at::kBFloat16);
}

double sum_into(const at::Tensor& out, std::span<const at::Tensor> parts, bool accumulate) {
  const auto fits = [&](const at::Tensor& part) {
    return fits_cpu_kernels(part) && part.scalar_type() == parts[0].scalar_type();
  };
  if (!fits_cpu_kernels(out) || !std::ranges::all_of(parts, fits)) {
    return sum_with_operators(out, parts, accumulate);
  }
  std::vector<const void*> addresses;
  for (const at::Tensor& part : parts) addresses.push_back(part.const_data_ptr());
  const cpu::SumTask task{
      out.mutable_data_ptr(), out.scalar_type() == at::kBFloat16,     accumulate, addresses.data(),
      std::ssize(addresses),  parts[0].scalar_type() == at::kBFloat16};
  std::vector<double> squares((out.numel() + kSumPiece - 1) / kSumPiece);
  cpu::parallel_for(std::ssize(squares), [&](int64_t i) {
    squares[i] =
        cpu::kernels().sum(task, i * kSumPiece, std::min(out.numel(), (i + 1) * kSumPiece));
  });
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

}  // namespace deepshard::device

#include <ATen/ops/empty.h>
#include <ATen/ops/native_batch_norm_backward_ops.h>
#include <ATen/ops/native_batch_norm_cpu_dispatch.h>
#include <ATen/ops/native_batch_norm_ops.h>
#include <deepshard/kernels/cpu/batch_norm.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::kernels::cpu {
namespace {
namespace batch_norms {

using at::Tensor;
using Three = std::tuple<Tensor, Tensor, Tensor>;

Tensor or_undefined(const std::optional<Tensor>& t) { return t.value_or(Tensor()); }

/// As in LibTorch, the tensors that have an element for each channel may be in fp32 for an input in
/// bf16. All but the weight may be undefined.
bool suits(const Tensor& x, const Tensor& weight, at::TensorList others) {
  return uses_fused_kernels() && is_packed(x) && x.dim() > 2 &&
         x.numel() >= x.size(0) * x.size(1) * kShortestRow && weight.defined() &&
         is_packed(weight) && weight.sizes() == x.sizes().slice(1, 1) &&
         weight.element_size() >= x.element_size() &&
         std::ranges::all_of(others,
                             [&](const Tensor& t) { return !t.defined() || are_alike(t, weight); });
}

float read(const Tensor& t, int64_t channel) {
  if (!t.defined()) return 0;
  return t.scalar_type() == at::kFloat ? elements_of<float>(t)[channel]
                                       : widen(elements_of<Bf16Bits>(t)[channel]);
}

void write(const Tensor& t, int64_t channel, double value) {
  with_row_kernels(t, [&]<class Element>(const auto&, Element) {
    elements_of<Element>(t)[channel] = narrow<Element>(static_cast<float>(value));
  });
}

/// One channel of a [samples, channels, ...] shape.
struct Channel {
  int64_t index;
  int64_t samples;
  int64_t channels;
  int64_t plane;

  double size() const { return static_cast<double>(samples * plane); }

  template <class Element>
  Element* in(const Tensor& t, int64_t sample) const {
    return elements_of<Element>(t) + (sample * channels + index) * plane;
  }

  template <class Element>
  ChannelSums sums(const TypedRowKernels<Element>& rows, const Tensor& factors, float factor_shift,
                   const Tensor& x, float shift) const {
    ChannelSums total{};
    for (int64_t sample = 0; sample < samples; ++sample) {
      const ChannelSums part = rows.channel_sums(in<Element>(factors, sample), factor_shift,
                                                 in<Element>(x, sample), shift, plane);
      total = {total.factors + part.factors, total.products + part.products};
    }
    return total;
  }
};

/// Calls work(kernels, channel) for each channel.
template <class Work>
void for_each_channel(const Tensor& x, const Work& work) {
  const int64_t channels = x.size(1);
  with_row_kernels(x, [&](const auto& rows, auto) {
    for_each_row(channels, x.numel() / channels, [&](int64_t index) {
      work(rows, Channel{index, x.size(0), channels, x.numel() / channels / x.size(0)});
    });
  });
}

std::optional<Three> normalize(const Tensor& x, const std::optional<Tensor>& given_weight,
                               const std::optional<Tensor>& given_bias,
                               const std::optional<Tensor>& running_mean,
                               const std::optional<Tensor>& running_var, bool training,
                               double momentum, double epsilon) {
  const Tensor weight = or_undefined(given_weight);
  const Tensor bias = or_undefined(given_bias);
  const std::array running{or_undefined(running_mean), or_undefined(running_var)};
  if (!training || !(epsilon > 0) || !suits(x, weight, {bias, running[0], running[1]}) ||
      running[0].defined() != running[1].defined())
    return std::nullopt;
  for (const Tensor& statistic : running) {
    if (statistic.defined()) statistic.mutable_data_ptr();  // a lazy clone gets its own memory
  }
  Three out{blank_like(x), blank_like(weight), blank_like(weight)};
  for_each_channel(x, [&]<class Element>(const TypedRowKernels<Element>& rows, const Channel& c) {
    // Sums around a rough mean lose no digits to a large one.
    const Element* first = c.in<Element>(x, 0);
    const auto rough = static_cast<float>(rows.channel_sums(first, 0, first, 0, c.plane).factors /
                                          static_cast<double>(c.plane));
    const ChannelSums sums = c.sums(rows, x, rough, x, rough);
    const double mean = rough + sums.factors / c.size();
    const double squares = std::max(sums.products - sums.factors * sums.factors / c.size(), 0.0);
    const double inverse = 1 / std::sqrt(squares / c.size() + epsilon);
    write(std::get<1>(out), c.index, mean);
    write(std::get<2>(out), c.index, inverse);
    for (size_t i = 0; const double now : {mean, squares / (c.size() - 1)}) {
      if (const Tensor& past = running[i++]; past.defined())
        write(past, c.index, momentum * now + (1 - momentum) * read(past, c.index));
    }
    const ChannelAffine affine{static_cast<float>(mean),
                               static_cast<float>(inverse * read(weight, c.index)), 0,
                               read(bias, c.index)};
    for (int64_t sample = 0; sample < c.samples; ++sample) {
      rows.channel_affine(c.in<Element>(x, sample), affine, nullptr,
                          c.in<Element>(std::get<0>(out), sample), c.plane);
    }
  });
  return out;
}

std::optional<Three> forward(const Tensor& x, const std::optional<Tensor>& weight,
                             const std::optional<Tensor>& bias,
                             const std::optional<Tensor>& running_mean,
                             const std::optional<Tensor>& running_var, bool training,
                             double momentum, double epsilon) {
  if (!torch_ext::in_reference_forward())
    return normalize(x, weight, bias, running_mean, running_var, training, momentum, epsilon);
  Three result;
  torch_ext::cross_check(
      [&] {
        const auto ours = normalize(x, weight, bias, {}, {}, training, momentum, epsilon);
        return ours ? std::get<0>(*ours) : Tensor();
      },
      [&] {
        result = at::cpu::native_batch_norm(x, weight, bias, running_mean, running_var, training,
                                            momentum, epsilon);
        return std::get<0>(result);
      });
  return result;
}

std::optional<Three> backward(const Tensor& gradient, const Tensor& x,
                              const std::optional<Tensor>& given_weight,
                              const std::optional<Tensor>& /*running_mean*/,
                              const std::optional<Tensor>& /*running_var*/,
                              const std::optional<Tensor>& saved_mean,
                              const std::optional<Tensor>& saved_inverse, bool training,
                              double /*epsilon*/, std::array<bool, 3> wanted) {
  const Tensor weight = or_undefined(given_weight);
  const Tensor means = or_undefined(saved_mean);
  const Tensor inverses = or_undefined(saved_inverse);
  if (!training || !means.defined() || !inverses.defined() ||
      !suits(x, weight, {means, inverses}) || !are_alike(gradient, x))
    return std::nullopt;
  const Tensor of_x = wanted[0] ? blank_like(x) : Tensor();
  const Tensor of_weight = blank_like(weight);
  const Tensor of_bias = blank_like(weight);
  for_each_channel(x, [&]<class Element>(const TypedRowKernels<Element>& rows, const Channel& c) {
    const float mean = read(means, c.index);
    const double inverse = read(inverses, c.index);
    const ChannelSums sums = c.sums(rows, gradient, 0, x, mean);
    write(of_weight, c.index, sums.products * inverse);
    write(of_bias, c.index, sums.factors);
    const double scale = inverse * read(weight, c.index);
    const ChannelAffine affine{
        mean, static_cast<float>(-scale * sums.products * inverse * inverse / c.size()),
        static_cast<float>(scale), static_cast<float>(-scale * sums.factors / c.size())};
    for (int64_t sample = 0; wanted[0] && sample < c.samples; ++sample) {
      rows.channel_affine(c.in<Element>(x, sample), affine, c.in<Element>(gradient, sample),
                          c.in<Element>(of_x, sample), c.plane);
    }
  });
  return Three{of_x, wanted[1] ? of_weight : Tensor(), wanted[2] ? of_bias : Tensor()};
}

}  // namespace batch_norms
}  // namespace

void install_batch_norm() {
  torch_ext::override_on_cpu<at::_ops::native_batch_norm>(batch_norms::forward);
  torch_ext::override_on_cpu<at::_ops::native_batch_norm_backward>(batch_norms::backward);
}

}  // namespace deepshard::kernels::cpu

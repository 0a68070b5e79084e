// A convolution is a matmul whose left operand has a row for each pixel and a column for each tap,
// which is one channel at one place in the window. The element is at the sum of the two offsets in
// the padded image, so the kernel reads it there. LibTorch would first reorder or unfold the image.
#include <ATen/ops/empty.h>
#include <deepshard/kernels/cpu/convolution/algorithms.h>
#include <deepshard/kernels/cpu/lane_buffer.h>
#include <deepshard/kernels/cpu/layers.h>

namespace deepshard::kernels::cpu::convolutions {
namespace {

using at::Tensor;

constexpr int64_t kChannelGroup = 64;
constexpr int64_t kPixelBlock = 192;
constexpr int64_t kTapBlock = 288;

/// Returns the images in fp32, with zeros around them.
Tensor padded(const Tensor& images, Pair before, Pair after) {
  if (before == Pair{} && after == Pair{}) return images.to(at::kFloat);
  const int64_t height = images.size(2);
  const int64_t width = images.size(3);
  const int64_t pitch = before[1] + width + after[1];
  Tensor out =
      at::empty({images.size(0), images.size(1), before[0] + height + after[0], pitch}, at::kFloat);
  for_each_row(images.size(0) * images.size(1), height * width, [&](int64_t plane) {
    float* const to = elements_of<float>(out) + plane * out.stride(1);
    std::fill_n(to, out.stride(1), 0.0F);
    gemm_kernels(false).to_rows(rows_of(images, width).from(plane * height, 0), height, width,
                                to + before[0] * pitch + before[1], pitch);
  });
  return out;
}

/// The left operand: the windows of `image` at a grid of pixels in each sample.
struct Windows {
  Tensor image;
  Pair grid;
  Pair stride;
  std::vector<int32_t> taps{};

  int64_t plane() const { return grid[0] * grid[1]; }
  int64_t pixels() const { return image.size(0) * plane(); }

  /// Each place is an offset within a plane.
  void set_taps(const std::vector<int64_t>& places) {
    for (int64_t channel = 0; channel < image.size(1); ++channel) {
      for (const int64_t place : places)
        taps.push_back(static_cast<int32_t>(channel * image.size(2) * image.size(3) + place));
    }
  }

  std::array<int32_t, kPixelBlock> offsets_of(Range block) const {
    std::array<int32_t, kPixelBlock> offsets{};
    const int64_t pitch = image.size(3);
    const int64_t sample_size = image.numel() / image.size(0);
    for (int64_t at = block.begin; at < block.end;) {
      const int64_t row = at / plane() * sample_size + at % plane() / grid[1] * stride[0] * pitch;
      for (int64_t x = at % grid[1]; x < grid[1] && at < block.end; ++x, ++at)
        offsets[at - block.begin] = static_cast<int32_t>(row + x * stride[1]);
    }
    return offsets;
  }

  /// Calls work(matrix, first, count) for each sample's part of a block. The matrix is [channels x
  /// pixels] of `images`, from the block's pixel `first` on.
  template <class Work>
  void for_each_sample(const Tensor& images, int64_t channel, Range block, const Work& work) const {
    const Matrix all = rows_of(images, plane());
    for (int64_t at = block.begin, count = 0; at < block.end; at += count) {
      count = std::min(block.end - at, plane() - at % plane());
      work(all.from(at / plane() * images.size(1) + channel, at % plane()), at - block.begin,
           count);
    }
  }
};

/// Returns [samples, channels, grid]. `weights_of(channels, buffer)` makes the right operand,
/// [taps x channels], for a group of them. `bias` is undefined, or in fp32.
template <class Weights>
Tensor correlate(const Windows& windows, int64_t channels, const Weights& weights_of,
                 const Tensor& bias, at::ScalarType type) {
  const GemmKernels& gemm = gemm_kernels(false);
  Tensor out = at::empty({windows.image.size(0), channels, windows.grid[0], windows.grid[1]}, type);
  const int64_t taps = std::ssize(windows.taps);
  const int64_t groups = parts_of(channels, kChannelGroup);
  const int64_t blocks = parts_of(windows.pixels(), kPixelBlock);
  std::vector<LaneBuffer> buffers(groups);
  std::vector<Lanes> weights(groups);
  parallel_for(groups, [&](int64_t i) {
    weights[i] = weights_of(part_of(channels, kChannelGroup, i), buffers[i]);
  });
  const float* shifts = bias.defined() ? elements_of<float>(bias) : nullptr;
  const auto add = row_kernels().fp32.add;
  const int64_t block_size = parts_of(parts_of(windows.pixels(), blocks), 6) * 6;
  parallel_for(groups * parts_of(windows.pixels(), block_size), [&](int64_t task) {
    thread_local LaneBuffer by_pixel;
    thread_local LaneBuffer by_channel;
    const int64_t index = task / parts_of(windows.pixels(), block_size);
    const Range group = part_of(channels, kChannelGroup, index);
    const Range block =
        part_of(windows.pixels(), block_size, task % parts_of(windows.pixels(), block_size));
    const auto pixels = windows.offsets_of(block);
    const Lanes sums = by_pixel.blank(block.size(), group.size());
    for (int64_t tap = 0; tap == 0 || tap < taps; tap += kTapBlock) {
      gemm.multiply_lanes({block.size(), group.size(), std::min(kTapBlock, taps - tap),
                           elements_of<float>(windows.image), 0, 0, weights[index].row(tap),
                           weights[index].row_stride, sums.data, sums.row_stride, tap > 0,
                           pixels.data(), windows.taps.data() + tap});
    }
    for (int64_t i = 0; shifts != nullptr && i < block.size(); ++i)
      add(sums.row(i), shifts + group.begin, sums.row(i), group.size());
    const Lanes planes =
        by_channel.right(gemm, sums.matrix().transposed(), group.size(), block.size());
    windows.for_each_sample(
        out, group.begin, block, [&](const Matrix& to, int64_t first, int64_t n) {
          gemm.store(planes.data + first, planes.row_stride, group.size(), n, to);
        });
  });
  return out;
}

Windows input_windows(const Convolution& call) {
  Windows windows{padded(call.input, call.padding, call.padding), call.grid, call.stride};
  std::vector<int64_t> places;
  for (int64_t i = 0; i < call.window(0); ++i) {
    for (int64_t j = 0; j < call.window(1); ++j)
      places.push_back(i * call.dilation[0] * windows.image.size(3) + j * call.dilation[1]);
  }
  windows.set_taps(places);
  return windows;
}

}  // namespace

Tensor direct_forward(const Convolution& call, const Tensor& bias) {
  const int64_t taps = call.weight.numel() / call.weight.size(0);
  const Matrix filters = rows_of(call.weight, taps).transposed();
  return correlate(
      input_windows(call), call.weight.size(0),
      [&](Range group, LaneBuffer& buffer) {
        return buffer.right(gemm_kernels(false), filters.from(0, group.begin), taps, group.size());
      },
      bias, call.input.scalar_type());
}

/// With a stride, only some places of the window reach a pixel. The pixels that share those places
/// form a grid, whose gradient is a convolution of the output's with a stride of 1.
Tensor direct_input_gradient(const Convolution& call, const Tensor& gradient) {
  const Pair size{call.input.size(2), call.input.size(3)};
  Pair before{};
  Pair after{};
  for (const size_t axis : {0, 1}) {
    const int64_t overhang = call.dilation[axis] * (call.window(axis) - 1) - call.padding[axis];
    before[axis] = parts_of(std::max<int64_t>(0, overhang), call.stride[axis]);
    after[axis] = std::max<int64_t>(
        0, (size[axis] - 1 + call.padding[axis]) / call.stride[axis] + 1 - call.grid[axis]);
  }
  const Tensor image = padded(gradient, before, after);
  const Tensor weight = call.weight.to(at::kFloat);
  const int64_t channels = weight.size(1);
  const int64_t area = call.window(0) * call.window(1);
  const auto grid_from = [&](Pair first) {
    Windows windows{image,
                    {parts_of(size[0] - first[0], call.stride[0]),
                     parts_of(size[1] - first[1], call.stride[1])},
                    {1, 1}};
    std::vector<int64_t> places;
    std::vector<int64_t> chosen;  // within the window
    for (int64_t place = 0; place < area; ++place) {
      const int64_t y = first[0] + call.padding[0] - place / call.window(1) * call.dilation[0];
      const int64_t x = first[1] + call.padding[1] - place % call.window(1) * call.dilation[1];
      if (y % call.stride[0] != 0 || x % call.stride[1] != 0) continue;
      places.push_back((before[0] + y / call.stride[0]) * image.size(3) + before[1] +
                       x / call.stride[1]);
      chosen.push_back(place);
    }
    windows.set_taps(places);
    const auto weights_of = [&](Range group, LaneBuffer& buffer) {
      const Lanes all = buffer.blank(std::ssize(windows.taps), group.size());
      for (int64_t filter = 0, row = 0; filter < weight.size(0); ++filter) {
        const float* from = elements_of<float>(weight) + (filter * channels + group.begin) * area;
        for (const int64_t place : chosen) {
          float* const to = all.row(row++);
          for (int64_t i = 0; i < group.size(); ++i) to[i] = from[i * area + place];
          std::fill(to + group.size(), to + parts_of(group.size(), kLanePadding) * kLanePadding,
                    0.0F);
        }
      }
      return all;
    };
    return correlate(windows, channels, weights_of, {}, gradient.scalar_type());
  };
  if (call.stride == Pair{1, 1}) return grid_from({0, 0});
  Tensor out = blank_like(call.input);
  for (int64_t y = 0; y < std::min(call.stride[0], size[0]); ++y) {
    for (int64_t x = 0; x < std::min(call.stride[1], size[1]); ++x)
      out.slice(2, y, {}, call.stride[0]).slice(3, x, {}, call.stride[1]).copy_(grid_from({y, x}));
  }
  return out;
}

/// This is the same matmul with the left operand transposed: a row for each tap, and a column for
/// each pixel.
Tensor direct_weight_gradient(const Convolution& call, const Tensor& gradient) {
  const GemmKernels& gemm = gemm_kernels(false);
  const Windows windows = input_windows(call);
  const int64_t taps = std::ssize(windows.taps);
  const int64_t channels = call.weight.size(0);
  const int64_t tap_parts = parts_of(taps, 2 * kTapBlock);
  const int64_t tiles = parts_of(channels, kChannelGroup) * tap_parts;
  const int64_t blocks = parts_of(windows.pixels(), kPixelBlock);
  const int64_t per_part = blocks_per_part(blocks, tiles);
  const Tensor parts = at::empty({parts_of(blocks, per_part), channels, taps}, at::kFloat);
  parallel_for(parts.size(0) * tiles, [&](int64_t task) {
    thread_local LaneBuffer by_tap;
    thread_local LaneBuffer by_pixel;
    const Range group = part_of(channels, kChannelGroup, task % tiles / tap_parts);
    const Range own = part_of(taps, parts_of(taps, tap_parts), task % tap_parts);
    const Range part = part_of(blocks, per_part, task / tiles);
    const Lanes sums = by_tap.blank(own.size(), group.size());
    for (int64_t index = part.begin; index < part.end; ++index) {
      const Range block = part_of(windows.pixels(), kPixelBlock, index);
      const Lanes given = by_pixel.blank(block.size(), group.size());
      windows.for_each_sample(gradient, group.begin, block,
                              [&](const Matrix& from, int64_t first, int64_t count) {
                                gemm.to_lanes(from.transposed(), count, group.size(),
                                              given.row(first), given.row_stride);
                              });
      const auto pixels = windows.offsets_of(block);
      gemm.multiply_lanes({own.size(), group.size(), block.size(),
                           elements_of<float>(windows.image), 0, 0, given.data, given.row_stride,
                           sums.data, sums.row_stride, index > part.begin,
                           windows.taps.data() + own.begin, pixels.data()});
    }
    const Lanes filters =
        by_pixel.right(gemm, sums.matrix().transposed(), group.size(), own.size());
    gemm.store(
        filters.data, filters.row_stride, group.size(), own.size(),
        {elements_of<float>(parts) + (task / tiles * channels + group.begin) * taps + own.begin,
         taps, 1, false});
  });
  return sum_of_parts(parts, call.weight);
}

}  // namespace deepshard::kernels::cpu::convolutions

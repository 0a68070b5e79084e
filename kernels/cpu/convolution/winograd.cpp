// Winograd's F(2x2, 3x3) computes a tile of 2 x 2 outputs from 16 products per pair of channels,
// where the direct algorithm needs 36. Its factors are 1 and 1/2, so it rounds about as little.
// Each of the 16 is a matmul over all tiles.
#include <ATen/ops/empty.h>
#include <deepshard/kernels/cpu/convolution/algorithms.h>
#include <deepshard/kernels/cpu/lane_buffer.h>
#include <deepshard/kernels/cpu/layers.h>

namespace deepshard::kernels::cpu::convolutions {
namespace {

constexpr int64_t kProducts = 16;

int64_t padded_channels(int64_t channels) {
  return parts_of(channels, kLanePadding) * kLanePadding;
}

/// The 16 matrices that a transform makes of some squares, with a row for each square.
struct Transformed {
  Transformed(LaneBuffer& buffer, int64_t rows, int64_t channels)
      : row_stride(channels <= 32 ? padded_channels(channels) : padded_stride(channels)),
        matrix_stride(padded_stride(rows * row_stride)),
        data(buffer.floats(kProducts * matrix_stride)) {}

  Squares from(int64_t row) const {
    return {data + row * row_stride, row_stride, 4 * matrix_stride, matrix_stride};
  }
  float* matrix(int64_t index) const { return data + index * matrix_stride; }

  int64_t row_stride;
  int64_t matrix_stride;
  float* data;
};

/// Images in fp32, with adjacent channels and with zeros around them.
class PaddedImages {
 public:
  PaddedImages(const at::Tensor& images, Pair before, Pair size)
      : all_(at::empty({images.size(0), size[0], size[1], padded_channels(images.size(1))},
                       at::kFloat)) {
    const int64_t height = images.size(2);
    const int64_t width = images.size(3);
    const Matrix planes = rows_of(images, height * width);
    for_each_row(images.size(0) * size[0], all_.stride(1), [&](int64_t index) {
      float* const row = elements_of<float>(all_) + index * all_.stride(1);
      const int64_t y = index % size[0] - before[0];
      if (y < 0 || y >= height) return void(std::fill_n(row, all_.stride(1), 0.0F));
      float* const first = std::fill_n(row, before[1] * all_.size(3), 0.0F);
      gemm_kernels(false).to_lanes(
          planes.from(index / size[0] * images.size(1), y * width).transposed(), width,
          images.size(1), first, all_.size(3));
      std::fill(first + width * all_.size(3), row + all_.stride(1), 0.0F);
    });
  }

  /// Returns the squares that start at this pixel, and at every second one to its right.
  Squares at(int64_t sample, int64_t y, int64_t x, int64_t channel) const {
    return {elements_of<float>(all_) + sample * all_.stride(0) + y * all_.stride(1) +
                x * all_.size(3) + channel,
            2 * all_.size(3), all_.stride(1), all_.size(3)};
  }

 private:
  at::Tensor all_;
};

/// The tiles that cover the images of a result, numbered in memory order.
struct Tiles {
  Tiles(int64_t its_samples, Pair image)
      : samples(its_samples), rows(parts_of(image[0], 2)), columns(parts_of(image[1], 2)) {}

  int64_t count() const { return samples * rows * columns; }
  /// Returns the size of an image that has all of the tiles' inputs.
  Pair input_size() const { return {2 * rows + 2, 2 * columns + 2}; }

  /// Calls work(sample, y, x, first, count) for each of a block's rows of tiles. It starts at that
  /// pixel, and at the block's tile `first`.
  template <class Work>
  void for_each_run(Range block, const Work& work) const {
    for (int64_t at = block.begin, length = 0; at < block.end; at += length) {
      length = std::min(block.end - at, columns - at % columns);
      work(at / columns / rows, at / columns % rows * 2, at % columns * 2, at - block.begin,
           length);
    }
  }

  /// Transforms the block's squares of `images`, which are `shift` pixels from the tiles.
  Transformed transform(Winograd kind, const PaddedImages& images, Pair shift, Range block,
                        Range channels, LaneBuffer& buffer) const {
    const Transformed out(buffer, block.size(), channels.size());
    for_each_run(block, [&](int64_t sample, int64_t y, int64_t x, int64_t first, int64_t length) {
      gemm_kernels(false).winograd(kind,
                                   images.at(sample, y + shift[0], x + shift[1], channels.begin),
                                   out.from(first), length, padded_channels(channels.size()));
    });
    return out;
  }

  int64_t samples;
  int64_t rows;
  int64_t columns;
};

/// Fills `out` from the images. For each of their `inputs` channels,
/// `window_of(channel, buffer)` returns its 3 x 3 window for all output channels.
template <class Window>
void convolve(const PaddedImages& images, int64_t inputs, const Window& window_of,
              const at::Tensor& bias, const at::Tensor& out) {
  const GemmKernels& gemm = gemm_kernels(false);
  const int64_t outputs = out.size(1);
  const int64_t height = out.size(2);
  const int64_t width = out.size(3);
  LaneBuffer filter_memory;
  const Transformed filters(filter_memory, inputs, outputs);
  parallel_parts(inputs, rows_per_task(kProducts * outputs), [&](int64_t begin, int64_t end) {
    LaneBuffer buffer;
    for (int64_t channel = begin; channel < end; ++channel) {
      gemm.winograd(Winograd::filter, window_of(channel, buffer), filters.from(channel), 1,
                    padded_channels(outputs));
    }
  });
  const Tiles tiles(out.size(0), {height, width});
  const int64_t most = inputs + outputs > 256 ? 96 : 48;  // large filters do not stay in the cache
  const int64_t block_size =
      parts_of(parts_of(tiles.count(), parts_of(tiles.count(), most)), 6) * 6;
  const float* shifts = bias.defined() ? elements_of<float>(bias) : nullptr;
  const auto add = row_kernels().fp32.add;
  const Matrix planes = rows_of(out, height * width);
  parallel_for(parts_of(tiles.count(), block_size), [&](int64_t index) {
    thread_local std::array<LaneBuffer, 3> buffers;
    const Range block = part_of(tiles.count(), block_size, index);
    const Transformed left =
        tiles.transform(Winograd::input, images, {}, block, {0, inputs}, buffers[0]);
    const Transformed products(buffers[1], block.size(), outputs);
    for (int64_t i = 0; i < kProducts; ++i) {
      gemm.multiply_lanes({block.size(), outputs, inputs, left.matrix(i), left.row_stride, 1,
                           filters.matrix(i), filters.row_stride, products.matrix(i),
                           products.row_stride, false});
    }
    // This product reaches all four outputs with a factor of 1.
    for (int64_t tile = 0; shifts != nullptr && tile < block.size(); ++tile) {
      float* const row = products.matrix(5) + tile * products.row_stride;
      add(row, shifts, row, outputs);
    }
    tiles.for_each_run(
        block, [&](int64_t sample, int64_t y, int64_t x, int64_t first, int64_t count) {
          const Lanes pixels = buffers[0].blank(4 * count, outputs);
          gemm.winograd(Winograd::output, products.from(first),
                        {pixels.data, 2 * pixels.row_stride, 2 * count * pixels.row_stride,
                         pixels.row_stride},
                        count, padded_channels(outputs));
          const Lanes by_channel =
              buffers[2].right(gemm, pixels.matrix().transposed(), outputs, 4 * count);
          for (int64_t i = 0; i < std::min<int64_t>(2, height - y); ++i) {
            gemm.store(by_channel.data + 2 * count * i, by_channel.row_stride, outputs,
                       std::min(2 * count, width - x),
                       planes.from(sample * outputs, (y + i) * width + x));
          }
        });
  });
}

/// The output's gradient begins at pixel `corner` of `gradient`.
at::Tensor filter_gradient(const Convolution& call, const PaddedImages& gradient, Pair corner) {
  constexpr int64_t kChannels = 64;
  constexpr int64_t kBlock = 96;
  const GemmKernels& gemm = gemm_kernels(false);
  const int64_t outputs = call.weight.size(0);
  const int64_t inputs = call.weight.size(1);
  const Tiles tiles(call.input.size(0), call.grid);
  const PaddedImages images(call.input, call.padding, tiles.input_size());
  const int64_t groups = parts_of(inputs, kChannels);
  const int64_t blocks = parts_of(tiles.count(), kBlock);
  const int64_t per_part = blocks_per_part(blocks, groups);
  const at::Tensor parts = at::empty({parts_of(blocks, per_part), outputs, 9 * inputs}, at::kFloat);
  parallel_for(parts.size(0) * groups, [&](int64_t task) {
    thread_local std::array<LaneBuffer, 3> buffers;
    const Range group = part_of(inputs, kChannels, task % groups);
    const Range part = part_of(blocks, per_part, task / groups);
    const Transformed sums(buffers[2], group.size(), outputs);
    for (int64_t index = part.begin; index < part.end; ++index) {
      const Range block = part_of(tiles.count(), kBlock, index);
      const Transformed left =
          tiles.transform(Winograd::input, images, {}, block, group, buffers[0]);
      const Transformed right = tiles.transform(Winograd::output_gradient, gradient, corner, block,
                                                {0, outputs}, buffers[1]);
      for (int64_t i = 0; i < kProducts; ++i) {
        gemm.multiply_lanes({group.size(), outputs, block.size(), left.matrix(i), 1,
                             left.row_stride, right.matrix(i), right.row_stride, sums.matrix(i),
                             sums.row_stride, index > part.begin});
      }
    }
    const int64_t taps = 9 * group.size();
    const Lanes by_tap = buffers[0].blank(taps, outputs);
    gemm.winograd(Winograd::filter_gradient, sums.from(0),
                  {by_tap.data, 9 * by_tap.row_stride, 3 * by_tap.row_stride, by_tap.row_stride},
                  group.size(), padded_channels(outputs));
    const Lanes filters = buffers[1].right(gemm, by_tap.matrix().transposed(), outputs, taps);
    gemm.store(filters.data, filters.row_stride, outputs, taps,
               rows_of(parts, 9 * inputs).from(task / groups * outputs, 9 * group.begin));
  });
  return sum_of_parts(parts, call.weight);
}

}  // namespace

bool suits_winograd(const Convolution& call) {
  constexpr int64_t kFewestTiles = 32;  // below, transforming the weight would dominate
  return call.window(0) == 3 && call.window(1) == 3 && call.stride == Pair{1, 1} &&
         call.dilation == Pair{1, 1} && std::ranges::max(call.padding) <= 2 &&
         std::min(call.weight.size(0), call.weight.size(1)) >= kLanePadding &&
         Tiles(call.input.size(0), call.grid).count() >= kFewestTiles;
}

at::Tensor winograd_forward(const Convolution& call, const at::Tensor& bias) {
  const int64_t outputs = call.weight.size(0);
  const int64_t inputs = call.weight.size(1);
  at::Tensor out =
      at::empty({call.input.size(0), outputs, call.grid[0], call.grid[1]}, call.input.options());
  LaneBuffer memory;
  const Lanes taps = memory.right(
      gemm_kernels(false), rows_of(call.weight, 9 * inputs).transposed(), 9 * inputs, outputs);
  convolve(
      PaddedImages(call.input, call.padding, Tiles(out.size(0), call.grid).input_size()), inputs,
      [&](int64_t channel, LaneBuffer&) {
        return Squares{taps.row(9 * channel), 0, 3 * taps.row_stride, taps.row_stride};
      },
      bias, out);
  return out;
}

std::array<at::Tensor, 2> winograd_gradients(const Convolution& call, const at::Tensor& gradient,
                                             std::array<bool, 2> wanted) {
  const int64_t inputs = call.weight.size(1);
  // The input's gradient is a convolution of the output's with the reversed windows.
  const Pair before{2 - call.padding[0], 2 - call.padding[1]};
  Pair size = Tiles(gradient.size(0), {call.input.size(2), call.input.size(3)}).input_size();
  for (const size_t axis : {0, 1})
    size[axis] = std::max(size[axis], before[axis] + call.grid[axis] + 1);
  const PaddedImages padded(gradient, before, size);
  const at::Tensor of_input = wanted[0] ? blank_like(call.input) : at::Tensor();
  const auto reversed_window = [&](int64_t filter, LaneBuffer& buffer) {
    const Lanes places =
        buffer.right(gemm_kernels(false),
                     rows_of(call.weight, 9).from(filter * inputs, 0).transposed(), 9, inputs);
    return Squares{places.row(8), 0, -3 * places.row_stride, -places.row_stride};
  };
  if (wanted[0]) convolve(padded, call.weight.size(0), reversed_window, {}, of_input);
  return {of_input, wanted[1] ? filter_gradient(call, padded, before) : at::Tensor()};
}

}  // namespace deepshard::kernels::cpu::convolutions

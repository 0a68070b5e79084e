#include <ATen/ops/empty.h>
#include <deepshard/common/hash.h>
#include <deepshard/kernels/cpu/attention.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/kernels/cpu/processor.h>

#include <algorithm>
#include <cmath>

namespace deepshard::kernels::cpu {
namespace {

// Taller bands pack the keys less often, but compute more of what a causal mask hides.
constexpr int64_t kBand = 64;

/// A matrix with adjacent elements in a row.
struct Rows {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Operand plain() const { return {data, stride, 1}; }
  Operand transposed() const { return {data, 1, stride}; }
};

Rows rows_of(const at::Tensor& tensor, int64_t sample, int64_t head, int64_t first = 0) {
  return {const_cast<float*>(tensor.const_data_ptr<float>()) + sample * tensor.stride(0) +
              head * tensor.stride(1) + first * tensor.stride(2),
          tensor.stride(2)};
}

/// Allocates a tensor of the same shape, in which a token's heads are adjacent.
at::Tensor empty_by_token(const at::Tensor& like) {
  return at::empty({like.size(0), like.size(2), like.size(1), like.size(3)}, like.options())
      .transpose(1, 2);
}

/// Some queries of one head, and the keys that they may see.
struct Band {
  Band(const Attention& of, int64_t sample, int64_t head, int64_t first_query)
      : call(of),
        first(first_query),
        height(std::min(kBand, call.queries.size(2) - first)),
        width(call.causal ? std::min(first + height, call.keys.size(2)) : call.keys.size(2)),
        size(call.queries.size(3)),
        queries(rows_of(call.queries, sample, head, first)),
        keys(rows_of(call.keys, sample, head * call.keys.size(1) / call.queries.size(1))),
        values(rows_of(call.values, sample, head * call.keys.size(1) / call.queries.size(1))) {}

  /// out[height x width] = left * right'
  Rows cross(Rows left, Rows right, float* out) const {
    multiply_on_this_thread(
        {height, width, size, left.plain(), right.transposed(), out, width, false, nullptr});
    return {out, width};
  }

  Rows scores(float* out) const {
    const Rows all = cross(queries, keys, out);
    for (int64_t i = 0; call.causal && i < height; ++i)
      std::fill(all.row(i) + std::min(first + i + 1, width), all.row(i + 1), -INFINITY);
    return all;
  }

  /// out[height x size] = weights * right
  void mix(Rows weights, Rows right, Rows out) const {
    multiply_on_this_thread({height, size, width, weights.plain(), right.plain(), out.data,
                             out.stride, false, nullptr});
  }

  /// out[width x size] += weights' * right
  void add_back(Rows weights, Rows right, Rows out) const {
    multiply_on_this_thread({width, size, height, weights.transposed(), right.plain(), out.data,
                             out.stride, true, nullptr});
  }

  const Attention& call;
  int64_t first;
  int64_t height;
  int64_t width;
  int64_t size;
  Rows queries;
  Rows keys;
  Rows values;
};

/// Returns this thread's scratch memory, with room for the scores of `bands` bands.
float* band_scratch(const Attention& call, int64_t bands) {
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), bands * kBand * call.keys.size(2)));
  return scratch.data();
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> attend(const Attention& call) {
  const int64_t samples = call.queries.size(0);
  const int64_t heads = call.queries.size(1);
  const int64_t length = call.queries.size(2);
  const at::Tensor result = empty_by_token(call.queries);
  const at::Tensor log_sums = at::empty({samples, length, heads}, result.options()).transpose(1, 2);
  const int64_t bands = (length + kBand - 1) / kBand;
  parallel_for(samples * heads * bands, [&](int64_t index) {
    const int64_t sample = index / bands / heads;
    const int64_t head = index / bands % heads;
    const Band band(call, sample, head, index % bands * kBand);
    const Rows weights = band.scores(band_scratch(call, 1));
    const Rows sums = rows_of(log_sums, sample, head, band.first);
    for (int64_t i = 0; i < band.height; ++i)
      *sums.row(i) = row_kernels().softmax(weights.row(i), call.scale, band.width);
    band.mix(weights, band.values, rows_of(result, sample, head, band.first));
  });
  return {result, log_sums};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_gradients(const Attention& call,
                                                                   const at::Tensor& result,
                                                                   const at::Tensor& log_sums,
                                                                   const at::Tensor& gradient) {
  const at::Tensor of_queries = empty_by_token(call.queries);
  const at::Tensor of_keys = empty_by_token(call.keys).zero_();
  const at::Tensor of_values = empty_by_token(call.values).zero_();
  const int64_t key_heads = call.keys.size(1);
  const int64_t sharers = call.queries.size(1) / key_heads;
  const auto add_band = [&](int64_t sample, int64_t head, int64_t first) {
    const Band band(call, sample, head, first);
    const auto band_rows = [&](const at::Tensor& tensor) {
      return rows_of(tensor, sample, head, first);
    };
    const Rows given = band_rows(gradient);
    const Rows outputs = band_rows(result);
    const Rows sums = band_rows(log_sums);
    const Rows weights = band.scores(band_scratch(call, 2));
    const Rows of_scores = band.cross(given, band.values, weights.row(band.height));
    const RowKernels& rows = row_kernels();
    for (int64_t i = 0; i < band.height; ++i) {
      rows.softmax_gradient(weights.row(i), of_scores.row(i), call.scale, *sums.row(i),
                            rows.dot(given.row(i), outputs.row(i), band.size), band.width);
    }
    band.add_back(weights, given, rows_of(of_values, sample, head / sharers));
    band.add_back(of_scores, band.queries, rows_of(of_keys, sample, head / sharers));
    band.mix(of_scores, band.keys, band_rows(of_queries));
  };
  // One thread makes all of a key head's sums, so their order does not depend on the threads.
  parallel_for(call.keys.size(0) * key_heads, [&](int64_t index) {
    for (int64_t sharer = 0; sharer < sharers; ++sharer) {
      for (int64_t first = 0; first < call.queries.size(2); first += kBand)
        add_band(index / key_heads, index % key_heads * sharers + sharer, first);
    }
  });
  return {of_queries, of_keys, of_values};
}

}  // namespace deepshard::kernels::cpu

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <deepshard/kernels/cpu/attention_scores.h>
#include <deepshard/kernels/cpu/dropout.h>
#include <deepshard/kernels/cpu/lane_buffer.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/parallel.h>

namespace deepshard::kernels::cpu {
namespace {

// Taller bands read the keys less often, but compute more of what a causal mask hides.
constexpr int64_t kBand = 48;
constexpr int64_t kKeyBlock = 240;  // so that a block's operands stay in the cache
// Backward takes this many keys at a time, which bounds the memory for their operands and sums.
constexpr int64_t kKeySegment = 8 * kKeyBlock;

/// Allocates a tensor of the same shape, in which a token's heads are adjacent.
at::Tensor empty_by_token(const at::Tensor& like) {
  return at::empty({like.size(0), like.size(2), like.size(1), like.size(3)}, like.options())
      .transpose(1, 2);
}

float& element_of(const Matrix& column, int64_t row) {
  return *static_cast<float*>(column.from(row, 0).data);
}

/// The work on one head, on one thread.
class HeadPass {
 public:
  HeadPass(const Attention& call, const ScoreMasker& masker, const Attended& forward,
           const AttentionHead& head, int64_t index)
      : call_(call),
        masker_(masker),
        forward_(forward),
        head_(head),
        gemm_(gemm_kernels(call.queries.scalar_type() == at::kBFloat16)),
        size_(call.queries.size(3)),
        queries_(head.rows_of(call.queries)) {
    if (call.dropout > 0)
      twister_ = static_cast<const Twister*>(forward.twisters.const_data_ptr())[index];
  }

  /// Computes every `parts`-th band, from band `part` on.
  void forward(int64_t part, int64_t parts) {
    const Lanes transposed_keys =
        converted(head_.rows_of(call_.keys).transposed(), size_, head_.keys, 0);
    const Lanes values = converted(head_.rows_of(call_.values), head_.keys, size_, 1);
    const Matrix tops = head_.rows_of(forward_.tops);
    const Matrix totals = head_.rows_of(forward_.totals);
    for (int64_t first = part * kBand; first < head_.queries; first += parts * kBand) {
      begin_band(first, keys_of_band(first));
      const Lanes weights = scores_.blank(height_, keys_.end - keys_.begin);
      const Lanes queries = left_.left(gemm_, queries_.from(first, 0), height_, size_);
      multiply(height_, keys_.end - keys_.begin, size_, queries,
               transposed_keys.from(0, keys_.begin), weights, false);
      for (int64_t i = 0; i < height_; ++i) {
        const int64_t count = keys_.end - keys_.begin;
        const float scale =
            masker_.apply(head_, first + i, keys_, weights.row(i), slopes_.floats(count));
        const Normalizer found = rows_.exponentiate(weights.row(i), scale, count);
        element_of(tops, first + i) = found.top;
        element_of(totals, first + i) = found.total;
        if (call_.dropout > 0) rows_.multiply(weights.row(i), kept_.row(i), count);
      }
      const Lanes result = sums_.blank(height_, size_);
      for_each_block([&](Range block, int64_t real) {
        multiply(
            height_, size_, real,
            left_.left(gemm_, weights.from(0, block.begin - keys_.begin).matrix(), height_, real),
            from_key(values, block.begin), result, block.begin > keys_.begin);
      });
      for (int64_t i = 0; i < height_; ++i)
        rows_.scale_by(result.row(i), 1 / element_of(totals, first + i), size_);
      store(result, height_, head_.rows_of(forward_.result).from(first, 0));
    }
  }

  void backward(const Matrix& gradient, const Matrix& of_queries, const Matrix& of_keys,
                const Matrix& of_values) {
    std::vector<Range> seen;
    for (int64_t first = 0; first < head_.queries; first += kBand)
      seen.push_back(keys_of_band(first));
    // Dropout's masks can be drawn only in the order of the queries.
    const bool is_segmented = head_.keys > kKeySegment && call_.dropout == 0;
    const Lanes all_sums = is_segmented ? sums_.zeros(head_.queries, size_) : Lanes{};
    const int64_t length = is_segmented ? kKeySegment : head_.keys + kLanePadding;
    for (int64_t begin = 0; begin < head_.keys; begin += length) {
      const Segment segment = segment_of(begin, std::min(length, head_.keys - begin));
      for (int64_t first = 0; const Range& keys : seen) {
        const Range here{std::max(keys.begin, begin), std::min(keys.end, begin + length)};
        begin_band(std::exchange(first, first + kBand), here);
        if (here.begin >= here.end) continue;
        const Lanes sums = is_segmented ? all_sums.from(first_, 0) : sums_.blank(height_, size_);
        differentiate_band(segment, gradient.from(first_, 0), sums, is_segmented);
        if (!is_segmented) store(sums, height_, of_queries.from(first_, 0));
      }
      store(segment.key_sums, segment.count, of_keys.from(begin, 0));
      store(segment.value_sums, segment.count, of_values.from(begin, 0));
    }
    if (is_segmented) store(all_sums, head_.queries, of_queries);
  }

 private:
  /// The operands and the sums of some adjacent keys.
  struct Segment {
    int64_t begin;
    int64_t count;
    Lanes transposed_keys;
    Lanes transposed_values;
    Lanes keys;
    Lanes key_sums;
    Lanes value_sums;
  };

  Segment segment_of(int64_t begin, int64_t count) {
    const Matrix keys = head_.rows_of(call_.keys).from(begin, 0);
    const Matrix values = head_.rows_of(call_.values).from(begin, 0);
    return {begin,
            count,
            converted(keys.transposed(), size_, count, 0),
            converted(values.transposed(), size_, count, 1),
            converted(keys, count, size_, 2),
            by_key_[3].zeros(count, size_),
            by_key_[4].zeros(count, size_)};
  }

  /// With `adds`, it keeps what `query_sums` holds.
  void differentiate_band(const Segment& segment, const Matrix& given, const Lanes& query_sums,
                          bool adds) {
    const Lanes left_queries = band_[0].left(gemm_, queries_.from(first_, 0), height_, size_);
    const Lanes right_queries = band_[1].right(gemm_, queries_.from(first_, 0), height_, size_);
    const Lanes left_given = band_[2].left(gemm_, given, height_, size_);
    const Lanes right_given = band_[3].right(gemm_, given, height_, size_);
    const std::array<float, kBand> means = mean_gradients(given);
    for_each_block([&](Range block, int64_t real) {
      const int64_t count = block.end - block.begin;
      const int64_t key = block.begin - segment.begin;
      const Lanes weights = scores_.blank(2 * height_, kKeyBlock);
      const Lanes of_scores = weights.from(height_, 0);
      multiply(height_, count, size_, left_queries, segment.transposed_keys.from(0, key), weights,
               false);
      multiply(height_, count, size_, left_given, segment.transposed_values.from(0, key), of_scores,
               false);
      for (int64_t i = 0; i < height_; ++i)
        differentiate_row(i, block, means[i], weights.row(i), of_scores.row(i));
      multiply(real, size_, height_,
               left_.left(gemm_, weights.matrix().transposed(), real, height_), right_given,
               segment.value_sums.from(key, 0), true);
      multiply(real, size_, height_,
               left_.left(gemm_, of_scores.matrix().transposed(), real, height_), right_queries,
               segment.key_sums.from(key, 0), true);
      multiply(height_, size_, real, left_.left(gemm_, of_scores.matrix(), height_, real),
               from_key(segment.keys, key), query_sums, adds || block.begin > keys_.begin);
    });
  }

  Lanes converted(const Matrix& b, int64_t k, int64_t n, size_t buffer) {
    return by_key_[buffer].right(gemm_, b, k, n);
  }

  Lanes from_key(const Lanes& by_key, int64_t key) const {
    return by_key.from(key / gemm_.elements_per_lane, 0);
  }

  void multiply(int64_t m, int64_t n, int64_t k, const Lanes& a, const Lanes& b, const Lanes& c,
                bool adds) const {
    gemm_.multiply_lanes({m, n, LaneBuffer::lanes_of(gemm_, k), a.data, a.row_stride,
                          a.column_stride, b.data, b.row_stride, c.data, c.row_stride, adds});
  }

  void store(const Lanes& sums, int64_t rows, const Matrix& to) const {
    gemm_.store(sums.data, sums.row_stride, rows, size_, to);
  }

  Range keys_of_band(int64_t first) const {
    return masker_.keys_seen_by(head_, {first, std::min(first + kBand, head_.queries)});
  }

  void begin_band(int64_t first, Range keys) {
    first_ = first;
    height_ = std::min(kBand, head_.queries - first);
    keys_ = keys;
    if (call_.dropout == 0) return;
    kept_ = kept_memory_.blank(height_, keys_.end - keys_.begin);
    const int64_t real = std::min(keys_.end, head_.keys) - keys_.begin;
    for (int64_t i = 0; i < height_; ++i) {
      const int64_t start = (first + i) * head_.keys + keys_.begin;
      rows_.skip_draws(twister_, start - std::exchange(drawn_, start + real));
      rows_.fp32.bernoulli(twister_, 1 - call_.dropout, static_cast<float>(1 / (1 - call_.dropout)),
                           kept_.row(i), real);
      std::fill(kept_.row(i) + real, kept_.row(i) + keys_.end - keys_.begin, 0.0F);
    }
  }

  /// Calls work(block, real) for each block of the band's keys, of which `real` are not padding.
  template <class Work>
  void for_each_block(const Work& work) const {
    for (int64_t begin = keys_.begin; begin < keys_.end; begin += kKeyBlock) {
      const int64_t end = std::min(begin + kKeyBlock, keys_.end);
      work(Range{begin, end}, std::min(end, head_.keys) - begin);
    }
  }

  /// Returns, for each of the band's queries, the mean of its weights' gradient under the softmax.
  std::array<float, kBand> mean_gradients(const Matrix& given) const {
    const Matrix result = head_.rows_of(forward_.result).from(first_, 0);
    std::array<float, kBand> means{};
    with_row_kernels(forward_.result, [&]<class Element>(const auto& typed, Element) {
      for (int64_t i = 0; i < height_; ++i) {
        means[i] = typed.dot(static_cast<const Element*>(given.from(i, 0).data),
                             static_cast<const Element*>(result.from(i, 0).data), size_);
      }
    });
    return means;
  }

  /// Turns a query's products into its weights, and their gradient into that of the products.
  void differentiate_row(int64_t i, Range block, float mean, float* weights, float* gradient) {
    const int64_t count = block.end - block.begin;
    const int64_t query = first_ + i;
    float* const slopes = slopes_.floats(count);
    const float scale = masker_.apply(head_, query, block, weights, slopes);
    const float* kept = call_.dropout > 0 ? kept_.row(i) + block.begin - keys_.begin : nullptr;
    if (kept != nullptr) rows_.multiply(gradient, kept, count);
    const Normalizer normalizer{element_of(tops_, query),
                                totals_.data != nullptr ? element_of(totals_, query) : 1};
    rows_.softmax_gradient(
        {weights, gradient, scale, normalizer, mean, static_cast<float>(call_.scale)}, count);
    if (kept != nullptr) rows_.multiply(weights, kept, count);
    if (call_.cap > 0) rows_.multiply(gradient, slopes, count);
  }

  const Attention& call_;
  const ScoreMasker& masker_;
  const Attended& forward_;
  const AttentionHead& head_;
  const GemmKernels& gemm_;
  const RowKernels& rows_ = row_kernels();
  std::array<LaneBuffer, 5> by_key_;  // each has a row or a column for every key of a segment
  std::array<LaneBuffer, 4> band_;
  LaneBuffer left_;
  LaneBuffer scores_;
  LaneBuffer slopes_;
  LaneBuffer sums_;
  LaneBuffer kept_memory_;
  int64_t size_;
  Matrix queries_;
  Matrix tops_ = head_.rows_of(forward_.tops);
  Matrix totals_ = forward_.totals.defined() ? head_.rows_of(forward_.totals) : Matrix{};
  Twister twister_{};
  int64_t drawn_ = 0;
  // These describe the current band.
  int64_t first_ = 0;
  int64_t height_ = 0;
  Range keys_{};
  Lanes kept_{};  // dropout's factors
};

at::Tensor draw_twisters(const std::vector<AttentionHead>& heads) {
  at::Tensor twisters = at::empty({std::ssize(heads), sizeof(Twister)}, at::kByte);
  auto* next = static_cast<Twister*>(twisters.mutable_data_ptr());
  with_twister(at::detail::getDefaultCPUGenerator(), [&](Twister& twister) {
    for (const AttentionHead& head : heads) {
      *next++ = twister;
      row_kernels().skip_draws(twister, head.queries * head.keys);
    }
  });
  return twisters;
}

}  // namespace

Attended attend(const Attention& call, bool like_queries) {
  const std::vector<AttentionHead> heads = AttentionHead::all_of(call);
  const auto by_query = [&] {
    return at::empty({call.queries.size(0), call.queries.size(2), call.queries.size(1)}, at::kFloat)
        .transpose(1, 2);
  };
  Attended out{like_queries ? at::empty_like(call.queries) : empty_by_token(call.queries),
               by_query(), by_query(),
               call.dropout > 0 ? draw_twisters(heads) : at::empty({0}, at::kByte)};
  const ScoreMasker masker(call);
  // With few heads for each thread, several threads share a head.
  const int64_t threads = at::get_num_threads();
  const int64_t parts = std::min((call.queries.size(2) - 1) / kBand + 1,
                                 threads == 1 ? 1 : (5 * threads - 1) / std::ssize(heads) + 1);
  parallel_for(std::ssize(heads) * parts, [&](int64_t task) {
    HeadPass(call, masker, out, heads[task / parts], task / parts).forward(task % parts, parts);
  });
  return out;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_gradients(const Attention& call,
                                                                   const Attended& forward,
                                                                   const at::Tensor& gradient) {
  const std::vector<AttentionHead> heads = AttentionHead::all_of(call);
  const ScoreMasker masker(call);
  const int64_t sharers = call.queries.size(1) / call.keys.size(1);
  const at::Tensor of_queries = empty_by_token(call.queries);
  const std::array totals{empty_by_token(call.keys), empty_by_token(call.values)};
  // Each query head has sums of its own, so that their order does not depend on the threads.
  std::array parts = totals;
  for (at::Tensor& part : std::span(parts).first(sharers > 1 ? 2 : 0))
    part = at::empty({part.size(0), call.queries.size(1), part.size(2), part.size(3)}, at::kFloat);
  parallel_for(std::ssize(heads), [&](int64_t index) {
    const AttentionHead& head = heads[index];
    HeadPass(call, masker, forward, head, index)
        .backward(head.rows_of(gradient), head.rows_of(of_queries), head.rows_of(parts[0]),
                  head.rows_of(parts[1]));
  });
  for (size_t i = 0; sharers > 1 && i < parts.size(); ++i) {
    const at::Tensor shared = parts[i].unflatten(1, {-1, sharers});
    for (int64_t sharer = 1; sharer < sharers; ++sharer)
      shared.select(2, 0).add_(shared.select(2, sharer));
    totals[i].copy_(shared.select(2, 0));
  }
  return {of_queries, totals[0], totals[1]};
}

}  // namespace deepshard::kernels::cpu

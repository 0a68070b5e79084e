#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/examples.h>

namespace deepshard::data {

Examples::Examples(std::string name, const PreparedData& data, const Options& options)
    : name_(std::move(name)), tokens_(data.tokens()), labels_(data.labels()), options_(options) {
  const std::vector<int64_t>& offsets = data.offsets();
  const bool cuts = data.is_plain_text();
  for (size_t i = 1; i < offsets.size(); ++i) {
    if (!cuts && offsets[i] - offsets[i - 1] > options.length) {
      ++dropped_;
      continue;
    }
    const int64_t end = offsets[i] - 1;
    for (int64_t at = offsets[i - 1]; at < end; at += options.length)
      samples_.push_back({at, std::min(end, at + options.length)});
  }
  if (dropped_ > 0 && (!options.drops_long || samples_.empty())) refuse_long(data);
}

void Examples::refuse_long(const PreparedData& data) const {
  const std::string place = data.place_of_longest();
  fail(
      "{} of the {} examples in {} are longer than {} tokens, which is {}; the longest{} has {}. "
      "Cutting them "
      "could remove their answers, so {}",
      dropped_, data.offsets().size() - 1, name_, options_.length,
      options_.length < options_.positions ? "--seq-len" : "the model's limit",
      place.empty() ? "" : ", at " + place + ",", data.longest(),
      fmt::format("{}{}",
                  data.longest() <= options_.positions
                      ? fmt::format("pass --seq-len {}", data.longest())
                      : "shorten them",
                  samples_.empty() ? "" : ", or leave them out with --drop-long-examples"));
}

Batch Examples::read(std::span<const int64_t> samples) const {
  std::vector<int64_t> lengths;
  for (const int64_t sample : samples) lengths.push_back(length_of(sample));
  const int64_t rows = options_.packs ? 1 : std::ssize(samples);
  const int64_t width = options_.packs ? c10::sum_integers(lengths) : std::ranges::max(lengths);
  // Only its position marks padding, since its id may also be that of a real token.
  Batch batch{at::full({rows, width}, 0, at::kLong), at::full({rows, width}, kIgnored, at::kLong),
              at::tensor(lengths)};
  int64_t at = 0;
  for (const int64_t sample : samples) {
    read_one(samples_[sample], batch.inputs.mutable_data_ptr<int64_t>() + at,
             batch.targets.mutable_data_ptr<int64_t>() + at);
    at += options_.packs ? length_of(sample) : width;
  }
  return batch;
}

void Examples::read_one(Range sample, int64_t* inputs, int64_t* targets) const {
  const std::span ids(inputs, sample.size());
  const std::span labels(targets, sample.size());
  tokens_.read(sample.begin, ids);
  labels_.read(sample.begin + 1, labels);
  const auto is_known = [&](int64_t token) { return token >= 0 && token < options_.vocabulary; };
  const auto is_ignored = [](int64_t label) { return label == kIgnored; };
  if (!std::ranges::all_of(ids, is_known) || !std::ranges::all_of(labels, [&](int64_t label) {
        return is_known(label) || is_ignored(label);
      }))
    fail(
        "{}: the example at token {} has an id beyond the model's {} tokens; prepare the data for "
        "this model",
        name_, sample.begin, options_.vocabulary);
  if (std::ranges::all_of(labels, is_ignored))
    fail("{}: the example at token {} has no label to train on; remove it", name_, sample.begin);
}

}  // namespace deepshard::data

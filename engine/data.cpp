#include <deepshard/config_schemas/fail.h>
#include <deepshard/engine/data.h>
#include <deepshard/engine/sample_order.h>
#include <torch/serialize/archive.h>

namespace deepshard {

RankSampler::RankSampler(size_t samples, const Engine& engine, const DataOptions& options)
    : samples_(static_cast<int64_t>(samples)),
      batch_(engine.config().batch),
      rank_(engine.mesh().data().rank()),
      ranks_(engine.mesh().data().size()),
      options_(options),
      position_(options.start) {
  epoch_length();
  if (position_ < 0 || position_ % batch_.global != 0) {
    fail("DataOptions::start is {}, which is not a whole number of updates of {} samples",
         position_, batch_.global);
  }
}

int64_t RankSampler::epoch_length() const {
  if (samples_ < batch_.global) {
    fail(
        "the dataset's size() is {}, but one update needs {} samples; use more data, or lower "
        "train_batch_size",
        samples_, batch_.global);
  }
  return samples_ - samples_ % batch_.global;
}

void RankSampler::reset(std::optional<size_t> new_size) {
  const std::optional<int64_t> ended = std::exchange(epoch_, std::nullopt);
  if (new_size) samples_ = static_cast<int64_t>(*new_size);
  if (ended) position_ = (*ended + 1) * epoch_length();
}

std::optional<std::vector<size_t>> RankSampler::next(size_t batch_size) {
  if (std::cmp_not_equal(batch_size, batch_.micro))
    fail("the loader's batch size is {}, but the config's micro-batch is {}", batch_size,
         batch_.micro);
  const int64_t epoch = epoch_.emplace(epoch_.value_or(position_ / epoch_length()));
  const int64_t done = position_ - epoch * epoch_length();
  if (done >= epoch_length()) return std::nullopt;
  const engine::SampleOrder order(samples_,
                                  options_.shuffle ? std::optional(options_.seed) : std::nullopt);
  std::vector<size_t> indices(batch_size);
  int64_t at = epoch * samples_ + done + rank_ * batch_.micro;
  for (size_t& index : indices) index = order[at++];
  position_ += ranks_ * batch_.micro;
  return indices;
}

void RankSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("position", c10::IValue(position_));
}

void RankSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue position;
  archive.read("position", position);
  position_ = position.toInt();
  epoch_.reset();
}

}  // namespace deepshard

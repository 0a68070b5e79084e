#include <deepshard/common/fail.h>
#include <deepshard/data/data.h>
#include <deepshard/data/sample_order.h>
#include <torch/serialize/archive.h>

namespace deepshard {

RankSampler::RankSampler(size_t samples, const Engine& engine, const DataOptions& options)
    : samples_(static_cast<int64_t>(samples)),
      batch_(engine.config().batch),
      rank_(engine.mesh().data().rank()),
      ranks_(engine.mesh().data().size()),
      options_(options),
      position_(options.start) {
  options_.drop_last = options.drop_last.value_or(engine.config().drop_last);
  plan();
  if (position_ < 0 || position_ % round_size() != 0) {
    fail("DataOptions::start is {}, which is not a whole number of steps of {} samples", position_,
         batch_.global);
  }
}

/// Where possible, an epoch is a whole number of optimizer steps, so that a step's samples do not
/// depend on the number of ranks.
RankSampler::Epoch RankSampler::plan() const {
  const int64_t needed = options_.drop_last == true ? batch_.global : ranks_;
  if (samples_ < needed) {
    fail("the dataset's size() is {}, but {} needs {} samples; use more data, or {}", samples_,
         options_.drop_last == true ? "one step" : "a micro-batch on each rank", needed,
         options_.drop_last == true ? "lower train_batch_size" : "fewer ranks");
  }
  const int64_t step_rounds = batch_.accumulation;
  const int64_t full = samples_ / batch_.global * step_rounds;
  const int64_t rest = samples_ % batch_.global;
  if (rest == 0 || options_.drop_last == true) return {full, 0};
  if (batch_.micro == 1) return {samples_ / ranks_ - 1, 1};  // some ranks may get two
  // No micro-batch should be less than half full: BatchNorm, for one, needs two samples.
  if (full > 0 && 2 * rest < batch_.global) return {full - step_rounds, 2 * step_rounds};
  if (rest >= step_rounds * ranks_) return {full, step_rounds};
  return {0, std::min((samples_ + round_size() - 1) / round_size(), samples_ / ranks_)};
}

void RankSampler::reset(std::optional<size_t> new_size) {
  const std::optional<int64_t> ended = std::exchange(epoch_, std::nullopt);
  if (new_size) samples_ = static_cast<int64_t>(*new_size);
  if (ended) position_ = (*ended + 1) * plan().rounds() * round_size();
}

std::optional<std::vector<size_t>> RankSampler::next(size_t batch_size) {
  if (std::cmp_not_equal(batch_size, batch_.micro))
    fail("the loader's batch size is {}, but the config's micro-batch is {}", batch_size,
         batch_.micro);
  const Epoch shape = plan();
  const int64_t epoch = epoch_.emplace(epoch_.value_or(position_ / round_size() / shape.rounds()));
  const int64_t round = position_ / round_size() - epoch * shape.rounds();
  if (round >= shape.rounds()) return std::nullopt;

  // Returns the first sample of a micro-batch. `index` counts through all ranks and rounds.
  const auto start_of = [&](int64_t index) {
    const int64_t full = shape.full_rounds * ranks_;
    if (index <= full) return index * batch_.micro;
    const int64_t tail = samples_ - full * batch_.micro;
    return full * batch_.micro + (index - full) * tail / (shape.tail_rounds * ranks_);
  };
  const data::SampleOrder order(samples_,
                                options_.shuffle ? std::optional(options_.seed) : std::nullopt);
  std::vector<size_t> indices;
  const int64_t micro_batch = round * ranks_ + rank_;
  for (int64_t at = start_of(micro_batch); at < start_of(micro_batch + 1); ++at)
    indices.push_back(order[epoch * samples_ + at]);
  position_ += round_size();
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

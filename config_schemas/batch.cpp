#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/batch.h>
#include <fmt/ranges.h>

#include <set>

namespace deepshard::config {
namespace {

constexpr int64_t kLargestBatch = int64_t{1} << 40;

int64_t product(int64_t a, int64_t b) {
  if (a > kLargestBatch / b) fail("the batch sizes make more than 2^40 samples per step");
  return a * b;
}

}  // namespace

BatchSizes derive_batch_sizes(const GivenBatchSizes& given, int64_t ranks) {
  if (!given.global && !given.micro) {
    fail("no batch size is given; set train_batch_size or train_micro_batch_size_per_gpu");
  }
  BatchSizes sizes{0, given.micro.value_or(1), given.accumulation.value_or(1)};
  const int64_t known = product(product(sizes.micro, sizes.accumulation), ranks);
  sizes.global = product(given.global.value_or(known), 1);
  const std::string factors = fmt::format(
      "{}{}{} rank{}",
      given.micro ? fmt::format("train_micro_batch_size_per_gpu {} x ", sizes.micro) : "",
      given.accumulation ? fmt::format("gradient_accumulation_steps {} x ", sizes.accumulation)
                         : "",
      ranks, ranks == 1 ? "" : "s");
  if (given.micro && given.accumulation && sizes.global != known) {
    fail("is {}, but {} makes {}; remove one of the three keys to have it derived", sizes.global,
         factors, known);
  }
  if (sizes.global % known != 0) {
    fail("is {}, which {} does not divide; use a multiple of {}", sizes.global, factors, known);
  }
  (given.micro ? sizes.accumulation : sizes.micro) *= sizes.global / known;
  return sizes;
}

std::string describe_fitting_ranks(const GivenBatchSizes& given, int64_t group) {
  constexpr size_t kMostListed = 12;
  if (!given.global)
    return group == 1 ? "any number of ranks" : fmt::format("any multiple of {} ranks", group);
  const int64_t most = *given.global / given.micro.value_or(1) / given.accumulation.value_or(1);
  std::set<int64_t> counts{most};
  for (int64_t count = 1; !(given.micro && given.accumulation) && count * count <= most; ++count) {
    if (most % count == 0) counts.insert({count, most / count});
  }
  std::vector<double> listed;
  for (const int64_t count : counts) {
    if (listed.size() < kMostListed)
      listed.push_back(static_cast<double>(count) * static_cast<double>(group));
  }
  const std::string others = counts.size() > kMostListed ? ", ..." : "";
  return fmt::format("these numbers of ranks: {}{}", fmt::join(listed, ", "), others);
}

}  // namespace deepshard::config

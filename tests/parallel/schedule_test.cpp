#include <deepshard/parallel/pipeline/balance.h>
#include <deepshard/parallel/pipeline/schedule.h>
#include <deepshard/tests/support/expect.h>

#include <numeric>
#include <random>

namespace deepshard::testing {
namespace {

using pipeline::Action;
using pipeline::Order;

std::string passes_in(const std::vector<Action>& actions) {
  std::string text;
  for (const Action& action : actions) {
    if (action.peer < 0)
      text += fmt::format("{}{} ", action.op == Action::Op::forward ? 'F' : 'B', action.micro);
  }
  return text;
}

TEST(PipelineSchedule, HasThePublishedOrders) {
  const std::vector<pipeline::StagePair> links{{0, 1}, {1, 2}};
  const auto one = pipeline::make_schedule(Order::one_f_one_b, 3, 4, links);
  EXPECT_EQ(passes_in(one[0]), "F0 F1 F2 B0 F3 B1 B2 B3 ");
  EXPECT_EQ(passes_in(one[2]), "F0 B0 F1 B1 F2 B2 F3 B3 ");
  EXPECT_EQ(passes_in(pipeline::make_schedule(Order::gpipe, 3, 3, links)[1]), "F0 F1 F2 B2 B1 B0 ");
}

TEST(PipelineSchedule, NeverDeadlocksWhateverTheSkips) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 400; ++trial) {
    const int stages = 1 + static_cast<int>(random() % 9);
    const int count = 1 + static_cast<int>(random() % 14);
    const auto order = static_cast<Order>(trial % 4);
    std::vector<pipeline::StagePair> links;
    for (int to = 1; to < stages; ++to) {
      for (int from = 0; from < to; ++from) {
        if (from + 1 == to || random() % 3 == 0) links.push_back({from, to});
      }
    }
    const auto schedule = pipeline::make_schedule(order, stages, count, links);
    ASSERT_EQ(pipeline::validate_schedule(schedule, links), "") << trial;
    for (int stage = 0; stage < stages; ++stage) {
      int live = 0;
      int most = 0;
      for (const Action& action : schedule[stage]) {
        if (action.peer < 0)
          most = std::max(most, live += action.op == Action::Op::forward ? 1 : -1);
      }
      ASSERT_EQ(std::ranges::count(schedule[stage], Action::Op::forward, &Action::op), count);
      ASSERT_EQ(live, order == Order::forward_only ? count : 0);
      ASSERT_EQ(most, order == Order::one_f_one_b     ? std::min(stages - stage, count)
                      : order == Order::one_at_a_time ? 1
                                                      : count);
    }
  }
}

TEST(PipelineSchedule, TheCheckFindsDeadlocksAndEarlyReads) {
  using enum Action::Op;
  const std::vector<pipeline::StagePair> links{{0, 1}};
  // The textbook mistake: both stages send first.
  const pipeline::Schedule crossed{
      {{forward, 0}, {send, 0, 1}, {forward, 1}, {send, 1, 1}, {receive, 0, 1}},
      {{receive, 0, 0}, {forward, 0}, {backward, 0}, {send, 0, 0}, {receive, 1, 0}}};
  EXPECT_EQ(pipeline::validate_schedule(crossed, links),
            "stage 0's send of micro-batch 1 waits for ever");
  EXPECT_TRUE(contains(pipeline::validate_schedule(
                           {{{forward, 0}, {send, 0, 1}}, {{forward, 0}, {receive, 0, 0}}}, links),
                       "too early"));
}

/// Tries every split.
double lowest_largest(std::span<const double> costs, int stages) {
  if (stages == 1) return std::reduce(costs.begin(), costs.end());
  double best = INFINITY;
  for (size_t length = 1; length + stages - 1 <= costs.size(); ++length)
    best = std::min(best, std::max(lowest_largest(costs.first(length), 1),
                                   lowest_largest(costs.subspan(length), stages - 1)));
  return best;
}

TEST(PipelineBalance, MinimisesTheLargestStageAndLeavesNoneEmpty) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<double> costs(1 + random() % 10);
    for (double& cost : costs)
      cost =
          random() % 3 == 0 ? 0 : static_cast<double>(random() % (trial % 2 == 0 ? 4 : 1'000'000));
    const int stages = 1 + static_cast<int>(random() % costs.size());
    std::span<const double> rest = costs;
    double largest = 0;
    for (const int64_t length : pipeline::balance_by(costs, stages)) {
      ASSERT_GT(length, 0);
      largest = std::max(largest, lowest_largest(rest.first(length), 1));
      rest = rest.subspan(length);
    }
    ASSERT_TRUE(rest.empty());
    ASSERT_EQ(largest, lowest_largest(costs, stages));
  }
  EXPECT_EQ(pipeline::balance_by(std::array{9.0, 1.0, 1.0, 1.0, 1.0}, 3),
            (std::vector<int64_t>{1, 2, 2}));
  EXPECT_EQ(pipeline::balance_by(std::vector(4096, 1.0), 64), std::vector<int64_t>(64, 64));
}

}  // namespace
}  // namespace deepshard::testing

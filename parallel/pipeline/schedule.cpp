#include <deepshard/parallel/pipeline/schedule.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

namespace deepshard::pipeline {
namespace {

using Op = Action::Op;

std::vector<Action> passes_of(Order order, int later_stages, int64_t count) {
  const int64_t ahead = order == Order::one_f_one_b     ? std::min<int64_t>(later_stages, count)
                        : order == Order::one_at_a_time ? 0
                                                        : count;
  std::vector<Action> passes;
  for (int64_t micro = 0; micro < count; ++micro) {
    passes.push_back({Op::forward, micro});
    if (micro >= ahead) passes.push_back({Op::backward, micro - ahead});
  }
  for (int64_t i = 0; i < ahead && order != Order::forward_only; ++i)
    passes.push_back({Op::backward, order == Order::gpipe ? count - 1 - i : count - ahead + i});
  return passes;
}

/// Holds the time at which each pass would end, by stage, micro-batch and kind, if backward took
/// twice as long as forward.
using Ends = std::vector<std::vector<std::array<int64_t, 2>>>;

int64_t length_of(Op op) { return op == Op::forward ? 1 : 2; }

Ends simulate(const Schedule& passes, int64_t count) {
  const int stages = static_cast<int>(passes.size());
  Ends ends(stages, std::vector<std::array<int64_t, 2>>(count));
  std::vector<size_t> next(stages);
  std::vector<int64_t> now(stages);
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < stages; ++stage) {
      for (; next[stage] < passes[stage].size(); ++next[stage], moved = true) {
        const Action& pass = passes[stage][next[stage]];
        const auto kind = static_cast<size_t>(pass.op);
        const int source = stage + (pass.op == Op::forward ? -1 : 1);
        if (source >= 0 && source < stages) {
          if (ends[source][pass.micro][kind] == 0) break;
          now[stage] = std::max(now[stage], ends[source][pass.micro][kind]);
        }
        ends[stage][pass.micro][kind] = now[stage] += length_of(pass.op);
      }
    }
  }
  return ends;
}

std::string describe_action(int stage, const Action& action) {
  constexpr std::array kVerbs{"forward", "backward", "send", "receive"};
  return fmt::format("stage {}'s {} of micro-batch {}", stage,
                     kVerbs[static_cast<size_t>(action.op)], action.micro);
}

/// Steps through one stage's actions for `validate_schedule`.
class StageSimulator {
 public:
  StageSimulator(int stage, std::span<const Action> actions, std::span<const StagePair> links)
      : stage_(stage), actions_(actions), links_(links) {}

  const Action* next() const { return actions_.empty() ? nullptr : actions_.data(); }

  /// Returns whether all that the action needs has been done.
  bool advance() {
    const auto [op, micro, peer] = actions_.front();
    actions_ = actions_.subspan(1);
    bool ready = done_.insert({op, micro, peer}).second;
    const auto need = [&, &of = micro](Op earlier, int with = -1) {
      ready = ready && done_.contains({earlier, of, with});
    };
    if (op == Op::send) need(peer > stage_ ? Op::forward : Op::backward);
    if (op == Op::backward) need(Op::forward);
    for (const StagePair& link : links_) {
      if (op == Op::forward && link.to == stage_) need(Op::receive, link.from);
      if (op == Op::backward && link.from == stage_) need(Op::receive, link.to);
    }
    return ready;
  }

 private:
  int stage_;
  std::span<const Action> actions_;
  std::span<const StagePair> links_;
  std::set<std::tuple<Op, int64_t, int>> done_;
};

}  // namespace

Schedule make_schedule(Order order, int stages, int64_t micro_batches,
                       std::span<const StagePair> links) {
  Schedule schedule;
  for (int stage = 0; stage < stages; ++stage)
    schedule.push_back(passes_of(order, stages - 1 - stage, micro_batches));
  const Ends ends = simulate(schedule, micro_batches);

  // Actions are sorted by time. At equal times, transfers come first, ordered by their stages, and
  // then the pass that starts at that time.
  std::vector<std::vector<std::pair<std::array<int64_t, 3>, Action>>> timed(stages);
  for (int stage = 0; stage < stages; ++stage) {
    for (const Action& pass : schedule[stage]) {
      const int64_t end = ends[stage][pass.micro][static_cast<size_t>(pass.op)];
      timed[stage].push_back({{end - length_of(pass.op), stages, 0}, pass});
      for (const auto& [from, to] : links) {
        if (stage != (pass.op == Op::forward ? from : to)) continue;
        const int peer = from + to - stage;
        timed[stage].push_back({{end, stage, peer}, {Op::send, pass.micro, peer}});
        timed[peer].push_back({{end, stage, peer}, {Op::receive, pass.micro, stage}});
      }
    }
  }
  for (int stage = 0; stage < stages; ++stage) {
    std::ranges::sort(timed[stage], {}, [](const auto& entry) { return entry.first; });
    schedule[stage].clear();
    for (const auto& [time, action] : timed[stage]) schedule[stage].push_back(action);
  }
  return schedule;
}

std::string validate_schedule(const Schedule& schedule, std::span<const StagePair> links) {
  const int stages = static_cast<int>(schedule.size());
  std::vector<StageSimulator> simulators;
  simulators.reserve(stages);
  for (int stage = 0; stage < stages; ++stage)
    simulators.emplace_back(stage, schedule[stage], links);
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < stages; ++stage) {
      for (const Action* action = nullptr; (action = simulators[stage].next()) != nullptr;
           moved = true) {
        if (action->op == Op::receive) break;
        if (action->op == Op::send) {
          const Action* other = simulators.at(action->peer).next();
          if (other == nullptr || *other != Action{Op::receive, action->micro, stage}) break;
          simulators[action->peer].advance();
        }
        if (!simulators[stage].advance())
          return describe_action(stage, *action) + " comes too early, or twice";
      }
    }
  }
  for (int stage = 0; stage < stages; ++stage) {
    if (const Action* stuck = simulators[stage].next())
      return describe_action(stage, *stuck) + " waits for ever";
  }
  return "";
}

double ideal_bubble(int stages, int64_t micro_batches) {
  return (stages - 1) / static_cast<double>(micro_batches + stages - 1);
}

}  // namespace deepshard::pipeline

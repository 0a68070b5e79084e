#include <deepshard/comm/failure.h>
#include <deepshard/comm/watch.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <thread>

namespace deepshard::comm {
namespace {

using Letter = nlohmann::json;

constexpr Seconds kFirstProbe(0.5);
constexpr Seconds kLongWait(60);
constexpr Seconds kLongStop(2);
constexpr Seconds kLatestNews(0.5);
constexpr size_t kLongestReason = 2000;
constexpr const char* kSameCalls = "all ranks must make the same calls in the same order";

std::function<void(const std::string&)>& long_wait_listener() {
  static auto* const listener = new std::function<void(const std::string&)>;
  return *listener;
}

struct MismatchAdvice {
  std::mutex mutex;
  std::map<std::string, std::string> by_prefix;
};

MismatchAdvice& mismatch_advice() {
  static auto* const advice = new MismatchAdvice;
  return *advice;
}

/// For a text that says at which calls the ranks are.
std::string with_advice(const std::string& calls) {
  const std::scoped_lock lock(mismatch_advice().mutex);
  for (const auto& [prefix, advice] : mismatch_advice().by_prefix) {
    if (calls.find(" at " + prefix) != std::string::npos)
      return fmt::format("{}; {}. {}", calls, kSameCalls, advice);
  }
  return fmt::format("{}; {}", calls, kSameCalls);
}

/// Not JSON text, because names need not be UTF-8.
std::string seal(const Letter& letter) {
  std::string bytes;
  Letter::to_msgpack(letter, bytes);
  return bytes;
}

std::string ranks_are(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 8;
  if (ranks.size() == 1) return fmt::format("rank {} is", ranks.front());
  return fmt::format(
      "ranks {}{} are", fmt::join(std::span(ranks).first(std::min(ranks.size(), kMostNamed)), ", "),
      ranks.size() > kMostNamed ? fmt::format(" and {} more", ranks.size() - kMostNamed) : "");
}

std::string explain_silence(const Process& process) {
  if (process.health() == Process::Health::stopped) return "a signal has stopped it";
  return fmt::format(
      "{}it is frozen, or busy elsewhere (raise deepshard.timeout_seconds if that is expected)",
      process.place == Process::self().place ? "" : "the network no longer reaches its host, or ");
}

}  // namespace

void advise_on_mismatch(const std::string& prefix, const std::string& advice) {
  const std::scoped_lock lock(mismatch_advice().mutex);
  mismatch_advice().by_prefix[prefix] = advice;
}

void set_long_wait_listener(std::function<void(const std::string&)> listener) {
  long_wait_listener() = std::move(listener);
}

Board::Board(std::unique_ptr<RootLink> mail)
    : mail_(std::move(mail)), processes_(mail_->size(), Process::self()) {
  const Process self = processes_.front();
  const auto all = mail_->exchange({reinterpret_cast<const std::byte*>(&self), 0, sizeof self});
  for (int peer = 0; peer < mail_->size(); ++peer) {
    if (peer != rank()) std::memcpy(&processes_[peer], all[peer], sizeof self);
  }
}

void Board::read_letters() {
  last_read_ = std::chrono::steady_clock::now();
  while (const std::optional<std::string> bytes = mail_->collect()) {
    const Letter letter = Letter::from_msgpack(*bytes);
    const auto found = watches_.find(letter["group"]);
    if (found == watches_.end()) continue;
    Watch& watch = *found->second;
    if (letter.contains("verdict")) {
      const Watch::Verdict heard{letter["verdict"], letter["reporter"], letter["call"]};
      if (heard.last_good_call < watch.verdict_.last_good_call) watch.verdict_ = heard;
      continue;
    }
    std::vector<Watch::Hop> path;
    for (const Letter& hop : letter["path"])
      path.push_back({hop[0], hop[1], hop[2], hop[3], hop[4]});
    if (letter["probe"]) {
      watch.hear_probe(std::move(path));
    } else if (path.front().call == watch.ended_ + 1) {
      watch.trail_ = path.size() > watch.trail_.size() ? path : watch.trail_;
    }
  }
}

Watch::Watch(std::shared_ptr<Board> board, uint64_t id, std::vector<int> members, Seconds timeout)
    : board_(std::move(board)), id_(id), members_(std::move(members)), timeout_(timeout) {
  const std::scoped_lock lock(board_->mutex_);
  board_->watches_[id_] = this;
}

Watch::~Watch() {
  const std::scoped_lock lock(board_->mutex_);
  board_->watches_.erase(id_);
}

Watch::Blocked::Blocked(Watch* watch) : watch_(watch) {
  if (watch_ == nullptr) return;
  const std::scoped_lock lock(watch_->board_->mutex_);
  watch_->blocked_ = std::this_thread::get_id();
}

Watch::Blocked::~Blocked() {
  if (watch_ == nullptr) return;
  const std::scoped_lock lock(watch_->board_->mutex_);
  watch_->blocked_ = {};
}

void Watch::issue() {
  const std::scoped_lock lock(board_->mutex_);
  ++issued_;
  issuer_ = std::this_thread::get_id();
  // A rank that is always the last never waits, and its letters would pile up.
  if (std::chrono::steady_clock::now() - board_->last_read_ > std::chrono::seconds(1))
    board_->read_letters();
}

void Watch::begin(const std::string& operation) {
  const std::scoped_lock lock(board_->mutex_);
  throw_if_failed();
  operation_ = operation;
  next_probe_ = std::min(kFirstProbe, timeout_ / 4);
  trail_.clear();
  seen_dead_ = announced_ = false;
}

void Watch::end() {
  const std::scoped_lock lock(board_->mutex_);
  ++ended_;
  awaited_ = -1;
}

void Watch::judge(const Delay& delay) {
  const std::scoped_lock lock(board_->mutex_);
  if (std::exchange(awaited_, members_[delay.peer]) != members_[delay.peer]) trail_.clear();
  if (may_use_mail()) board_->read_letters();
  throw_if_failed();
  if (blocked_ != std::thread::id() && delay.waited >= next_probe_ && may_use_mail()) {
    send(awaited_, id_, {hop()}, true);
    trail_.clear();
    next_probe_ = delay.waited + std::min({delay.waited, timeout_ / 4, kLongWait / 4});
    if (next_probe_ > timeout_ * 0.8) next_probe_ = Seconds::max();  // its answers need time
  }

  using enum Process::Health;
  const std::vector<Hop> path = trail_.empty() || delay.left ? std::vector{hop()} : trail_;
  const int missing = path.back().awaited;
  const auto health = delay.waited < Seconds(0.1) ? unknown : board_->processes_[missing].health();
  // It may have done its part just before it ended, so the link looks once more.
  const bool has_died = std::exchange(seen_dead_, health == dead) && health == dead;
  const int reporter = first_rank_besides(missing);
  std::string cause;
  if (delay.left) {
    cause = "has left the group; it failed, or ran out of batches first";
  } else if (has_died) {
    cause = "has died; if it printed no error, it was killed, as happens when memory runs out";
  } else if (delay.overdue) {
    cause = fmt::format("did not take part within {:g} s; {}", timeout_.count(),
                        explain_silence(board_->processes_[missing]));
  }
  if (!cause.empty()) {
    conclude(
        {fmt::format("rank {} {}. Meanwhile {}", missing, cause, tell(path)), reporter, ended_});
    throw_verdict();
  }
  if (delay.waited > (health == stopped ? kLongStop : kLongWait) && reporter == board_->rank() &&
      long_wait_listener() && !std::exchange(announced_, true)) {
    long_wait_listener()(
        fmt::format("rank {} {}, and the job will end if it is missing for {:g} s: {}", missing,
                    health == stopped ? "has been stopped by a signal" : "is late",
                    timeout_.count(), tell(path)));
  }
}

void Watch::listen() {
  const std::scoped_lock lock(board_->mutex_);
  if (may_use_mail()) board_->read_letters();
  throw_if_failed();
}

void Watch::hear_probe(std::vector<Hop> path) {
  if (issued_ >= path.back().call) return;
  const auto stuck = std::ranges::find_if(board_->watches_, [&](const auto& entry) {
    return entry.second->blocked_ == issuer_ && entry.second->awaited_ >= 0;
  });
  if (stuck == board_->watches_.end()) return;
  Watch& waiting = *stuck->second;
  const Hop own = waiting.hop();
  const auto first = std::ranges::find_if(path, [&](const Hop& seen) {
    return seen.rank == own.rank && seen.group == own.group && seen.call == own.call;
  });
  if (first == path.end()) {
    path.push_back(own);
    send(own.awaited, own.group, path, true);
    send(path.front().rank, path.front().group, path, false);
    return;
  }
  path.erase(path.begin(), first);
  std::ranges::rotate(path, std::ranges::min_element(path, {}, &Hop::rank));
  waiting.conclude({with_advice("the ranks wait for each other: " + tell(path)), path.front().rank,
                    waiting.ended_});
}

void Watch::refuse_mismatch(const std::vector<std::string>& operations) {
  constexpr size_t kMostKinds = 4;
  const std::scoped_lock lock(board_->mutex_);
  std::vector<std::string> seen;
  std::vector<std::string> clauses;
  for (const std::string& operation : operations) {
    if (std::ranges::count(seen, operation) > 0 || seen.size() == kMostKinds) continue;
    seen.push_back(operation);
    std::vector<int> ranks;
    for (size_t i = 0; i < operations.size(); ++i) {
      if (operations[i] == operation) ranks.push_back(members_[i]);
    }
    clauses.push_back(fmt::format("{} at {}", ranks_are(ranks), operation));
  }
  conclude({with_advice(fmt::format("the ranks differ in call {} of their group: {}", ended_ + 1,
                                    fmt::join(clauses, ", but "))),
            members_.front(), ended_});
  throw_verdict();
}

void Watch::await_explanation() {
  const auto deadline = std::chrono::steady_clock::now() + kLatestNews;
  while (std::chrono::steady_clock::now() < deadline) {
    listen();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Watch::fail_with(const std::string& cause) {
  const std::scoped_lock lock(board_->mutex_);
  conclude({fmt::format("rank {} failed at {}: {}", board_->rank(), operation_, cause),
            board_->rank(), ended_});
  throw_verdict();
}

void Watch::abandon(const std::string& reason) {
  const std::scoped_lock lock(board_->mutex_);
  blocked_ = std::this_thread::get_id();  // the caller's own thread may always use the mail
  conclude({reason, -1, issued_});
  blocked_ = {};
}

/// The program's own MPI calls must not overlap with those of a group's thread.
bool Watch::may_use_mail() const {
  return board_->is_free_threaded() || blocked_ == std::this_thread::get_id() ||
         (blocked_ != std::thread::id() && board_->mail_->allows_threads());
}

void Watch::send(int rank, uint64_t group, const std::vector<Hop>& path, bool is_probe) const {
  Letter letter{{"group", group}, {"probe", is_probe}};
  for (const Hop& h : path)
    letter["path"].push_back({h.rank, h.group, h.call, h.operation, h.awaited});
  board_->mail_->post(rank, seal(letter));
}

void Watch::conclude(const Verdict& verdict) {
  if (verdict_.last_good_call <= verdict.last_good_call) return;
  verdict_ = verdict;
  if (!may_use_mail()) return;
  const std::string letter = seal({{"group", id_},
                                   {"verdict", verdict.message.substr(0, kLongestReason)},
                                   {"reporter", verdict.reporter},
                                   {"call", verdict.last_good_call}});
  for (const int member : members_) {
    if (member != board_->rank()) board_->mail_->post(member, letter);
  }
}

void Watch::throw_if_failed() const {
  if (verdict_.last_good_call <= ended_) throw_verdict();
}

void Watch::throw_verdict() const {
  throw GroupError(verdict_.message, verdict_.reporter != board_->rank());
}

int Watch::first_rank_besides(int missing) const {
  return members_[members_[0] == missing ? 1 : 0];
}

std::string Watch::tell(const std::vector<Hop>& path) {
  std::vector<std::string> clauses;
  clauses.reserve(path.size());
  for (const Hop& h : path) {
    clauses.push_back(fmt::format("rank {} waits for rank {} at {}, call {} of their group", h.rank,
                                  h.awaited, h.operation, h.call));
  }
  return fmt::format("{}", fmt::join(clauses, "; "));
}

}  // namespace deepshard::comm

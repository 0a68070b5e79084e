// A stand-in for NCCL, with the rules of its user guide and its source. A breach is a fault of the
// test.
//
// - A call only starts work. The stream has it once get_async_error has reported success, and until
//   then the communicator takes no other call but abort.
// - One thread is inside at a time, and a group stays on one thread.
// - All ranks make the same calls with the same sizes. A send meets a receive, so calls that wait
//   for each other need a group. NCCL itself notices no breach of this: the work never ends.
// - One communicator's work runs in the order of its calls. Streams and events must put that of
//   different communicators in one order, unless NCCL_LAUNCH_ORDER_IMPLICIT is on.
// - Sums go round a ring, and are rounded to the elements' type at every hop.
// - Buffers are device memory. An all-gather or a reduce-scatter is in place only at offset
//   rank x count.
// - No two ranks share a GPU, unless NCCL_HOSTID puts them on different hosts.
// - After an error only abort will do. Otherwise finalize comes first, and then destroy, which
//   blocks until the other ranks have let go too. After either the handle is gone.
//
// Unlike NCCL's, its every launch waits for the other ranks' launches, and not only the first.
#include <ATen/ops/from_blob.h>
#include <deepshard/tests/sim/backend.h>
#include <deepshard/tests/sim/wires.h>
#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <list>
#include <set>
#include <thread>

namespace deepshard::testing::sim {
namespace {

using Result = device::Nccl::Result;
constexpr auto kInvalidUsage =
    static_cast<Result>(5);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)

std::atomic<int> next_mishap = -1;
std::atomic<bool> launch_order_is_implicit = true;

Result breach(const std::string& rule) {
  Timeline::instance().report("NCCL: " + rule);
  return kInvalidUsage;
}

/// What one call moves between this rank and one peer, which may be this rank itself.
struct Move {
  std::string what;
  int peer;
  std::span<const std::byte> leaving;
  std::span<std::byte> coming;
  int sum = -1;  ///< if it is one's index, what comes is a term of that sum
};

/// A sum that follows a launch's moves. They bring one term from each rank.
struct RingSum {
  std::span<std::byte> out;
  device::Nccl::Type type;
  int last_rank;  ///< the ring ends here
  std::vector<std::string> terms{};

  void run() const {
    using enum device::Nccl::Type;
    const std::map<device::Nccl::Type, at::ScalarType> types{
        {int32, at::kInt},  {int64, at::kLong},  {fp16, at::kHalf},
        {fp32, at::kFloat}, {fp64, at::kDouble}, {bf16, at::kBFloat16}};
    const auto as_tensor = [&](const void* data) {
      return at::from_blob(const_cast<void*>(data), {std::ssize(out)}, at::kByte)
          .view(types.at(type));
    };
    const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                                 c10::default_excluded_set);
    const at::Tensor sum = as_tensor(out.data());
    for (size_t hop = 1; hop <= terms.size(); ++hop) {
      const at::Tensor term = as_tensor(terms[(last_rank + hop) % terms.size()].data());
      hop == 1 ? sum.copy_(term) : sum.add_(term);
    }
  }
};

size_t bytes_of(device::Nccl::Type type) {
  using enum device::Nccl::Type;
  return type == fp16 || type == bf16 ? 2 : type == fp32 || type == int32 ? 4 : 8;
}

class Clique {
 public:
  Clique(const std::string& name, int own, int count)
      : rank(own), size(count), wires_(name, own, count) {
    const char* const host = std::getenv("NCCL_HOSTID");
    greet(gpu_identity() + (host != nullptr ? host : ""),
          [this](const std::set<std::string>& cards) {
            return std::ssize(cards) == size ? Result::success : breach("two ranks share a GPU");
          });
  }

  Result poll() {
    if (state != Result::in_progress || --polls_to_wait_ > 0) return state;
    if (start_) std::exchange(start_, nullptr)();
    const Wires::Progress progress = wires_.advance();
    if (progress == Wires::Progress::broken) state = Result::remote_error;
    if (progress == Wires::Progress::done) state = end_();
    return state == Result::success && std::exchange(fails_later_, false)
               ? std::exchange(state, Result::remote_error)
               : state;
  }

  void launch(std::vector<Move> moves, std::vector<RingSum> sums, int stream) {
    sums_ = std::move(sums);
    moves_ = std::move(moves);
    stream_ = stream;
    begin([this] { start_moves(); }, [this] { return end_moves(); });
  }

  void finalize() {
    finalized = true;
    begin({}, [] { return Result::success; });
  }

  /// Real NCCL has no deadline here.
  void await_the_others() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    greet("destroy", [](const std::set<std::string>&) { return Result::success; });
    while (poll() == Result::in_progress) {
      if (std::chrono::steady_clock::now() > deadline)
        state = breach("destroy blocks, because another rank is still using the communicator");
    }
  }

  const int rank;
  const int size;
  Result state = Result::success;
  bool finalized = false;
  bool stalls = false;

 private:
  void begin(std::function<void()> start, std::function<Result()> end) {
    start_ = std::move(start);
    end_ = std::move(end);
    state = Result::in_progress;
    polls_to_wait_ = 2;
  }

  void greet(const std::string& word,
             std::function<Result(const std::set<std::string>&)> decide_step) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) wires_.post(peer, word);
    }
    begin({}, [this, word, decide_step = std::move(decide_step)] {
      std::set words{word};
      for (int peer = 0; peer < size; ++peer) {
        if (peer != rank) words.insert(wires_.take(peer));
      }
      return decide_step(words);
    });
  }

  /// A line for all that leaves for the peer, and one for all that should come. `flipped`, they are
  /// what the peer must say.
  std::string heading(int peer, bool flipped) const {
    std::array<std::string, 2> lines;
    for (const Move& move : moves_) {
      if (move.peer != peer) continue;
      if (move.what != "receive") lines[0] += fmt::format("{} {};", move.what, move.leaving.size());
      if (move.what != "send")
        lines[1] +=
            fmt::format("{} {};", move.what == "receive" ? "send" : move.what, move.coming.size());
    }
    return fmt::format("{}\n{}\n", lines[flipped ? 1 : 0], lines[flipped ? 0 : 1]);
  }

  void start_moves() {
    Timeline& timeline = Timeline::instance();
    const int outer = std::exchange(Timeline::current_stream(), stream_);
    // Every launch writes this, so two that nothing orders are a race.
    static const auto* const gpu = static_cast<std::byte*>(timeline.allocate(1, false));
    std::vector<Access> accesses;
    if (!launch_order_is_implicit) accesses.push_back({gpu, gpu + 1, true});
    for (const Move& move : moves_) {
      accesses.push_back({move.leaving.data(), move.leaving.data() + move.leaving.size(), false});
      accesses.push_back({move.coming.data(), move.coming.data() + move.coming.size(), true});
    }
    for (const Access& access : accesses) {
      if (timeline.is_pinned(access.begin)) breach("a buffer is in host memory");
    }
    if (launch_order_is_implicit && last_launch_) timeline.wait(stream_, *last_launch_);
    timeline.issue("NCCL " + moves_.front().what, accesses);
    last_launch_ = timeline.record(stream_);
    const int mishap = next_mishap.exchange(-1);
    if (mishap >= 0) hang();
    fails_later_ = mishap == static_cast<int>(Mishap::network_error);
    Timeline::current_stream() = outer;

    letters_.clear();
    if (mishap == static_cast<int>(Mishap::missing_peer)) return;
    for (const Move& move : moves_) {
      std::string& letter =
          letters_.try_emplace(move.peer, heading(move.peer, false)).first->second;
      letter.append(reinterpret_cast<const char*>(move.leaving.data()), move.leaving.size());
    }
    for (const auto& [peer, letter] : letters_) {
      if (peer != rank) wires_.post(peer, letter);
    }
  }

  Result end_moves() {
    for (const auto& [peer, own] : std::exchange(letters_, {})) {
      const std::string letter = peer == rank ? own : wires_.take(peer);
      const std::string expected = heading(peer, true);
      if (!letter.starts_with(expected)) {
        breach(fmt::format("rank {}'s calls do not match rank {}'s", rank, peer));
        hang();
        break;
      }
      size_t at = expected.size();
      for (const Move& move : moves_) {
        if (move.peer != peer || move.coming.empty()) continue;
        if (move.sum >= 0) {
          sums_[move.sum].terms.push_back(letter.substr(at, move.coming.size()));
        } else {
          std::memcpy(move.coming.data(), &letter[at], move.coming.size());
        }
        at += move.coming.size();
      }
    }
    for (const RingSum& sum : sums_) {
      if (!sum.out.empty()) sum.run();
    }
    for (const Move& move : moves_) {
      if (stalls) std::ranges::fill(move.coming, std::byte{0xFF});
    }
    return Result::success;
  }

  void hang() {
    if (!std::exchange(stalls, true)) Timeline::instance().stall(stream_);
  }

  Wires wires_;
  std::function<void()> start_;
  std::function<Result()> end_;
  int polls_to_wait_ = 0;
  bool fails_later_ = false;
  std::vector<Move> moves_;
  std::vector<RingSum> sums_;
  int stream_ = 0;
  std::optional<Event> last_launch_;
  std::map<int, std::string> letters_;
};

class NcclDouble final : public device::Nccl {
 public:
  bool orders_launches() const override { return launch_order_is_implicit; }

  Result get_unique_id(Id& id) override {
    const Inside inside;
    id = {};
    fmt::format("deepshard-{}-{}", getpid(), ++ids_)
        .copy(reinterpret_cast<char*>(id.data()), id.size() - 1);
    return Result::success;
  }

  Result init_rank(Comm& comm, int ranks, const Id& id, int rank) override {
    const Inside inside;
    comm = &cliques_.emplace_back(reinterpret_cast<const char*>(id.data()), rank, ranks);
    return Result::in_progress;
  }

  Result get_async_error(Comm comm, Result& state) override {
    const Inside inside;
    Clique* clique = find(comm);
    if (clique == nullptr) return kInvalidUsage;
    state = clique->poll();
    return Result::success;
  }

  Result finalize(Comm comm) override {
    const Inside inside;
    Clique* clique = find_ready(comm);
    if (clique == nullptr) return kInvalidUsage;
    clique->finalize();
    return Result::in_progress;
  }

  Result destroy(Comm comm) override {
    const Inside inside;
    Clique* clique = find(comm);
    if (clique != nullptr && (!clique->finalized || clique->state != Result::success)) {
      breach("destroy may block, because finalize has not succeeded");
    } else if (clique != nullptr) {
      clique->await_the_others();
    }
    return remove(clique);
  }

  Result abort(Comm comm) override {
    const Inside inside;
    const Clique* clique = find(comm);
    if (clique != nullptr && clique->stalls) Timeline::instance().resume();
    return remove(clique);
  }

  std::string describe(Result result) override {
    return result == Result::remote_error ? "a remote process has exited, or the network has failed"
                                          : "invalid usage";
  }

  Result group_start() override {
    const Inside inside;
    if (depth_++ == 0) grouper_ = std::this_thread::get_id();
    return Result::success;
  }

  Result group_end() override {
    const Inside inside;
    if (depth_ == 0 || grouper_ != std::this_thread::get_id())
      return breach("a group ends on a thread that has not started it");
    return --depth_ == 0 ? flush() : Result::success;
  }

  Result send(const void* data, size_t bytes, int peer, Comm comm, c10::Stream stream) override {
    return add(comm, stream, [&](const Clique&) {
      moves_.push_back({"send", peer, {static_cast<const std::byte*>(data), bytes}, {}});
    });
  }

  Result receive(void* data, size_t bytes, int peer, Comm comm, c10::Stream stream) override {
    return add(comm, stream, [&](const Clique&) {
      moves_.push_back({"receive", peer, {}, {static_cast<std::byte*>(data), bytes}});
    });
  }

  Result all_gather(const void* own, void* all, size_t bytes, Comm comm,
                    c10::Stream stream) override {
    const auto* from = static_cast<const std::byte*>(own);
    auto* to = static_cast<std::byte*>(all);
    return add(comm, stream, [&](const Clique& clique) {
      if (from + bytes > to && from < to + clique.size * bytes && from != to + clique.rank * bytes)
        breach("an all-gather's buffers overlap, but not at offset rank x count");
      for (int peer = 0; peer < clique.size; ++peer)
        moves_.push_back({"all-gather", peer, {from, bytes}, {to + peer * bytes, bytes}});
    });
  }

  Result reduce_scatter(const void* input, void* output, size_t count, Type type, Comm comm,
                        c10::Stream stream) override {
    const auto* from = static_cast<const std::byte*>(input);
    auto* to = static_cast<std::byte*>(output);
    const size_t bytes = count * bytes_of(type);
    return add(comm, stream, [&](const Clique& clique) {
      if (to + bytes > from && to < from + clique.size * bytes && to != from + clique.rank * bytes)
        breach("a reduce-scatter's buffers overlap, but not at offset rank x count");
      add_sum("reduce-scatter", clique, {{to, bytes}, type, clique.rank}, from, bytes);
    });
  }

  Result all_reduce(void* data, size_t count, Type type, Comm comm, c10::Stream stream) override {
    auto* values = static_cast<std::byte*>(data);
    return add(comm, stream, [&](const Clique& clique) {
      for (int chunk = 0; chunk < clique.size; ++chunk) {
        std::byte* const begin = values + count * chunk / clique.size * bytes_of(type);
        std::byte* const end = values + count * (chunk + 1) / clique.size * bytes_of(type);
        add_sum("all-reduce", clique, {{begin, end}, type, chunk}, begin, 0);
      }
    });
  }

  Result broadcast(void* data, size_t bytes, int root, Comm comm, c10::Stream stream) override {
    auto* values = static_cast<std::byte*>(data);
    return add(comm, stream, [&](const Clique& clique) {
      for (int peer = 0; peer < clique.size; ++peer) {
        if (peer == clique.rank) continue;
        moves_.push_back({fmt::format("broadcast of {} from {}", bytes, root),
                          peer,
                          {values, clique.rank == root ? bytes : 0},
                          {values, peer == root ? bytes : 0}});
      }
    });
  }

 private:
  struct Inside {
    Inside() {
      if (threads++ > 0) breach("two threads are inside at once");
    }
    ~Inside() { --threads; }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;

    inline static std::atomic<int> threads = 0;
  };

  Clique* find(Comm comm) {
    for (Clique& clique : cliques_) {
      if (&clique == comm) return &clique;
    }
    breach("the communicator is gone");
    return nullptr;
  }

  Clique* find_ready(Comm comm) {
    Clique* clique = find(comm);
    if (clique == nullptr) return nullptr;
    if (clique->state == Result::in_progress || clique->finalized) {
      breach("a call came while the communicator was in progress, or finalized");
      return nullptr;
    }
    return clique->state == Result::success ? clique : nullptr;
  }

  Result remove(const Clique* gone) {
    return cliques_.remove_if([&](const Clique& clique) { return &clique == gone; }) > 0
               ? Result::success
               : kInvalidUsage;
  }

  Result add(Comm comm, c10::Stream stream, const std::function<void(const Clique&)>& list_moves) {
    const Inside inside;
    Clique* clique = find_ready(comm);
    if (clique == nullptr) return kInvalidUsage;
    if (depth_ > 0 && grouper_ != std::this_thread::get_id())
      return breach("a call came during another thread's group");
    grouped_ = clique;
    stream_ = static_cast<int>(stream.id());
    list_moves(*clique);
    return depth_ == 0 ? flush() : Result::success;
  }

  /// Peer p gets its term from `input` + p x `stride`.
  void add_sum(const std::string& what, const Clique& clique, const RingSum& sum,
               const std::byte* input, size_t stride) {
    for (int peer = 0; peer < clique.size; ++peer) {
      moves_.push_back({fmt::format("{} in type {}", what, static_cast<int>(sum.type)),
                        peer,
                        {input + peer * stride, sum.out.size()},
                        sum.out,
                        static_cast<int>(sums_.size())});
    }
    sums_.push_back(sum);
  }

  Result flush() {
    if (grouped_ == nullptr) return Result::success;
    std::exchange(grouped_, nullptr)
        ->launch(std::exchange(moves_, {}), std::exchange(sums_, {}), stream_);
    return Result::in_progress;
  }

  std::list<Clique> cliques_;
  int ids_ = 0;
  int depth_ = 0;
  std::thread::id grouper_;
  Clique* grouped_ = nullptr;
  int stream_ = 0;
  std::vector<Move> moves_;
  std::vector<RingSum> sums_;
};

}  // namespace

device::Nccl& nccl_double() {
  static auto* const nccl = new NcclDouble;
  return *nccl;
}

void set_implicit_launch_order(bool on) { launch_order_is_implicit = on; }

void arrange(Mishap mishap) { next_mishap = static_cast<int>(mishap); }

}  // namespace deepshard::testing::sim

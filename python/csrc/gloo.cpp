#include <ATen/Functions.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/worker.h>
#include <deepshard/python/csrc/gloo.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <future>
#include <list>

namespace deepshard::python {
namespace {

using comm::P2POp;
using comm::Seconds;

/// One group's keys in the store. The process that serves the store may end before this one. From
/// then on there are no messages, and Gloo's broken connections show who has left.
class Mailbox {
 public:
  Mailbox(c10::intrusive_ptr<c10d::Store> store, std::string prefix)
      : store_(std::move(store)), prefix_(std::move(prefix)) {}

  Mailbox child(const std::string& name) const { return {store_, key(name)}; }
  const std::string& prefix() const { return prefix_; }

  void announce_leaving(int rank) const {
    attempt([&] { store_->set(key(fmt::format("left/{}", rank)), "1"); });
  }

  bool has_left(int rank) const {
    bool left = false;
    attempt([&] { left = store_->check({key(fmt::format("left/{}", rank))}); });
    return left;
  }

  void post(int rank, const std::string& message) const {
    attempt([&] {
      const int64_t number = store_->add(key(fmt::format("count/{}", rank)), 1);
      store_->set(key(fmt::format("message/{}/{}", rank, number)), message);
    });
  }

  std::optional<std::string> collect(int rank) {
    std::optional<std::string> message;
    attempt([&] {
      const std::string next = key(fmt::format("message/{}/{}", rank, collected_ + 1));
      if (!store_->check({next})) return;
      message = store_->get_to_str(next);
      ++collected_;
    });
    return message;
  }

 private:
  std::string key(const std::string& name) const { return prefix_ + "/" + name; }

  template <class Request>
  static void attempt(const Request& request) {
    try {
      if (!is_store_lost) request();
    } catch (const std::exception&) {
      is_store_lost = true;
    }
  }

  static inline std::atomic<bool> is_store_lost = false;
  c10::intrusive_ptr<c10d::Store> store_;
  std::string prefix_;
  int64_t collected_ = 0;
};

/// Gloo resets a connection that it closes, which may lose the last message on it. So a group is
/// closed only after all its ranks have left.
class RetiredBackends {
 public:
  static void add(c10::intrusive_ptr<c10d::Backend> backend, const Mailbox& mailbox, int size) {
    static auto* const retired = new RetiredBackends;  // channels may outlive static objects
    const std::scoped_lock lock(retired->mutex_);
    retired->entries_.remove_if([](Entry& entry) {
      while (entry.staying > 0 && entry.mailbox.has_left(entry.staying - 1)) --entry.staying;
      return entry.staying == 0;
    });
    retired->entries_.push_back({std::move(backend), mailbox, size});
  }

 private:
  struct Entry {
    c10::intrusive_ptr<c10d::Backend> backend;
    Mailbox mailbox;
    int staying;  // the ranks from this one on have left
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
};

class GlooChannel final : public comm::Bootstrap {
 public:
  GlooChannel(Mailbox mailbox, GlooRendezvous::MakeBackend make_backend, int rank, int size,
              Seconds timeout)
      : Bootstrap(rank, size, timeout),
        mailbox_(std::move(mailbox)),
        make_backend_(std::move(make_backend)),
        backend_(size > 1 ? make_backend_(mailbox_.prefix(), rank, size) : nullptr),
        buffers_(std::make_shared<std::vector<std::byte>>(2 * comm::piece_bytes(size) * size)) {
    for (int peer = 0; peer < size; ++peer) messages_.push_back(slot(peer));
  }

  ~GlooChannel() override {  // NOLINT(bugprone-exception-escape): only if memory runs out
    if (!backend_) return;
    mailbox_.announce_leaving(rank());
    RetiredBackends::add(std::move(backend_), mailbox_, size());
  }

  std::string_view name() const override { return "gloo"; }
  bool supports_async() const override { return true; }
  void announce_leaving() override { mailbox_.announce_leaving(rank()); }
  bool has_left(int peer) override { return mailbox_.has_left(peer); }
  void post(int peer, std::string message) override { mailbox_.post(peer, message); }
  std::optional<std::string> collect() override { return mailbox_.collect(rank()); }

  std::span<const std::byte* const> exchange(const comm::Round& round) override {
    const auto sends = [&](int who) { return round.only_sender.value_or(who) == who; };
    std::vector<P2POp> outgoing;
    std::vector<P2POp> incoming;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      if (sends(peer)) incoming.push_back({peer, slot(peer), round.bytes});
      if (!sends(rank())) continue;
      // The round's own memory could not be kept alive after a failure.
      std::byte* const copy = slot(size() + (round.stride == 0 ? 0 : peer));
      if (round.stride != 0 || outgoing.empty())
        std::copy_n(round.data + peer * round.stride, round.bytes, copy);
      outgoing.push_back({peer, copy, round.bytes});
    }
    transfer(outgoing, incoming, buffers_, kRoundTag);
    return messages_;
  }

  void batch_send_recv(std::span<const P2POp> sends, std::span<const P2POp> receives,
                       std::shared_ptr<const void> memory) override {
    transfer(sends, receives, std::move(memory), kP2PTag);
  }

  std::unique_ptr<Bootstrap> split(int color, Seconds timeout) override {
    const auto colors = exchange({reinterpret_cast<const std::byte*>(&color), 0, sizeof color});
    int earlier = 0;
    int members = 0;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank() && std::memcmp(colors[peer], &color, sizeof color) != 0) continue;
      earlier += peer < rank() ? 1 : 0;
      ++members;
    }
    return std::make_unique<GlooChannel>(mailbox_.child(fmt::format("{}.{}", ++splits_, color)),
                                         make_backend_, earlier, members, timeout);
  }

 private:
  static constexpr int kRoundTag = 0;
  static constexpr int kP2PTag = 1;

  struct Transfer {
    std::shared_ptr<const void> memory;
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works{};
    std::atomic<int> peer = 0;  // whose message is being started or awaited
    std::atomic<bool> is_abandoned = false;
    std::promise<bool> succeeded{};
  };

  std::byte* slot(int index) const { return buffers_->data() + index * comm::piece_bytes(size()); }

  /// Gloo's waits cannot be polled, so a thread waits in them while this one watches for stalls.
  void transfer(std::span<const P2POp> sends, std::span<const P2POp> receives,
                std::shared_ptr<const void> memory, int tag) {
    const auto state = std::make_shared<Transfer>();
    state->memory = std::move(memory);
    std::future<bool> succeeded = state->succeeded.get_future();
    try {
      start(*state, receives, &c10d::Backend::recv, tag);
      start(*state, sends, &c10d::Backend::send, tag);
      waiter_.post([state] { state->succeeded.set_value(wait_for_all(*state)); });
    } catch (const std::exception&) {
      state->succeeded.set_value(false);
    }
    try {
      comm::Stall stall{state->peer};
      while (succeeded.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
        if (const int peer = state->peer; peer != stall.peer) stall = {peer};
        // A farewell may overtake the end of the last message.
        stall.left = has_left(stall.peer);
        if (stall.left &&
            (succeeded.wait_for(std::chrono::seconds(1)) == std::future_status::ready ||
             state->peer != stall.peer))
          continue;
        check_stall(stall);
      }
      if (succeeded.get()) return;
      comm::Stall broken{.peer = state->peer, .left = true};
      check_stall(broken);
    } catch (...) {
      abandon(state);
      throw;
    }
  }

  void start(Transfer& state, std::span<const P2POp> ops, decltype(&c10d::Backend::send) function,
             int tag) const {
    const torch_ext::NoDispatchGuard no_dispatch;
    for (const auto& [peer, data, bytes] : ops) {
      std::vector<at::Tensor> tensors{
          at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte)};
      state.peer = peer;
      state.works.emplace_back(peer, (backend_.get()->*function)(tensors, peer, tag));
    }
  }

  static bool wait_for_all(Transfer& state) {
    constexpr std::chrono::hours kNoDeadline(24 * 365);  // the channel has its own
    try {
      for (const auto& [peer, work] : state.works) {
        state.peer = peer;
        if (state.is_abandoned || !work->wait(kNoDeadline)) return false;
      }
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  /// Ends the wait. The messages may still arrive, so their memory is never freed.
  static void abandon(const std::shared_ptr<Transfer>& state) {
    static std::mutex mutex;
    static auto* const kept = new std::vector<std::shared_ptr<Transfer>>;
    state->is_abandoned = true;
    for (const auto& [peer, work] : state->works) work->abort();
    const std::scoped_lock lock(mutex);
    kept->push_back(state);
  }

  Mailbox mailbox_;
  GlooRendezvous::MakeBackend make_backend_;
  c10::intrusive_ptr<c10d::Backend> backend_;  // null for a single rank
  std::shared_ptr<std::vector<std::byte>>
      buffers_;  // a slot to receive from each rank, then to send to each
  std::vector<const std::byte*> messages_;
  int64_t splits_ = 0;
  device::Worker waiter_;
};

}  // namespace

std::unique_ptr<comm::Bootstrap> GlooRendezvous::connect(Seconds timeout) {
  if (size_ == 1) return nullptr;
  return std::make_unique<GlooChannel>(Mailbox(store_, "deepshard"), make_backend_, rank_, size_,
                                       timeout);
}

}  // namespace deepshard::python

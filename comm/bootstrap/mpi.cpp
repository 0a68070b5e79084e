#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/common/fail.h>
#include <mpi.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

namespace deepshard::comm {
namespace {

using Clock = std::chrono::steady_clock;

// Every MPI call holds this mutex, so MPI_THREAD_SERIALIZED is enough for any number of groups.
std::mutex mpi_mutex;
bool started_mpi = false;

template <class Function, class... Args>
void call(Function function, Args... args) {
  const std::scoped_lock lock(mpi_mutex);
  const int status = function(args...);
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("MPI failed: {}", text.data());
}

int query(int (*function)(int*)) {
  int result = 0;
  call(function, &result);
  return result;
}

int query(int (*function)(MPI_Comm, int*), MPI_Comm communicator) {
  int result = 0;
  call(function, communicator, &result);
  return result;
}

/// Polls a request, and returns whether it finished in time. MPI moves data only while it is being
/// called, and its own waits have no deadline.
bool poll(MPI_Request& request, Clock::time_point start, Seconds timeout) {
  while (true) {
    int done = 0;
    call(MPI_Test, &request, &done, MPI_STATUS_IGNORE);
    if (done != 0) return true;
    const Seconds waited = Clock::now() - start;
    if (waited > timeout) return false;
    if (waited < std::chrono::milliseconds(2)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

void keep_alive_forever(std::shared_ptr<const void> memory) {
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::scoped_lock lock(mpi_mutex);
  kept->push_back(std::move(memory));
}

/// Tracks which ranks still use a communicator. MPI does not report when a rank releases one, so
/// each rank sends all others a farewell message, and the communicator is freed once they all have.
/// Callers must hold `mpi_mutex`, unless MPI is finalizing.
class Membership {
 public:
  static Membership& join(MPI_Comm communicator, int size) {
    // MPI_Finalize first deletes the attributes of MPI_COMM_SELF, whoever calls it.
    static std::once_flag once;
    std::call_once(once, [] {
      int key = 0;
      MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, leave_all, &key, nullptr);
      MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    });
    all().remove_if([](Membership& old) { return old.try_to_free(); });
    return all().emplace_back(communicator, size);
  }

  Membership(MPI_Comm communicator, int size)
      : communicator_(communicator),
        size_(size),
        farewells_(2 * static_cast<size_t>(size), MPI_REQUEST_NULL) {
    for (int peer = 0; peer < size; ++peer)
      MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kFarewellTag, communicator, &farewells_[peer]);
  }

  void announce_leaving() {
    if (std::exchange(said_farewell_, true)) return;
    for (int peer = 0; peer < size_; ++peer)
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, kFarewellTag, communicator_, &farewells_[size_ + peer]);
  }

  void leave() {
    announce_leaving();
    left_ = true;
    try_to_free();
  }

  void post(int peer, std::string text) {
    if (said_farewell_) return;
    forget_delivered();
    ControlMessage& message = sent_.emplace_back(ControlMessage{std::move(text), MPI_REQUEST_NULL});
    MPI_Isend(message.text.data(), static_cast<int>(message.text.size()), MPI_BYTE, peer,
              kControlTag, communicator_, &message.request);
  }  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): forget_delivered tests the request

  std::optional<std::string> collect() {
    if (communicator_ == MPI_COMM_NULL) return std::nullopt;
    int found = 0;
    MPI_Status status;
    // The first call may only make progress.
    for (int attempt = 0; attempt < 2 && found == 0; ++attempt)
      MPI_Iprobe(MPI_ANY_SOURCE, kControlTag, communicator_, &found, &status);
    if (found == 0) return std::nullopt;
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    std::string text(length, '\0');
    MPI_Recv(text.data(), length, MPI_BYTE, status.MPI_SOURCE, kControlTag, communicator_,
             MPI_STATUS_IGNORE);
    return text;
  }

  bool has_left(int peer) {
    int done = 0;
    MPI_Test(&farewells_[peer], &done, MPI_STATUS_IGNORE);
    return done != 0;
  }

 private:
  static constexpr int kFarewellTag = 1;
  static constexpr int kControlTag = 2;

  struct ControlMessage {
    std::string text;
    MPI_Request request;
  };

  void forget_delivered() {
    sent_.remove_if([](ControlMessage& message) {
      int done = 0;
      return MPI_Test(&message.request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
    });
  }

  static std::list<Membership>& all() {
    static auto* const list = new std::list<Membership>;  // channels may outlive static objects
    return *list;
  }

  static int leave_all(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
    for (Membership& membership : all()) membership.leave();
    for (Membership& membership : all()) {
      while (!membership.try_to_free()) {
        for (Membership& other : all())
          other.try_to_free();  // a peer may wait for its control messages there
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
    return MPI_SUCCESS;
  }

  bool try_to_free() {
    if (communicator_ == MPI_COMM_NULL) return true;
    if (!left_) return false;
    int done = 0;
    const int status = MPI_Testall(2 * size_, farewells_.data(), &done, MPI_STATUSES_IGNORE);
    while (collect()) {
    }
    forget_delivered();
    if (status == MPI_SUCCESS && (done == 0 || !sent_.empty())) return false;

    MPI_Comm_free(&communicator_);
    return true;
  }

  MPI_Comm communicator_;
  int size_;
  std::vector<MPI_Request> farewells_;  // receives by rank, then sends
  std::list<ControlMessage> sent_;
  bool said_farewell_ = false;
  bool left_ = false;
};

class MpiChannel final : public Bootstrap {
 public:
  /// Takes ownership of the communicator.
  MpiChannel(MPI_Comm communicator, Seconds timeout)
      : Bootstrap(query(MPI_Comm_rank, communicator), query(MPI_Comm_size, communicator), timeout),
        communicator_(communicator),
        allows_threads_(query(MPI_Query_thread) >= MPI_THREAD_SERIALIZED),
        supports_async_(query(MPI_Query_thread) == MPI_THREAD_MULTIPLE ||
                        (started_mpi && allows_threads_)),
        inbox_(piece_bytes(size()) * size()),
        requests_(2 * static_cast<size_t>(size()), MPI_REQUEST_NULL) {
    call(MPI_Comm_set_errhandler, communicator_, MPI_ERRORS_RETURN);
    for (int peer = 0; peer < size(); ++peer) messages_.push_back(inbox(peer));
    const std::scoped_lock lock(mpi_mutex);
    membership_ = &Membership::join(communicator_, size());
  }

  ~MpiChannel() override {
    const std::scoped_lock lock(mpi_mutex);
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) membership_->leave();
  }

  std::string_view name() const override { return "mpi"; }
  bool allows_threads() const override { return allows_threads_; }
  bool supports_async() const override { return supports_async_; }

  void announce_leaving() override {
    if (query(MPI_Finalized) != 0) return;
    const std::scoped_lock lock(mpi_mutex);
    membership_->announce_leaving();
  }

  bool has_left(int peer) override {
    if (query(MPI_Finalized) != 0) return true;
    const std::scoped_lock lock(mpi_mutex);
    return membership_->has_left(peer);
  }

  void post(int peer, std::string message) override {
    const std::scoped_lock lock(mpi_mutex);
    membership_->post(peer, std::move(message));
  }

  std::optional<std::string> collect() override {
    const std::scoped_lock lock(mpi_mutex);
    return membership_->collect();
  }

  std::span<const std::byte* const> exchange(const Round& round) override {
    const auto sends = [&](int who) { return round.only_sender.value_or(who) == who; };
    const auto count = static_cast<int>(round.bytes);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      if (sends(peer)) {
        call(MPI_Irecv, inbox(peer), count, MPI_BYTE, peer, 0, communicator_, &requests_[peer]);
      }
      if (sends(rank())) {
        call(MPI_Isend, round.data + peer * round.stride, count, MPI_BYTE, peer, 0, communicator_,
             &requests_[size() + peer]);
      }
    }
    try {
      for (int i = 0; i < 2 * size(); ++i) await(requests_[i], i % size());
    } catch (...) {
      cancel(std::span(requests_).first(size()));  // a late message must not reach a freed inbox
      throw;
    }
    return messages_;
  }

  void batch_send_recv(std::span<const P2POp> sends, std::span<const P2POp> receives,
                       std::shared_ptr<const void> memory) override {
    constexpr size_t kLongest = size_t{1} << 30;  // MPI counts in ints
    constexpr int kP2PTag = 3;
    std::vector<MPI_Request> requests;
    std::vector<int> peers;
    const auto start = [&](auto function, std::span<const P2POp> ops) {
      for (const auto& [peer, data, bytes] : ops) {
        for (size_t at = 0; at < bytes; at += kLongest) {
          peers.push_back(peer);
          call(function, data + at, static_cast<int>(std::min(kLongest, bytes - at)), MPI_BYTE,
               peer, kP2PTag, communicator_, &requests.emplace_back(MPI_REQUEST_NULL));
        }
      }
    };
    start(MPI_Irecv, receives);
    const size_t receiving = requests.size();
    try {
      start(MPI_Isend, sends);
      for (size_t i = 0; i < requests.size(); ++i) await(requests[i], peers[i]);
    } catch (...) {
      keep_alive_forever(std::move(memory));
      cancel(std::span(requests).first(receiving));
      throw;
    }
  }

  std::unique_ptr<Bootstrap> split(int color, Seconds timeout) override {
    MPI_Comm part = MPI_COMM_NULL;
    call(MPI_Comm_split, communicator_, color, rank(), &part);
    return std::make_unique<MpiChannel>(part, timeout);
  }

 private:
  std::byte* inbox(int peer) { return inbox_.data() + peer * piece_bytes(size()); }

  void await(MPI_Request& request, int peer) {
    Stall stall{peer};
    while (!poll(request, Clock::now(), std::min(timeout(), Seconds(0.05)))) {
      stall.left = has_left(peer);
      // A farewell may overtake the end of the last message.
      if (stall.left && poll(request, Clock::now(), std::chrono::seconds(1))) return;
      check_stall(stall);
    }
  }

  static void cancel(std::span<MPI_Request> receives) {
    for (MPI_Request& request : receives) {
      if (request == MPI_REQUEST_NULL) continue;
      call(MPI_Cancel, &request);
      poll(request, Clock::now(), std::chrono::seconds(1));
    }
  }

  MPI_Comm communicator_;
  Membership* membership_ = nullptr;
  bool allows_threads_;
  bool supports_async_;

  std::vector<std::byte> inbox_;
  std::vector<const std::byte*> messages_;
  std::vector<MPI_Request> requests_;  // receives by rank, then sends
};

std::atomic<bool> all_ranks_exit = false;

void start_mpi() {
  int provided = 0;
  call(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  started_mpi = true;
  // MPI_Finalize waits for the other ranks. A failing rank skips it, so the launcher ends them.
  on_exit(
      [](int status, void*) {
        int finalized = 0;
        MPI_Finalized(&finalized);
        if ((status == 0 || all_ranks_exit) && finalized == 0) MPI_Finalize();
      },
      nullptr);
}

}  // namespace

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  call(MPI_Get_library_version, text.data(), &length);
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));
}

std::string mpirun_path() { return DEEPSHARD_MPIEXEC; }

void finalize_at_any_exit() { all_ranks_exit = true; }

std::unique_ptr<Bootstrap> MpiRendezvous::connect(Seconds timeout) {
  const std::optional<Launch> launch = detect_launch();
  if (query(MPI_Finalized) != 0) fail("MPI has been finalized; create engines before MPI_Finalize");
  if (query(MPI_Initialized) == 0) {
    if (communicator_) fail("a communicator was given, but MPI has not been initialized");
    if (launch ? launch->size <= 1 : std::getenv("PMIX_RANK") == nullptr) return nullptr;
    start_mpi();
  }
  if (query(MPI_Query_thread) < MPI_THREAD_SERIALIZED && query(MPI_Is_thread_main) == 0)
    fail(
        "MPI's thread level allows only the thread that started it; train on that one, or ask "
        "MPI_Init_thread for more");
  MPI_Comm given = communicator_ ? MPI_Comm_f2c(*communicator_) : MPI_COMM_WORLD;
  if (given == MPI_COMM_NULL || given == MPI_Comm{}) fail("the given communicator is not valid");
  const int size = query(MPI_Comm_size, given);
  if (size == 1 && !communicator_ && launch && launch->size > 1) {
    fail(
        "{} says that {} processes were launched, but MPI sees one, so each would train alone; "
        "start them with the mpirun of the MPI that deepshard was built with",
        launch->variable, launch->size);
  }
  if (size == 1) return nullptr;

  // A duplicate communicator keeps deepshard's messages apart from the application's.
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  call(MPI_Comm_idup, given, &copy, &request);
  for (const auto start = Clock::now(); !poll(request, Clock::now(), Seconds(0.05));) {
    if (is_interrupted()) fail("interrupted while waiting for the other ranks to start");
    if (Clock::now() - start > timeout)
      fail("not every rank created its engine within {:g} s", timeout.count());
  }
  return std::make_unique<MpiChannel>(copy, timeout);
}

}  // namespace deepshard::comm

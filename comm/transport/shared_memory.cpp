// Each rank has two outboxes in one shared file, and uses them in turn. It fills one, announces the
// round, and waits until all ranks have. That one wait is enough: a rank announces round k + 1 only
// after it has read round k, so an outbox is free again by round k + 2.
#include <deepshard/comm/transport/shared_memory.h>
#include <deepshard/common/fail.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstring>
#include <random>
#include <thread>

namespace deepshard::comm {
namespace {

using Clock = std::chrono::steady_clock;

struct alignas(128) Status {
  std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  std::atomic<bool> closed;
};

/// Identifies rank 0's file, which has no name and so cannot be left behind. The token shows that a
/// rank has mapped that file, and not one of another host's process with the same id.
struct SharedFile {
  pid_t process;
  int descriptor;
  uint64_t token;
};

struct Layout {
  explicit Layout(int ranks)
      : outbox(piece_bytes(ranks) * ranks),
        header((sizeof(Status) * ranks / 4096 + 1) * 4096),
        total(header + 2 * outbox * ranks) {}

  size_t outbox;
  size_t header;  // a Status for each rank
  size_t total;
};

struct Unmap {
  size_t bytes;
  void operator()(std::byte* address) const { munmap(address, bytes); }
};
using Mapping = std::shared_ptr<std::byte>;

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  int get() const { return number_; }

 private:
  int number_;
};

bool has_size(const std::string& path, size_t bytes) {
  struct stat info{};
  return stat(path.c_str(), &info) == 0 && S_ISREG(info.st_mode) &&
         std::cmp_equal(info.st_size, bytes);
}

/// Maps the file, and checks the token at its end. Returns null if either fails.
Mapping map_shared_file(const SharedFile& shared_file, size_t bytes) {
  const std::string path =
      fmt::format("/proc/{}/fd/{}", shared_file.process, shared_file.descriptor);
  if (!has_size(path, bytes)) return nullptr;
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) return nullptr;
  Mapping mapping(static_cast<std::byte*>(address), Unmap{bytes});
  if (std::memcmp(mapping.get() + bytes - sizeof shared_file.token, &shared_file.token,
                  sizeof shared_file.token) != 0)
    return nullptr;
  return mapping;
}

class SharedMemoryChannel final : public Channel {
 public:
  SharedMemoryChannel(const Channel& root, Mapping mapping)
      : Channel(root.rank(), root.size(), root.timeout()),
        layout_(size()),
        mapping_(std::move(mapping)),
        messages_(size()) {}

  ~SharedMemoryChannel() override {
    status(rank()).closed = true;
    wake_peers();
  }

  std::string_view name() const override { return "shared_memory"; }

  std::span<const std::byte* const> exchange(const Round& round) override {
    ++round_;
    const size_t stride = round.stride == 0 ? 0 : piece_bytes(size());
    if (round.only_sender.value_or(rank()) == rank()) {
      for (int peer = 0; peer < (stride == 0 ? 1 : size()); ++peer) {
        if (stride != 0 && peer == rank()) continue;
        std::memcpy(outbox(rank()) + peer * stride, round.data + peer * round.stride, round.bytes);
      }
    }
    status(rank()).round = round_;
    wake_peers();
    for (int peer = 0; peer < size(); ++peer) {
      await(peer);
      messages_[peer] = outbox(peer) + rank() * stride;
    }
    return messages_;
  }

 private:
  Status& status(int who) { return reinterpret_cast<Status*>(mapping_.get())[who]; }

  std::byte* outbox(int who) {
    return mapping_.get() + layout_.header + (2 * who + round_ % 2) * layout_.outbox;
  }

  void wake_peers() {
    Status& mine = status(rank());
    if (mine.sleepers > 0)
      syscall(SYS_futex, &mine.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  void await(int peer) {
    Status& theirs = status(peer);
    const uint32_t behind = round_ - 1;
    Stall stall{peer};
    const auto start = stall.checked;
    while (theirs.round == behind) {
      const auto now = Clock::now();
      stall.left = theirs.closed && theirs.round == behind;
      if (stall.left || now - stall.checked >= std::chrono::milliseconds(20)) check_stall(stall);
      // Waking costs more than most waits last. Yielding gives the core to whoever can use it.
      if (now - start < std::chrono::milliseconds(2)) {
        std::this_thread::yield();
        continue;
      }
      const timespec interval{.tv_sec = 0, .tv_nsec = 20'000'000};
      ++theirs.sleepers;
      syscall(SYS_futex, &theirs.round, FUTEX_WAIT, behind, &interval, nullptr, 0);
      --theirs.sleepers;
    }
  }

  Layout layout_;
  Mapping mapping_;
  std::vector<const std::byte*> messages_;
  uint32_t round_ = 0;
};

}  // namespace

std::shared_ptr<std::byte> share_memory(Channel& channel, size_t wanted) {
  const size_t bytes = wanted + sizeof(SharedFile::token);
  const Descriptor file(channel.rank() == 0 ? memfd_create("deepshard", MFD_CLOEXEC) : -1);
  std::random_device entropy;
  SharedFile shared_file{getpid(), file.get(), (uint64_t{entropy()} << 32) | entropy()};
  // Pages that are allocated now cannot raise SIGBUS later.
  if (file.get() >= 0 && (fallocate(file.get(), 0, 0, static_cast<off_t>(bytes)) != 0 ||
                          pwrite(file.get(), &shared_file.token, sizeof shared_file.token,
                                 static_cast<off_t>(wanted)) < 0)) {
    shared_file.descriptor = -1;
  }
  const auto sent =
      channel.exchange({reinterpret_cast<std::byte*>(&shared_file), 0, sizeof shared_file, 0});
  if (channel.rank() != 0) std::memcpy(&shared_file, sent[0], sizeof shared_file);

  Mapping mapping = map_shared_file(shared_file, bytes);
  const std::byte mapped{mapping != nullptr};
  const auto answers = channel.exchange({&mapped, 0, 1});
  for (int peer = 0; peer < channel.size(); ++peer) {
    if ((peer == channel.rank() ? mapped : *answers[peer]) == std::byte{0}) return nullptr;
  }
  return mapping;
}

std::unique_ptr<Channel> connect_shared(Channel& root) {
  Mapping mapping = share_memory(root, Layout(root.size()).total);
  return mapping ? std::make_unique<SharedMemoryChannel>(root, std::move(mapping)) : nullptr;
}

}  // namespace deepshard::comm

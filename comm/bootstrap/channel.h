#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::comm {

using Seconds = std::chrono::duration<double>;

/// One lockstep exchange of equally long messages.
struct Round {
  const std::byte* data;
  size_t stride;  ///< rank r gets the bytes at data + r * stride
  size_t bytes;   ///< at most piece_bytes(ranks)
  std::optional<int> only_sender{};
};

/// The longest message of a round. All of a round's messages fit a core's cache.
constexpr size_t piece_bytes(int ranks) {
  size_t bytes = size_t{256} << 10;
  while (bytes > (16 << 10) && bytes * ranks > (1 << 20)) bytes /= 2;
  return bytes;
}

/// A wait that is taking long.
struct Stall {
  int peer;
  Seconds waited{};  ///< without the time for which this process was itself stopped
  bool left = false;
  bool overdue = false;
  std::chrono::steady_clock::time_point checked = std::chrono::steady_clock::now();
};

/// Moves bytes among two or more ranks. One thread uses it at a time.
class Channel {
 public:
  Channel(int rank, int size, Seconds timeout) : rank_(rank), size_(size), timeout_(timeout) {}
  virtual ~Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Seconds timeout() const { return timeout_; }

  virtual std::string_view name() const = 0;

  /// Whether a thread other than the one that made the link may use it.
  virtual bool allows_threads() const { return true; }

  /// Returns, by rank, where each other sender's message can be read until the next round.
  /// Throws Error if a rank does not take part in time.
  virtual std::span<const std::byte* const> exchange(const Round& round) = 0;

  /// It is called every few hundredths of a second in a wait, and may end that by throwing.
  void set_stall_handler(std::function<void(const Stall&)> on_stall) {
    on_stall_ = std::move(on_stall);
  }

 protected:
  /// Throws Error if the wait should end.
  void review(Stall& stall) const;

 private:
  int rank_;
  int size_;
  Seconds timeout_;
  std::function<void(const Stall&)> on_stall_;
};

/// Bytes for or from one rank.
struct P2POp {
  int peer;
  std::byte* data;
  size_t bytes;
};

/// The link that a launcher provides, from which all others are made.
class Bootstrap : public Channel {
 public:
  using Channel::Channel;

  /// Joins the ranks that give the same color, in their present order.
  virtual std::unique_ptr<Bootstrap> split(int color, Seconds timeout) = 0;

  /// Sends and receives parcels of any size at once. Those between two ranks match in order. If it
  /// throws, it keeps `memory` for good, because a parcel that is under way cannot be stopped.
  virtual void batch_send_recv(std::span<const P2POp> sends, std::span<const P2POp> receives,
                               std::shared_ptr<const void> memory) = 0;

  /// Whether another thread may use it even while the program goes on with work of its own.
  virtual bool supports_async() const = 0;

  /// Tells the others that this rank will make no more calls, as the destructor otherwise does.
  virtual void say_farewell() = 0;
  virtual bool has_left(int peer) = 0;

  /// Letters are short, pass outside the rounds, and never block.
  virtual void post(int peer, std::string message) = 0;
  virtual std::optional<std::string> collect() = 0;
};

}  // namespace deepshard::comm

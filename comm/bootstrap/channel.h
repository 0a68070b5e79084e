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

/// Describes one exchange of equally long messages, which all ranks make in lockstep.
struct Round {
  const std::byte* data;
  size_t stride;  ///< rank r gets the bytes at data + r * stride
  size_t bytes;   ///< at most piece_bytes(ranks)
  std::optional<int> only_sender{};
};

/// Returns the longest message of a round, such that all of a round's messages fit a core's cache.
constexpr size_t piece_bytes(int ranks) {
  size_t bytes = size_t{256} << 10;
  while (bytes > (16 << 10) && bytes * ranks > (1 << 20)) bytes /= 2;
  return bytes;
}

/// Describes a wait for another rank that is taking long.
struct Stall {
  int peer;
  Seconds waited{};   ///< without the time for which this process was itself stopped
  bool left = false;  ///< the peer has left the group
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

  /// Returns whether a thread other than the one that made the channel may use it.
  virtual bool allows_threads() const { return true; }

  /// Returns, by rank, where each other sender's message can be read until the next round.
  /// Throws Error if a rank does not take part in time.
  virtual std::span<const std::byte* const> exchange(const Round& round) = 0;

  /// Sets a handler that is called every few hundredths of a second during a wait. The handler may
  /// end the wait by throwing.
  void set_stall_handler(std::function<void(const Stall&)> on_stall) {
    on_stall_ = std::move(on_stall);
  }

 protected:
  /// Updates `stall` and calls the stall handler. Throws Error if the wait should end.
  void check_stall(Stall& stall) const;

 private:
  int rank_;
  int size_;
  Seconds timeout_;
  std::function<void(const Stall&)> on_stall_;
};

/// Describes the bytes that are sent to, or received from, one rank.
struct P2POp {
  int peer;
  std::byte* data;
  size_t bytes;
};

/// The channel that a launcher provides. All other channels are made from it.
class Bootstrap : public Channel {
 public:
  using Channel::Channel;

  /// Returns a new channel among the ranks that pass the same color, in their present order.
  virtual std::unique_ptr<Bootstrap> split(int color, Seconds timeout) = 0;
  /// Does `split` for a rank that knows the new channel's ranks, which are in ascending order.
  virtual std::unique_ptr<Bootstrap> subgroup(std::span<const int> ranks, Seconds timeout) {
    return split(ranks.front(), timeout);
  }

  /// Returns whether the other ranks do not exist, as in `deepshard estimate`. They then count as
  /// having a GPU each, and as sharing no memory.
  virtual bool is_dry_run() const { return false; }

  /// Sends and receives messages of any size concurrently. Messages between two ranks match in
  /// order. If the call throws, it keeps `memory` alive forever, because a transfer in progress
  /// cannot be stopped.
  virtual void batch_send_recv(std::span<const P2POp> sends, std::span<const P2POp> receives,
                               std::shared_ptr<const void> memory) = 0;

  /// Returns whether another thread may use the channel while the application continues its work.
  virtual bool supports_async() const = 0;

  /// Tells the other ranks that this rank will make no more calls. Otherwise the destructor does
  /// so.
  virtual void announce_leaving() = 0;
  virtual bool has_left(int peer) = 0;

  /// These send and receive control messages, which are short, pass outside the rounds, and never
  /// block.
  virtual void post(int peer, std::string message) = 0;
  virtual std::optional<std::string> collect() = 0;
};

}  // namespace deepshard::comm

#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/api.h>
#include <deepshard/config_schemas/config.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard {
class Group;

namespace comm {

class CollectiveMonitor;
class Rendezvous;
class WorkImpl;

/// Describes whether a group's ranks see the same samples, all different ones, or a mixture.
/// With `split`, they hold different tokens of the same samples.
enum class Samples { same, different, split, mixed };

/// Returns how the samples of the group's ranks relate. For a group that no mesh has made, it
/// returns what holds for all ranks of the meshes that currently exist.
Samples samples_of(const Group& group);

/// Returns null for a group of one process.
CollectiveMonitor* monitor_of(const Group& group);

}  // namespace comm

/// A handle to a collective that has been started. Do not use its tensors until `wait` has
/// returned.
class DEEPSHARD_API Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<comm::WorkImpl> work_impl) : work_impl_(std::move(work_impl)) {}

  /// Returns whether the collective has ended, successfully or not. This never blocks.
  bool done() const;
  /// Waits for the collective, and throws Error if it failed. On an accelerator, the current stream
  /// waits for the result, and the host waits only until the work has been queued.
  void wait() const;

 private:
  friend class Group;

  std::shared_ptr<comm::WorkImpl> work_impl_;
};

/// The options of a group. The first two correspond to the config keys `deepshard.transport` and
/// `deepshard.timeout_seconds`.
struct GroupOptions {
  TransportType transport = TransportType::automatic;
  double timeout_seconds = 1800;
  bool independent = false;    ///< `abort` on the group that it is split from does not reach it
  bool deterministic = false;  ///< as `deterministic_mode`: sums between GPUs run in rank order
};

/// The options of one collective call.
struct CollectiveOptions {
  std::string label{};  ///< for error messages; the same on all ranks
  /// Makes the call asynchronous, like PyTorch's `async_op`: it runs on the group's worker thread,
  /// where MPI's thread level allows it. Otherwise the call itself does the work, and throws any
  /// error.
  bool background = false;
  /// Runs before the collective, on the thread and the stream that do the work.
  std::function<void()> prepare{};
  /// A call that must end before this one starts, though the caller has not waited for it.
  Work after{};
  /// On a GPU, uses the group's second stream and communicator, so that the call can overlap with
  /// those on the first. It must be the same on all ranks.
  bool second_stream = false;
};

struct ReduceOptions {
  bool accumulate = false;                     ///< add to what the result holds
  std::optional<at::ScalarType> comm_dtype{};  ///< the communication dtype, if not the input's
  /// If defined, this is one double on the result's device, which receives the result's sum of
  /// squares.
  at::Tensor squares{};
};

/// The arguments of one reduce-scatter.
struct ReduceScatter {
  at::Tensor out;
  at::Tensor in;
  ReduceOptions options{};
};

/// A process group: ranks that make the same collective calls in the same order, on contiguous
/// tensors of any size. Copies of a Group refer to the same group.
///
/// A call fails if it differs between ranks or passes the deadline, and so do all later calls. Sums
/// on CPUs run in rank order (on several hosts, within each host first), and in fp32 for 16-bit
/// values. NCCL sums in its own order and in the communication dtype, unless the group is
/// deterministic. No gradient flows through a call, so each refuses a tensor that is part of an
/// autograd graph; use `parallel::gather` and `parallel::sum` for those.
class DEEPSHARD_API Group {
 public:
  /// Makes a group of this process alone.
  Group();

  /// Returns the ranks of an MPI communicator, given as `MPI_Comm_c2f(communicator)`, or else all
  /// those that were launched together. Starts MPI if it is needed and the application has not.
  static Group world(std::optional<int> communicator = std::nullopt);
  /// Returns the ranks that `rendezvous` connects, for a back end other than MPI.
  static Group connect(comm::Rendezvous& rendezvous);

  /// Returns a new group of the ranks that pass the same `color` (0 or more), in their present
  /// order.
  Group split(int color, const GroupOptions& options) const;

  bool operator==(const Group&) const = default;

  /// Returns this process's rank in the group, from 0 to size() - 1.
  int rank() const;
  int size() const;
  /// Returns the transport's name: "single_process", "shared_memory", "hierarchical" or "mpi". For
  /// an accelerator, it may also be "nccl", once the group has communicated a tensor on it.
  std::string_view transport(at::Device where = at::kCPU) const;

  /// Sums `in`, which has size() equal chunks, over the ranks. On rank r, `out` receives the sum of
  /// chunk r, and may be that chunk itself.
  Work reduce_scatter(const at::Tensor& out, const at::Tensor& in,
                      const ReduceOptions& options = {}, const CollectiveOptions& call = {}) const;

  /// Gathers in place. `full` has size() equal chunks, and chunk r comes from rank r.
  Work all_gather(const at::Tensor& full, const CollectiveOptions& call = {}) const;

  /// These make one call of several, which NCCL runs as one launch.
  Work reduce_scatter_coalesced(const std::vector<ReduceScatter>& parts,
                                const CollectiveOptions& call = {}) const;
  Work all_gather_coalesced(const std::vector<at::Tensor>& parts,
                            const CollectiveOptions& call = {}) const;

  /// Sums in place. On CPUs every rank receives every value, so large tensors do better with
  /// `reduce_scatter` and `all_gather`.
  Work all_reduce(const at::Tensor& values, const CollectiveOptions& call = {}) const;

  /// Gives all ranks the values of rank `root`.
  Work broadcast(const at::Tensor& values, int root, const CollectiveOptions& call = {}) const;

  /// Sends a part of `in` to each rank, and fills `out` with the parts for this rank, both in the
  /// order of the ranks. Rank r sends `sizes[r * size() + s]` elements to rank s. All ranks must
  /// pass the same table.
  Work all_to_all(const at::Tensor& out, const at::Tensor& in, std::span<const int64_t> sizes,
                  const CollectiveOptions& call = {}) const;
  /// Exchanges tensors point to point. All ranks must call it. Each sends at most one tensor and
  /// receives at most one, of the same size and type as its sender's. An undefined or empty tensor
  /// stands for none. The data passes only between the sender and the receiver.
  Work send_receive(const at::Tensor& sent, int to, const at::Tensor& received, int from,
                    const CollectiveOptions& call = {}) const;
  /// Returns once all ranks have called it. It does not wait for a GPU.
  void barrier(const std::string& label = {}) const;

  /// Not collective. Throws Error if NCCL's work has failed, as every later call then does. Such
  /// work may fail after `wait` and leave its tensors wrong, so call this after reading a last
  /// result from the GPU.
  void check() const;

  /// Not collective. Makes every call that this rank has not yet started fail with `reason`, on all
  /// ranks, rather than wait for the deadline. It also covers the groups that were split from this
  /// one.
  void abort(const std::string& reason) const;

  /// Returns whether one thread may use the group while another continues the application's work.
  bool supports_async() const;

  /// Returns zeroed bytes on the CPU, in memory that all ranks share. The result is undefined on
  /// all ranks unless the transport is shared memory and there is room.
  at::Tensor shared_bytes(int64_t size) const;

 private:
  friend class Mesh;
  friend comm::Samples comm::samples_of(const Group& group);
  friend comm::CollectiveMonitor* comm::monitor_of(const Group& group);
  class DEEPSHARD_INTERNAL State;

  /// Returns the group of `length` ranks, `stride` apart, that this rank is in.
  Group split_strided(int stride, int length, const GroupOptions& options) const;

  /// Sets the value of `samples_of`, which groups that are later split from this one inherit.
  void set_samples(comm::Samples samples) const;
  /// While the result lives, `samples` applies to groups that have no value of their own.
  static std::shared_ptr<const void> assume_samples(comm::Samples samples);

  explicit Group(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace deepshard

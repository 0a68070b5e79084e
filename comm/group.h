#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/api.h>
#include <deepshard/config_schemas/config.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace deepshard {
class Group;

namespace comm {

class Rendezvous;
class WorkImpl;

/// How the samples of a group's ranks relate.
enum class Samples { same, different, mixed };

/// For a group that no mesh has made, it is what holds for all ranks of the living meshes.
Samples samples_of(const Group& group);

}  // namespace comm

/// A collective that has been started. Its tensors must be left alone until `wait` has returned.
class DEEPSHARD_API Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<comm::WorkImpl> work_impl) : work_impl_(std::move(work_impl)) {}

  /// Whether it has ended, well or not. This never blocks.
  bool done() const;
  /// Throws Error if the collective failed. On an accelerator, the current stream waits for the
  /// result, and the host only until the work has been queued.
  void wait() const;

 private:
  std::shared_ptr<comm::WorkImpl> work_impl_;
};

/// As `deepshard.transport` and `deepshard.timeout_seconds`.
struct GroupOptions {
  TransportType transport = TransportType::automatic;
  double timeout_seconds = 1800;
  bool independent = false;  ///< `abort` on the group that it is split from does not reach it
};

/// How one collective is made.
struct CollectiveOptions {
  std::string label{};  ///< for error messages; the same on all ranks
  /// Progress on the group's own thread, where MPI's thread level allows it. Otherwise the call
  /// itself does the work, and throws.
  bool background = false;
  /// Runs first, on the thread and the stream that do the work.
  std::function<void()> prepare{};
};

struct ReduceOptions {
  bool accumulate = false;               ///< add to what the result holds
  std::optional<at::ScalarType> wire{};  ///< the type in which values travel, if not their own
  /// One double on the result's device, which becomes the sum of the result's squares.
  at::Tensor squares{};
};

/// Ranks that make the same collective calls in the same order, on contiguous tensors of any size.
/// Calls that differ between ranks fail, as do those that pass the deadline; so do all later ones.
/// Sums run in the order of the ranks (on the CPUs of several hosts, each host's first), in fp32
/// for 16-bit values. Copies are the same group. No gradient flows through a call, so each refuses
/// a tensor that is part of a graph; `parallel::gather` and `parallel::sum` take those.
class DEEPSHARD_API Group {
 public:
  /// This process alone.
  Group();

  /// The ranks of an MPI communicator, given as `MPI_Comm_c2f(communicator)`, or else all those
  /// that were launched together. Starts MPI if it is needed and the program has not.
  static Group world(std::optional<int> communicator = std::nullopt);
  /// The ranks that another back end than MPI brings together.
  static Group connect(comm::Rendezvous& rendezvous);

  /// A new group of the ranks that pass the same `color` (0 or more), in their present order.
  Group split(int color, const GroupOptions& options) const;

  bool operator==(const Group&) const = default;

  /// This process's place, from 0 to size() - 1.
  int rank() const;
  int size() const;
  /// "single_process", "shared_memory", "hierarchical" or "mpi". For an accelerator that it has
  /// carried a tensor of, also "nccl".
  std::string_view transport(at::Device where = at::kCPU) const;

  /// `in` has size() equal chunks; `out` on rank r becomes the sum of every rank's chunk r, and may
  /// be that chunk itself.
  Work reduce_scatter(const at::Tensor& out, const at::Tensor& in, const ReduceOptions& how = {},
                      const CollectiveOptions& call = {}) const;

  /// `whole` has size() equal chunks; chunk r comes from rank r.
  Work all_gather(const at::Tensor& whole, const CollectiveOptions& call = {}) const;

  /// Sums in place. Every rank receives every value, so large tensors do better with
  /// `reduce_scatter` and `all_gather`.
  Work all_reduce(const at::Tensor& values, const CollectiveOptions& call = {}) const;

  /// Gives all ranks the values of rank `root`.
  Work broadcast(const at::Tensor& values, int root, const CollectiveOptions& call = {}) const;

  /// All ranks call it. Each sends at most one tensor and receives at most one, of the same size
  /// and type as its sender's. An undefined or empty tensor stands for none. Only those two ranks
  /// carry the data.
  Work send_receive(const at::Tensor& sent, int to, const at::Tensor& received, int from,
                    const CollectiveOptions& call = {}) const;
  /// Returns once all ranks have called it. It does not wait for a GPU.
  void barrier(const std::string& label = {}) const;

  /// Not collective. NCCL's work may fail after `wait`, and leave its tensors wrong. This then
  /// throws Error, as every later call does. Call it after reading a last result from the GPU.
  void check() const;

  /// Not collective. Makes every call that this rank has not yet started fail with `reason`, on all
  /// ranks, rather than wait for the deadline. It also covers the groups that were split from this
  /// one.
  void abort(const std::string& reason) const;

  /// Whether one thread may use the group while another goes on with the program's own work.
  bool supports_async() const;

  /// Zeroed bytes on the CPU that are one memory for all ranks. Undefined on all of them unless the
  /// transport is shared memory, and there is room.
  at::Tensor shared_bytes(int64_t size) const;

 private:
  friend class Mesh;
  friend comm::Samples comm::samples_of(const Group& group);
  class DEEPSHARD_INTERNAL State;

  /// Groups that are split from it later inherit this.
  void set_samples(comm::Samples samples) const;
  /// While the result lives, that holds for groups without a value of their own.
  static std::shared_ptr<const void> assume_samples(comm::Samples samples);

  explicit Group(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace deepshard

#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/comm/bootstrap/channel.h>

#include <memory>
#include <string>
#include <vector>

namespace deepshard::comm {

/// Implements Group's collectives on flat tensors. A call returns when the result is ready or, on
/// an accelerator, when the work is queued on the current stream.
class Transport {
 public:
  struct SumOptions {
    bool accumulate;
    at::ScalarType comm_dtype;
    at::Tensor sum_of_squares{};  ///< as for kernels::sum_into
  };

  struct Reduction {
    at::Tensor out;
    at::Tensor in;
    SumOptions options;
  };

  virtual ~Transport() = default;

  virtual void reduce_scatter(const at::Tensor& out, const at::Tensor& in,
                              const SumOptions& options) = 0;
  virtual void all_gather(const at::Tensor& full) = 0;
  /// The default implementations of these two make one call after another.
  virtual void reduce_scatter_coalesced(std::span<const Reduction> parts);
  virtual void all_gather_coalesced(std::span<const at::Tensor> parts);
  /// The default implementation uses `reduce_scatter` and `all_gather`.
  virtual void all_reduce(const at::Tensor& values);
  virtual void broadcast(const at::Tensor& values, int root) = 0;
  /// Sends `sends[r]` to rank r, and fills `receives[r]` from it.
  virtual void all_to_all(std::span<const at::Tensor> sends,
                          std::span<const at::Tensor> receives) = 0;
  /// Either tensor may be undefined.
  virtual void send_receive(const at::Tensor& sent, int to, const at::Tensor& received,
                            int from) = 0;

  /// Throws Error if work that it has queued has failed.
  virtual void check() const {}
  /// Notes that the group has failed, so queued work may never end.
  virtual void abort() {}

  int rank() const { return rank_; }
  int size() const { return size_; }

 protected:
  Transport(int rank, int size) : rank_(rank), size_(size) {}

 private:
  int rank_;
  int size_;
};

/// The base of the transports for CPU tensors. Point-to-point messages always pass through the
/// bootstrap channel (MPI).
class HostTransport : public Transport {
 public:
  void send_receive(const at::Tensor& sent, int to, const at::Tensor& received, int from) final;
  void all_to_all(std::span<const at::Tensor> sends, std::span<const at::Tensor> receives) final;

 protected:
  using Message = std::pair<int, at::Tensor>;  // the peer, and contiguous values

  HostTransport(const Channel& channel, Bootstrap* root)
      : Transport(channel.rank(), channel.size()), root_(root) {}
  void batch_send_recv(const std::vector<Message>& sends, const std::vector<Message>& receives);

 private:
  Bootstrap* root_;
};

std::unique_ptr<Transport> single_process_transport();

/// Returns a transport that cuts tensors into pieces for `channel`, so results do not depend on the
/// kind of channel. `root` has the same ranks; without it there is no `send_receive`.
std::unique_ptr<Transport> transport_over(Channel& channel, Bootstrap* root);

/// Compares `operation` across the ranks. Returns nothing if all pass the same text, and otherwise
/// the start of each rank's text.
std::vector<std::string> compare(Transport& host, const std::string& operation);

}  // namespace deepshard::comm

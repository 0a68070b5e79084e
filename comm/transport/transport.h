#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/comm/bootstrap/channel.h>

#include <memory>
#include <string>
#include <vector>

namespace deepshard::comm {

/// Group's collectives, on flat tensors. They return when the result is there, or on an accelerator
/// when the current stream has been given the work.
class Transport {
 public:
  struct Summing {
    bool accumulate;
    at::ScalarType wire;
    at::Tensor squares{};  ///< as for kernels::sum_into
  };

  virtual ~Transport() = default;

  virtual void reduce_scatter(const at::Tensor& out, const at::Tensor& in, const Summing& how) = 0;
  virtual void all_gather(const at::Tensor& whole) = 0;
  /// By default, through the two above.
  virtual void all_reduce(const at::Tensor& values);
  virtual void broadcast(const at::Tensor& values, int root) = 0;
  /// Either tensor may be undefined.
  virtual void send_receive(const at::Tensor& sent, int to, const at::Tensor& received,
                            int from) = 0;

  /// Throws Error if work that it has queued has failed.
  virtual void check() const {}
  /// The group has failed, so that work may never end.
  virtual void abort() {}

  int rank() const { return rank_; }
  int size() const { return size_; }

 protected:
  Transport(int rank, int size) : rank_(rank), size_(size) {}

 private:
  int rank_;
  int size_;
};

/// For CPU tensors. Point-to-point messages always pass through MPI.
class HostTransport : public Transport {
 public:
  void send_receive(const at::Tensor& sent, int to, const at::Tensor& received, int from) final;

 protected:
  using Message = std::pair<int, at::Tensor>;  // the peer, and contiguous values

  HostTransport(const Channel& channel, Bootstrap* root)
      : Transport(channel.rank(), channel.size()), root_(root) {}
  void batch_send_recv(const std::vector<Message>& sends, const std::vector<Message>& receives);

 private:
  Bootstrap* root_;
};

std::unique_ptr<Transport> single_process_transport();

/// Cuts tensors into pieces that the link carries, so results do not depend on the kind of link.
/// `root` has the same ranks; without it there is no `send_receive`.
std::unique_ptr<Transport> transport_over(Channel& channel, Bootstrap* root);

/// Empty if every rank passes the same text. Otherwise the start of each rank's.
std::vector<std::string> compare(Channel& channel, const std::string& operation);

}  // namespace deepshard::comm

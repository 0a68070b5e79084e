#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/comm/link.h>

#include <memory>
#include <string>
#include <vector>

namespace deepshard::comm {

/// The blocking forms of Group's collectives, on flat tensors.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Empty if every rank passes the same text. Otherwise the start of each rank's.
  virtual std::vector<std::string> compare(const std::string& operation) = 0;

  virtual double reduce_scatter(const at::Tensor& out, const at::Tensor& in, bool accumulate,
                                at::ScalarType wire) = 0;
  virtual void all_gather(const at::Tensor& whole) = 0;
  virtual void all_reduce(const at::Tensor& values) = 0;
  virtual void broadcast(const at::Tensor& values, int root) = 0;
};

std::unique_ptr<Transport> single_process_transport();

/// Cuts tensors into pieces that the link carries, so results do not depend on the kind of link.
std::unique_ptr<Transport> transport_over(Link& link);

}  // namespace deepshard::comm

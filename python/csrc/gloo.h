#pragma once

#include <deepshard/comm/bootstrap/rendezvous.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace deepshard::python {

/// Connects a job's processes through c10d. Gloo carries the data, and the store carries the
/// control messages.
class GlooRendezvous final : public comm::Rendezvous {
 public:
  /// Collective among `size` ranks. Returns a Gloo group whose keys in the store start with
  /// `prefix`.
  using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(const std::string& prefix,
                                                                      int rank, int size)>;

  GlooRendezvous(c10::intrusive_ptr<c10d::Store> store, MakeBackend make_backend, int rank,
                 int size)
      : store_(std::move(store)),
        make_backend_(std::move(make_backend)),
        rank_(rank),
        size_(size) {}

  std::unique_ptr<comm::Bootstrap> connect(comm::Seconds timeout) override;
  bool covers_launch() const override { return true; }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  MakeBackend make_backend_;
  int rank_;
  int size_;
};

}  // namespace deepshard::python

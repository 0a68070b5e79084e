#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <cstddef>
#include <string>

namespace deepshard::device {

/// The NCCL calls that deepshard makes, one to one, so that tests can stand in for the library.
/// Only sums know their elements' type, and communicators are non-blocking.
class Nccl {
 public:
  /// These are values of ncclResult_t. Any other value is an error.
  enum class Result : int { success = 0, remote_error = 6, in_progress = 7 };
  using Id = std::array<std::byte, 128>;
  using Comm = void*;
  /// These are values of ncclDataType_t.
  enum class Type : int { int32 = 2, int64 = 4, fp16 = 6, fp32 = 7, fp64 = 8, bf16 = 9 };

  virtual ~Nccl() = default;

  /// Whether NCCL starts the kernels of all communicators in the order of their calls. Otherwise
  /// communicators that run on different streams may deadlock.
  virtual bool orders_launches() const = 0;

  virtual Result get_unique_id(Id& id) = 0;
  /// Creates a communicator on this thread's current device.
  virtual Result init_rank(Comm& comm, int ranks, const Id& id, int rank) = 0;
  virtual Result get_async_error(Comm comm, Result& state) = 0;
  virtual Result finalize(Comm comm) = 0;
  virtual Result destroy(Comm comm) = 0;
  virtual Result abort(Comm comm) = 0;
  virtual std::string describe(Result result) = 0;

  virtual Result group_start() = 0;
  virtual Result group_end() = 0;
  virtual Result send(const void* data, size_t bytes, int peer, Comm comm, c10::Stream stream) = 0;
  virtual Result receive(void* data, size_t bytes, int peer, Comm comm, c10::Stream stream) = 0;
  /// `bytes` is the size of `input`.
  virtual Result all_gather(const void* input, void* output, size_t bytes, Comm comm,
                            c10::Stream stream) = 0;
  /// `count` is the number of elements of `output`.
  virtual Result reduce_scatter(const void* input, void* output, size_t count, Type type, Comm comm,
                                c10::Stream stream) = 0;
  virtual Result all_reduce(void* data, size_t count, Type type, Comm comm, c10::Stream stream) = 0;
  virtual Result broadcast(void* data, size_t bytes, int root, Comm comm, c10::Stream stream) = 0;
};

}  // namespace deepshard::device

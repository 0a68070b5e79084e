#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/device/memory/pool.h>
#include <deepshard/device/memory/report.h>
#include <deepshard/device/streams.h>

#include <functional>
#include <memory>

namespace deepshard::activation {

/// A copy in flight. It keeps its tensor until the stream that started it has been made to wait.
class Transfer {
 public:
  Transfer(at::Tensor bytes, std::function<void()> wait);
  ~Transfer();
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  /// Orders this thread and its current stream after the copy. Throws Error if that failed.
  void wait();

 private:
  at::Tensor bytes_;
  device::Stream starter_;
  std::function<void()> wait_;
};

/// One tier of memory for kept inputs. Its copies run in the order in which they were started, so a
/// block may be given to another input at any time.
class OffloadTier {
 public:
  using Block = device::Pool::Block;

  /// The tier that the config asks for. `warn` hears of settings that do not do what they promise.
  static std::unique_ptr<OffloadTier> make(const ActivationConfig& config, at::Device where,
                                           const std::function<void(std::string)>& warn);
  virtual ~OffloadTier() = default;

  virtual MemoryTier tier() const = 0;
  virtual std::shared_ptr<const Block> take(int64_t bytes) { return pool_.take(bytes); }
  virtual std::shared_ptr<Transfer> write(const Block& block, const at::Tensor& bytes) = 0;
  virtual std::shared_ptr<Transfer> read(const Block& block, const at::Tensor& bytes) = 0;

  /// Sizes the pool, unless it has a size already.
  void plan(int64_t bytes);
  /// Makes the pool one allocation, if nothing is in it.
  virtual void consolidate();
  virtual int64_t reserved() const { return pool_.reserved(); }

 protected:
  explicit OffloadTier(std::function<at::Tensor(int64_t)> allocate) : pool_(std::move(allocate)) {}

  device::Pool pool_;
};

}  // namespace deepshard::activation

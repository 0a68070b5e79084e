#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <deepshard/activation/store/shelf.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/trace.h>
#include <deepshard/storage/spill_file.h>

namespace deepshard::activation {
namespace {

constexpr const char* kPathKey = "deepshard.activation_offload_path";

std::function<at::Tensor(int64_t)> bytes_with(const at::TensorOptions& options) {
  return [options](int64_t size) { return at::empty({size}, options.dtype(at::kByte)); };
}

class DeviceShelf final : public OffloadTier {
 public:
  DeviceShelf(at::Device where, bool pooled)
      : OffloadTier(bytes_with(where)), where_(where), pooled_(pooled), fence_(where) {}

  MemoryTier tier() const override { return MemoryTier::device; }

  std::shared_ptr<const Block> take(int64_t bytes) override {
    return pooled_ ? pool_.take(bytes)
                   : std::make_shared<Block>(Block{bytes_with(where_)(bytes), 0});
  }

  std::shared_ptr<Transfer> write(const Block& block, const at::Tensor& bytes) override {
    fence_.take();
    block.bytes.copy_(bytes);
    return nullptr;
  }

  std::shared_ptr<Transfer> read(const Block& block, const at::Tensor& bytes) override {
    fence_.take();
    if (bytes.const_data_ptr() != block.bytes.const_data_ptr()) bytes.copy_(block.bytes);
    return nullptr;
  }

 private:
  at::Device where_;
  bool pooled_;
  device::StreamFence fence_;
};

class PinnedShelf final : public OffloadTier {
 public:
  explicit PinnedShelf(at::Device where)
      : OffloadTier(bytes_with(at::TensorOptions().pinned_memory(true))),
        where_(where),
        copies_(device::new_stream(where)) {}
  ~PinnedShelf() override {
    try {
      device::synchronize(copies_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed for good
    }
  }
  PinnedShelf(const PinnedShelf&) = delete;
  PinnedShelf& operator=(const PinnedShelf&) = delete;

  MemoryTier tier() const override { return MemoryTier::host; }

  std::shared_ptr<Transfer> write(const Block& block, const at::Tensor& bytes) override {
    return std::make_shared<Transfer>(bytes, copy(block.bytes, bytes));
  }

  std::shared_ptr<Transfer> read(const Block& block, const at::Tensor& bytes) override {
    return std::make_shared<Transfer>(bytes, copy(bytes, block.bytes));
  }

  void consolidate() override {
    if (pool_.can_consolidate()) device::synchronize(copies_);
    OffloadTier::consolidate();
  }

 private:
  std::function<void()> copy(const at::Tensor& to, const at::Tensor& from) {
    // The compute stream may still be writing the source, or using the target's memory.
    const device::Event computed(device::current_stream(where_));
    const c10::OptionalStreamGuard on_copy_stream(copies_);
    computed.await();
    const TraceSpan span(TraceEvent::Kind::copy, to.is_cpu() ? "to host" : "to device",
                         static_cast<int64_t>(to.nbytes()));
    to.copy_(from, /*non_blocking=*/true);
    return [copied = device::Event(copies_)] { copied.await(); };
  }

  at::Device where_;
  device::Stream copies_;
};

class DiskShelf final : public OffloadTier {
 public:
  explicit DiskShelf(const std::string& folder)
      : OffloadTier([](int64_t) { return at::Tensor(); }), file_(folder, kPathKey) {
    pool_.grow(int64_t{1} << 60);  // the file grows by itself
  }

  MemoryTier tier() const override { return MemoryTier::disk; }
  int64_t reserved() const override { return pool_.reach(); }
  bool is_in_memory() const { return file_.is_in_memory(); }

  std::shared_ptr<Transfer> write(const Block& block, const at::Tensor& bytes) override {
    return track(bytes, file_.write(block.offset, span_of(bytes)));
  }

  std::shared_ptr<Transfer> read(const Block& block, const at::Tensor& bytes) override {
    return track(bytes, file_.read(block.offset, span_of(bytes)));
  }

 private:
  static std::span<std::byte> span_of(const at::Tensor& bytes) {
    return {static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes()};
  }

  static std::shared_ptr<Transfer> track(const at::Tensor& bytes, std::shared_future<void> done) {
    return std::make_shared<Transfer>(bytes, [done = std::move(done)] { done.get(); });
  }

  storage::SpillFile file_;
};

}  // namespace

Transfer::Transfer(at::Tensor bytes, std::function<void()> wait)
    : bytes_(std::move(bytes)),
      starter_(device::current_stream(bytes_.device())),
      wait_(std::move(wait)) {}

Transfer::~Transfer() {
  try {
    const c10::OptionalStreamGuard on_starter(starter_);
    if (wait_) wait_();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no one wants the result
  }
}

void Transfer::wait() {
  if (!wait_) return;
  wait_();
  if (device::current_stream(bytes_.device()) == starter_) wait_ = nullptr;
}

std::unique_ptr<OffloadTier> OffloadTier::make(const ActivationConfig& config, at::Device where,
                                               const std::function<void(std::string)>& warn) {
  if (!config.offload_path.empty() && where.is_cpu()) {
    std::error_code reported_below;
    std::filesystem::create_directories(config.offload_path, reported_below);
    auto disk = std::make_unique<DiskShelf>(config.offload_path);
    if (disk->is_in_memory()) {
      warn(fmt::format("{}: {} is held in memory, so spilling frees none; name a folder on a disk",
                       kPathKey, config.offload_path));
    }
    return disk;
  }
  if (!config.offload_path.empty()) {
    warn(fmt::format(
        "{} has no effect on an accelerator; use activation_checkpointing.cpu_checkpointing",
        kPathKey));
  }
  if (config.offload && !where.is_cpu()) return std::make_unique<PinnedShelf>(where);
  return std::make_unique<DeviceShelf>(where, config.contiguous);
}

void OffloadTier::plan(int64_t bytes) {
  if (pool_.reserved() > 0) return;
  try {
    pool_.grow(bytes);
  } catch (const c10::Error&) {
    fail(
        "there is no room for an arena of {} bytes; lower "
        "activation_checkpointing.number_checkpoints",
        bytes);
  }
}

void OffloadTier::consolidate() {
  if (pool_.can_consolidate()) pool_.consolidate();
}

}  // namespace deepshard::activation

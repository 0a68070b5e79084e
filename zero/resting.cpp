#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <deepshard/common/trace.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/device/streams.h>
#include <deepshard/storage/spill_file.h>
#include <deepshard/zero/resting.h>
#include <fmt/format.h>

#include <bit>
#include <mutex>

namespace deepshard::zero {

/// The last copy to or from some pinned memory. Each follows the one before.
class Traffic {
 public:
  device::Event last() {
    const std::scoped_lock lock(mutex_);
    return last_;
  }

  void note(device::Event copy) {
    const std::scoped_lock lock(mutex_);
    last_ = std::move(copy);
  }

 private:
  std::mutex mutex_;
  device::Event last_;
};

namespace {

class DirectLoan final : public StagedView {
 public:
  explicit DirectLoan(at::Tensor part) : part_(std::move(part)) {}
  at::Tensor get() override { return part_; }

 private:
  at::Tensor part_;
};

/// Between an accelerator and pinned memory, in either direction, on that direction's stream. The
/// host waits only if it is to read the copy.
class CopiedLoan final : public StagedView {
 public:
  /// `traffic` is that of `part`, or null.
  CopiedLoan(at::Tensor part, std::shared_ptr<Traffic> traffic, at::Device where, bool read)
      : part_(std::move(part)),
        traffic_(std::move(traffic)),
        copy_(where.is_cpu() ? device::empty_pinned(part_.sizes(), part_.scalar_type())
                             : at::empty(part_.sizes(), part_.options().device(where))),
        device_(where.is_cpu() ? part_.device() : where),
        starter_(device::current_stream(device_)) {
    if (read) start(copy_, part_);
  }
  /// The allocator may hand the memory to that stream again at once.
  ~CopiedLoan() override {
    try {
      copied_.await(starter_);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed for good
    }
  }
  CopiedLoan(const CopiedLoan&) = delete;
  CopiedLoan& operator=(const CopiedLoan&) = delete;

  at::Tensor get() override {
    copy_.is_cpu() ? copied_.synchronize() : copied_.await();
    return copy_;
  }
  void write_back() override { start(part_, copy_); }
  void finish() override { copied_.await(); }

 private:
  void start(const at::Tensor& to, const at::Tensor& from) {
    const TraceSpan span(TraceEvent::Kind::copy, to.is_cpu() ? "to host" : "to device",
                         static_cast<int64_t>(to.nbytes()));
    const device::Event computed(device::current_stream(device_));
    const device::Stream stream = device::dedicated_stream(
        device_, to.is_cpu() ? device::StreamRole::to_host : device::StreamRole::to_device);
    const c10::OptionalStreamGuard on_lane(stream);
    computed.await();
    if (traffic_) traffic_->last().await();
    to.copy_(from, /*non_blocking=*/true);
    copied_ = device::Event(stream);
    if (traffic_) traffic_->note(copied_);
  }

  at::Tensor part_;
  std::shared_ptr<Traffic> traffic_;
  at::Tensor copy_;
  at::Device device_;
  device::Stream starter_;
  device::Event copied_;
};

class FileLoan final : public StagedView {
 public:
  FileLoan(std::shared_ptr<storage::SpillFile> file, int64_t offset, at::Tensor buffer,
           at::Device where, bool read)
      : file_(std::move(file)), offset_(offset), buffer_(std::move(buffer)), where_(where) {
    if (read) moving_ = file_->read(offset_, bytes());
  }
  ~FileLoan() override {
    if (moving_.valid()) moving_.wait();
  }
  FileLoan(const FileLoan&) = delete;
  FileLoan& operator=(const FileLoan&) = delete;

  at::Tensor get() override {
    finish();
    if (where_.is_cpu()) return buffer_;
    if (!copy_) copy_.emplace(buffer_, traffic_, where_, true);
    return copy_->get();
  }

  void write_back() override {
    if (copy_) {
      copy_->write_back();
      traffic_->last().synchronize();
    }
    moving_ = file_->write(offset_, bytes());
  }
  void finish() override {
    if (moving_.valid()) moving_.get();
  }

 private:
  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(buffer_.data_ptr()), buffer_.nbytes()};
  }

  std::shared_ptr<storage::SpillFile> file_;
  int64_t offset_;
  at::Tensor buffer_;
  std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
  std::optional<CopiedLoan> copy_;
  at::Device where_;
  std::shared_future<void> moving_;
};

}  // namespace

OffloadedTensor::OffloadedTensor(at::Tensor memory, device::MemoryTracker::TrackedBytes tracked)
    : memory_(std::move(memory)),
      size_(memory_.numel()),
      type_(memory_.scalar_type()),
      tracked_(std::move(tracked)) {}

std::shared_ptr<StagedView> OffloadedTensor::fetch(Range range, at::Device where, bool read) const {
  if (file_) {
    const int64_t offset = offset_ + range.begin * static_cast<int64_t>(c10::elementSize(type_));
    const at::Tensor buffer = where.is_cpu() ? at::empty({range.size()}, type_)
                                             : device::empty_pinned({range.size()}, type_);
    return std::make_shared<FileLoan>(file_, offset, buffer, where, read);
  }
  at::Tensor part = memory_.slice(0, range.begin, range.end);
  if (part.device() != where)
    return std::make_shared<CopiedLoan>(std::move(part), traffic_, where, read);
  if (traffic_) traffic_->last().synchronize();
  return std::make_shared<DirectLoan>(std::move(part));
}

void OffloadedTensor::write(const at::Tensor& values) const {
  if (!file_) {
    if (traffic_) traffic_->last().synchronize();
    memory_.copy_(values);
    return;
  }
  FileLoan loan(file_, offset_, values.to(at::kCPU, type_).contiguous(), at::kCPU, false);
  loan.write_back();
  loan.finish();
}

OffloadAllocator::OffloadAllocator(const OffloadConfig& config, std::string_view block,
                                   device::MemoryTracker tracker)
    : to_host_(config.device == OffloadDevice::cpu), tracker_(std::move(tracker)) {
  if (config.device != OffloadDevice::nvme) return;
  file_ = std::make_shared<storage::SpillFile>(
      config.path, fmt::format("zero_optimization.{}.nvme_path", block));
}

OffloadedTensor OffloadAllocator::zeros(int64_t size, const at::TensorOptions& options,
                                        MemoryKind kind) {
  const auto bytes = size * static_cast<int64_t>(options.dtype().itemsize());
  if (!file_) {
    if (offloads(options.device()))
      return pinned_zeros(size, c10::typeMetaToScalarType(options.dtype()), kind);
    return OffloadedTensor(at::empty({size}, options).zero_(),
                           tracker_.track(kind, MemoryTier::device, bytes));
  }
  file_->reserve(file_size_, bytes);
  OffloadedTensor resting;
  resting.file_ = file_;
  resting.offset_ = std::exchange(file_size_, file_size_ + bytes);
  resting.size_ = size;
  resting.type_ = c10::typeMetaToScalarType(options.dtype());
  resting.tracked_ = tracker_.track(kind, MemoryTier::disk, bytes);
  return resting;
}

/// LibTorch rounds each pinned allocation up to a power of two, so tensors share larger ones.
OffloadedTensor OffloadAllocator::pinned_zeros(int64_t size, at::ScalarType type, MemoryKind kind) {
  if (!pinned_) {
    pinned_ = std::make_unique<device::Pool>([total = int64_t{0}](int64_t bytes) mutable {
      const auto slab = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, total / 8)));
      total += slab;
      return device::empty_pinned({slab}, at::kByte);
    });
  }
  const int64_t bytes = size * static_cast<int64_t>(c10::elementSize(type));
  const auto block = pinned_->take(bytes);
  // A block is never used twice, because a copy may outlast its tensor.
  blocks_.push_back(block);
  OffloadedTensor resting(block->bytes.view(type).zero_(),
                          tracker_.track(kind, MemoryTier::host, bytes));
  resting.traffic_ = std::make_shared<Traffic>();
  return resting;
}

OffloadedTensor OffloadAllocator::copy_of(const at::Tensor& values, MemoryKind kind) {
  OffloadedTensor resting = zeros(values.numel(), values.options(), kind);
  resting.write(values);
  return resting;
}

}  // namespace deepshard::zero

#include <ATen/ops/empty.h>
#include <deepshard/device/streams.h>
#include <deepshard/device/trace.h>
#include <deepshard/storage/spill_file.h>
#include <deepshard/zero/resting.h>
#include <fmt/format.h>

namespace deepshard::zero {
namespace {

class DirectLoan final : public Loan {
 public:
  explicit DirectLoan(at::Tensor part) : part_(std::move(part)) {}
  at::Tensor get() override { return part_; }

 private:
  at::Tensor part_;
};

/// Between an accelerator and pinned memory, in either direction.
class CopiedLoan final : public Loan {
 public:
  CopiedLoan(at::Tensor part, at::Device where, bool read)
      : part_(std::move(part)),
        copy_(at::empty(part_.sizes(),
                        at::device(where).dtype(part_.dtype()).pinned_memory(where.is_cpu()))) {
    if (read) start(copy_, part_);
  }
  ~CopiedLoan() override { copied_.synchronize(); }
  CopiedLoan(const CopiedLoan&) = delete;
  CopiedLoan& operator=(const CopiedLoan&) = delete;

  at::Tensor get() override {
    if (copy_.is_cpu()) copied_.synchronize();
    copied_.await();
    return copy_;
  }
  void give_back() override { start(part_, copy_); }
  void finish() override { copied_.synchronize(); }

 private:
  void start(const at::Tensor& to, const at::Tensor& from) {
    const device::TraceSpan span(device::TraceEvent::Kind::copy,
                                 to.is_cpu() ? "to host" : "to device",
                                 static_cast<int64_t>(to.nbytes()));
    to.copy_(from, /*non_blocking=*/true);
    copied_ = device::Mark(device::current_stream(to.is_cpu() ? from.device() : to.device()));
  }

  at::Tensor part_;
  at::Tensor copy_;
  device::Mark copied_;
};

class FileLoan final : public Loan {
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
    if (!copy_.defined()) copy_ = buffer_.to(where_);
    return copy_;
  }
  void give_back() override {
    if (!where_.is_cpu()) buffer_.copy_(copy_);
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
  at::Tensor copy_;
  at::Device where_;
  std::shared_future<void> moving_;
};

}  // namespace

Resting::Resting(at::Tensor memory, device::Ledger::Claim claim)
    : memory_(std::move(memory)),
      size_(memory_.numel()),
      type_(memory_.scalar_type()),
      claim_(std::move(claim)) {}

std::shared_ptr<Loan> Resting::borrow(Range range, at::Device where, bool read) const {
  if (file_) {
    const int64_t offset = offset_ + range.begin * static_cast<int64_t>(c10::elementSize(type_));
    return std::make_shared<FileLoan>(file_, offset, at::empty({range.size()}, type_), where, read);
  }
  at::Tensor part = memory_.slice(0, range.begin, range.end);
  if (part.device() == where) return std::make_shared<DirectLoan>(std::move(part));
  return std::make_shared<CopiedLoan>(std::move(part), where, read);
}

void Resting::write(const at::Tensor& values) const {
  if (!file_) {
    memory_.copy_(values);
    return;
  }
  FileLoan loan(file_, offset_, values.to(at::kCPU, type_).contiguous(), at::kCPU, false);
  loan.give_back();
  loan.finish();
}

Home::Home(const OffloadConfig& config, std::string_view block, device::Ledger ledger)
    : to_host_(config.device == OffloadDevice::cpu), ledger_(std::move(ledger)) {
  if (config.device != OffloadDevice::nvme) return;
  file_ = std::make_shared<storage::SpillFile>(
      config.path, fmt::format("zero_optimization.{}.nvme_path", block));
}

Resting Home::zeros(int64_t size, const at::TensorOptions& options, MemoryKind kind) {
  const auto bytes = size * static_cast<int64_t>(options.dtype().itemsize());
  if (!file_) {
    const bool host = offloads(options.device());
    return Resting(
        at::empty({size}, host ? options.device(at::kCPU).pinned_memory(true) : options).zero_(),
        ledger_.claim(kind, host ? MemoryTier::host : MemoryTier::device, bytes));
  }
  file_->reserve(file_size_, bytes);
  Resting resting;
  resting.file_ = file_;
  resting.offset_ = std::exchange(file_size_, file_size_ + bytes);
  resting.size_ = size;
  resting.type_ = c10::typeMetaToScalarType(options.dtype());
  resting.claim_ = ledger_.claim(kind, MemoryTier::disk, bytes);
  return resting;
}

Resting Home::copy_of(const at::Tensor& values, MemoryKind kind) {
  Resting resting = zeros(values.numel(), values.options(), kind);
  resting.write(values);
  return resting;
}

}  // namespace deepshard::zero

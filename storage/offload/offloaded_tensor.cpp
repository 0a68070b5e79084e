#include <ATen/ops/empty.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/storage/offload/offloaded_tensor.h>
#include <deepshard/storage/offload/spill_file.h>

namespace deepshard::storage {
namespace {

std::span<std::byte> raw_bytes(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

OffloadedTensor::OffloadedTensor(at::Tensor memory, std::shared_ptr<const void> owner,
                                 std::shared_ptr<CopyOrder> order)
    : memory_(std::move(memory)),
      order_(std::move(order)),
      size_(memory_.numel()),
      type_(memory_.scalar_type()),
      owner_(std::move(owner)) {}

OffloadedTensor::OffloadedTensor(std::shared_ptr<SpillFile> file, int64_t offset, int64_t size,
                                 at::ScalarType type, std::shared_ptr<const void> owner)
    : file_(std::move(file)), offset_(offset), size_(size), type_(type), owner_(std::move(owner)) {}

std::shared_ptr<Transfer> OffloadedTensor::copy_to(const at::Tensor& target) const {
  if (!file_) return copy(target, memory_);
  return std::make_shared<Transfer>(target, file_->read(offset_, raw_bytes(target)));
}

std::shared_ptr<Transfer> OffloadedTensor::copy_from(const at::Tensor& source) const {
  if (!file_) return copy(memory_, source);
  return std::make_shared<Transfer>(source, file_->write(offset_, raw_bytes(source)));
}

std::shared_ptr<Transfer> OffloadedTensor::copy(const at::Tensor& to,
                                                const at::Tensor& from) const {
  if (to.device() != from.device()) {
    const bool host_reads = to.is_cpu() && !to.is_same(memory_);
    return std::make_shared<Transfer>(to, from, order_.get(), host_reads);
  }
  if (order_) order_->before_direct_access();
  if (to.const_data_ptr() != from.const_data_ptr()) to.copy_(from);
  return nullptr;
}

std::shared_ptr<StagedView> OffloadedTensor::fetch(Range range, at::Device where, bool read) const {
  OffloadedTensor part = *this;
  if (file_) {
    part.offset_ += range.begin * static_cast<int64_t>(c10::elementSize(type_));
    part.size_ = range.size();
  } else {
    part.memory_ = memory_.slice(0, range.begin, range.end);
    part.size_ = part.memory_.numel();
  }
  return std::make_shared<StagedView>(std::move(part), where, read);
}

at::Tensor OffloadedTensor::read(at::Device where) const { return fetch({0, size_}, where)->get(); }

void OffloadedTensor::write(const at::Tensor& values) const {
  if (file_) return copy_from(values.to(at::kCPU, type_).contiguous())->wait();
  if (order_) order_->before_direct_access();
  memory_.copy_(values);
}

StagedView::StagedView(OffloadedTensor source, at::Device where, bool read)
    : source_(std::move(source)), where_(where) {
  const at::Tensor& memory = source_.memory_;
  if (memory.defined() && memory.device() == where) {
    if (source_.order_) source_.order_->before_direct_access();
    return;
  }
  // Copies from an accelerator to the CPU, and between a file and an accelerator, go through pinned
  // memory.
  const bool is_pinned = memory.defined() ? where.is_cpu() : !where.is_cpu();
  buffer_ = is_pinned ? device::empty_pinned({source_.size()}, source_.type())
                      : at::empty({source_.size()}, at::device(where).dtype(source_.type()));
  if (memory.defined())
    buffer_stream_ = device::current_stream(is_pinned ? memory.device() : where);
  if (read) transfer_ = source_.copy_to(buffer_);
}

at::Tensor StagedView::get() {
  if (!buffer_.defined()) return source_.memory_;
  finish();
  if (!source_.file_ || where_.is_cpu()) return buffer_;
  if (!on_accelerator_)
    on_accelerator_ = std::make_unique<StagedView>(
        OffloadedTensor(buffer_, {}, std::make_shared<CopyOrder>()), where_, true);
  return on_accelerator_->get();
}

void StagedView::write_back() {
  if (!buffer_.defined()) return;
  if (on_accelerator_) {
    on_accelerator_->write_back();
    on_accelerator_->source_.order_->before_direct_access();
  }
  transfer_ = source_.copy_from(buffer_);
  transfer_->release_on(buffer_stream_);
}

void StagedView::finish() {
  if (transfer_) transfer_->wait();
}

}  // namespace deepshard::storage

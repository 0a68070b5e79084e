#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/parallel/pipeline/p2p_channel.h>

namespace deepshard::pipeline {
namespace {

constexpr size_t kMaxPendingSends = 2;
constexpr int64_t kShortHeader = 64;

struct Trait {
  enum : int64_t { defined = 1, needs_gradient = 2, aliased = 4, on_cpu = 8 };
};

/// Encodes a message's header: the header's length, and then each item's traits. A defined item's
/// traits are followed by its type, number of dimensions, sizes and strides.
std::vector<int64_t> header_of(const Message& message) {
  std::vector<int64_t> header{0};
  for (const auto& [tensor, needs_gradient, aliased] : message) {
    header.push_back(tensor.defined() ? Trait::defined : int64_t{0});
    if (!tensor.defined()) continue;
    for (const auto& [trait, applies] : {std::pair{Trait::needs_gradient, needs_gradient},
                                         {Trait::aliased, aliased},
                                         {Trait::on_cpu, tensor.is_cpu()}}) {
      if (applies) header.back() |= trait;
    }
    header.insert(header.end(), {static_cast<int64_t>(tensor.scalar_type()), tensor.dim()});
    header.insert(header.end(), tensor.sizes().begin(), tensor.sizes().end());
    header.insert(header.end(), tensor.strides().begin(), tensor.strides().end());
  }
  header.front() = std::ssize(header);
  return header;
}

Message allocate_message(at::IntArrayRef header, at::Device where) {
  Message message;
  for (size_t at = 1; at < header.size();) {
    const int64_t traits = header[at++];
    Item& item = message.emplace_back(
        Item{{}, (traits & Trait::needs_gradient) != 0, (traits & Trait::aliased) != 0});
    if ((traits & Trait::defined) == 0) continue;
    const auto options = at::device((traits & Trait::on_cpu) != 0 ? at::kCPU : where)
                             .dtype(static_cast<at::ScalarType>(header[at]));
    const size_t rank = header[at + 1];
    item.tensor =
        at::empty_strided(header.slice(at + 2, rank), header.slice(at + 2 + rank, rank), options);
    at += 2 + 2 * rank;
  }
  return message;
}

}  // namespace

P2PChannel::P2PChannel(Group pair, int sender, at::Device where)
    : pair_(std::move(pair)), sender_(sender), where_(where) {}

void P2PChannel::send(Message message, const std::string& label) {
  while (transfers_.size() >= kMaxPendingSends) take();
  start([this, label, outgoing = std::move(message)]() mutable {
    transfer_header(header_of(outgoing), label);
    return Transfer{{}, transfer_values(std::exchange(outgoing, {}), label)};
  });
}

void P2PChannel::flush() {
  while (!transfers_.empty()) take();
}

void P2PChannel::expect(const std::string& label) {
  start([this, label, cpu_options = torch_ext::current_cpu_options()] {
    const std::vector<int64_t> header = transfer_header({}, label);
    const kernels::CpuOptionsGuard same_allocator(
        {.caching_allocator = cpu_options.caching_allocator});
    const Message message = allocate_message(header, where_);
    return Transfer{message, transfer_values(message, label)};
  });
}

Message P2PChannel::take() {
  std::future<Transfer> oldest = std::move(transfers_.front());
  transfers_.pop_front();
  Transfer transfer = oldest.get();
  for (const Work& payload : transfer.payloads) payload.wait();
  return std::move(transfer.message);
}

void P2PChannel::start(std::function<Transfer()> work) {
  if (!has_worker_thread()) {
    std::promise<Transfer> started;
    started.set_value(work());
    return transfers_.push_back(started.get_future());
  }
  const auto task = std::make_shared<std::packaged_task<Transfer()>>(std::move(work));
  transfers_.push_back(task->get_future());
  worker_.post([task] { (*task)(); });
}

std::vector<int64_t> P2PChannel::transfer_header(std::vector<int64_t> header,
                                                 const std::string& label) const {
  const auto pass = [&](int64_t begin, int64_t end) {
    header.resize(std::max(end, std::ssize(header)));
    pair_.broadcast(at::from_blob(&header[begin], {end - begin}, at::kLong), sender_, {label});
  };
  pass(0, kShortHeader);
  if (header.front() > kShortHeader) pass(kShortHeader, header.front());
  header.resize(header.front());
  return header;
}

std::vector<Work> P2PChannel::transfer_values(const Message& message,
                                              const std::string& label) const {
  std::vector<Work> payloads;
  for (const Item& item : message) {
    const at::Tensor& tensor = item.tensor;
    if (tensor.defined() && tensor.numel() > 0)
      payloads.push_back(pair_.broadcast(
          tensor.as_strided({tensor.numel()}, {1}), sender_,
          {.label = label, .background = !has_worker_thread(), .second_stream = sender_ == 1}));
  }
  return payloads;
}

}  // namespace deepshard::pipeline

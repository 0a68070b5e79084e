// This file makes the calls to the CUDA runtime and to NCCL. It holds no logic, because only a GPU
// can run it.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/device/cuda/launch.h>
#include <nccl.h>

#include <bit>
#include <cstdlib>

namespace deepshard::device {
namespace {

static_assert(static_cast<int>(Nccl::Result::success) == ncclSuccess);
static_assert(static_cast<int>(Nccl::Result::remote_error) == ncclRemoteError);
static_assert(static_cast<int>(Nccl::Result::in_progress) == ncclInProgress);
static_assert(static_cast<int>(Nccl::Type::int32) == ncclInt32);
static_assert(static_cast<int>(Nccl::Type::int64) == ncclInt64);
static_assert(static_cast<int>(Nccl::Type::fp16) == ncclFloat16);
static_assert(static_cast<int>(Nccl::Type::fp32) == ncclFloat32);
static_assert(static_cast<int>(Nccl::Type::fp64) == ncclFloat64);
static_assert(static_cast<int>(Nccl::Type::bf16) == ncclBfloat16);

ncclDataType_t raw(Nccl::Type type) { return static_cast<ncclDataType_t>(type); }
cudaStream_t raw(c10::Stream stream) { return c10::cuda::CUDAStream(stream).stream(); }
ncclComm_t raw(Nccl::Comm comm) { return static_cast<ncclComm_t>(comm); }
Nccl::Result ours(ncclResult_t result) { return static_cast<Nccl::Result>(result); }

// NCCL reads the variable once, at the process's first launch, which may be the application's own.
// So it is set when the library is loaded.
constexpr const char* kLaunchOrder = "NCCL_LAUNCH_ORDER_IMPLICIT";
[[gnu::constructor]] void request_launch_order() { setenv(kLaunchOrder, "1", /*replace=*/0); }

class RealNccl final : public Nccl {
 public:
  bool orders_launches() const override {
    int version = 0;
    ncclGetVersion(&version);
    const char* const value = std::getenv(kLaunchOrder);
    return version >= NCCL_VERSION(2, 26, 0) && value != nullptr && std::string_view(value) == "1";
  }

  Result get_unique_id(Id& id) override {
    ncclUniqueId made{};
    const ncclResult_t result = ncclGetUniqueId(&made);
    id = std::bit_cast<Id>(made);
    return ours(result);
  }

  Result init_rank(Comm& comm, int ranks, const Id& id, int rank) override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    auto* const place = reinterpret_cast<ncclComm_t*>(&comm);
    return ours(
        ncclCommInitRankConfig(place, ranks, std::bit_cast<ncclUniqueId>(id), rank, &config));
  }

  Result get_async_error(Comm comm, Result& state) override {
    ncclResult_t found = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(raw(comm), &found);
    state = ours(found);
    return ours(result);
  }

  Result finalize(Comm comm) override { return ours(ncclCommFinalize(raw(comm))); }
  Result destroy(Comm comm) override { return ours(ncclCommDestroy(raw(comm))); }
  Result abort(Comm comm) override { return ours(ncclCommAbort(raw(comm))); }

  std::string describe(Result result) override {
    const std::string last = ncclGetLastError(nullptr);
    return ncclGetErrorString(static_cast<ncclResult_t>(result)) +
           (last.empty() ? "" : "; its last warning was: " + last);
  }

  Result group_start() override { return ours(ncclGroupStart()); }
  Result group_end() override { return ours(ncclGroupEnd()); }

  Result send(const void* data, size_t bytes, int peer, Comm comm, c10::Stream stream) override {
    return ours(ncclSend(data, bytes, ncclUint8, peer, raw(comm), raw(stream)));
  }

  Result receive(void* data, size_t bytes, int peer, Comm comm, c10::Stream stream) override {
    return ours(ncclRecv(data, bytes, ncclUint8, peer, raw(comm), raw(stream)));
  }

  Result all_gather(const void* own, void* all, size_t bytes, Comm comm,
                    c10::Stream stream) override {
    return ours(ncclAllGather(own, all, bytes, ncclUint8, raw(comm), raw(stream)));
  }

  Result reduce_scatter(const void* input, void* output, size_t count, Type type, Comm comm,
                        c10::Stream stream) override {
    return ours(
        ncclReduceScatter(input, output, count, raw(type), ncclSum, raw(comm), raw(stream)));
  }

  Result all_reduce(void* data, size_t count, Type type, Comm comm, c10::Stream stream) override {
    return ours(ncclAllReduce(data, data, count, raw(type), ncclSum, raw(comm), raw(stream)));
  }

  Result broadcast(void* data, size_t bytes, int root, Comm comm, c10::Stream stream) override {
    return ours(ncclBroadcast(data, data, bytes, ncclUint8, root, raw(comm), raw(stream)));
  }
};

// This keeps each device's earlier peak, which resetting LibTorch's statistics would lose.
std::array<std::atomic<int64_t>, C10_COMPILE_TIME_MAX_GPUS> earlier_peaks{};

int64_t recent_peak(c10::DeviceIndex index) {
  constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return c10::cuda::CUDACachingAllocator::getDeviceStats(index).allocated_bytes[kAll].peak;
}

class Cuda final : public Accelerator {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  std::string version() const override {
    int nccl = 0;
    ncclGetVersion(&nccl);
    return c10::str(CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, ", with NCCL ",
                    nccl / 10000, ".", nccl / 100 % 100, ".", nccl % 100);
  }

  int count() const override { return c10::cuda::device_count(); }

  DeviceInfo device_info(c10::DeviceIndex index) const override {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
    return {properties.name, std::string(properties.uuid.bytes, sizeof properties.uuid.bytes),
            static_cast<int64_t>(properties.totalGlobalMem)};
  }

  int64_t peak_bytes(c10::DeviceIndex index) const override {
    return std::max(earlier_peaks.at(index).load(), recent_peak(index));
  }

  int64_t take_peak_bytes(c10::DeviceIndex index) const override {
    const int64_t peak = recent_peak(index);
    earlier_peaks.at(index) = std::max(earlier_peaks.at(index).load(), peak);
    c10::cuda::CUDACachingAllocator::resetPeakStats(index);
    return peak;
  }

  int64_t allocator_retries(c10::DeviceIndex index) const override {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(index).num_alloc_retries;
  }

  int compute_capability(c10::DeviceIndex index) const override {
    int major = 0;
    int minor = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
    return 10 * major + minor;
  }

  void launch(const kernels::gpu::Task& task, int64_t blocks, const Footprint& /*footprint*/,
              c10::Stream stream) const override {
    TORCH_CHECK(blocks <= INT32_MAX, "a kernel cannot have ", blocks, " blocks");
    C10_CUDA_CHECK(kernels::gpu::launch(task, static_cast<unsigned>(blocks), raw(stream)));
  }

  Nccl& nccl() const override { return *nccl_; }

 private:
  Nccl* nccl_ = new RealNccl;
};

}  // namespace

const Accelerator* built_in_accelerator() {
  static const auto* const cuda = new Cuda;  // groups may outlive static objects
  return cuda;
}

}  // namespace deepshard::device

#include <ATen/Context.h>
#include <deepshard/device/algorithm_settings.h>

#include <mutex>

namespace deepshard::device {
namespace {

struct AlgorithmSettings {
  static AlgorithmSettings current() {
    const at::Context& c = at::globalContext();
    return {c.deterministicAlgorithms(), c.deterministicAlgorithmsWarnOnly(),
            c.deterministicCuDNN(),      c.deterministicFillUninitializedMemory(),
            c.benchmarkCuDNN(),          c.allowTF32CuDNN(),
            c.allowTF32CuBLAS()};
  }

  void apply() const {
    at::Context& c = at::globalContext();
    c.setDeterministicAlgorithms(deterministic, warn_only);
    c.setDeterministicCuDNN(deterministic_cudnn);
    c.setDeterministicFillUninitializedMemory(fills_new_tensors);
    c.setBenchmarkCuDNN(benchmark_cudnn);
    c.setAllowTF32CuDNN(tf32_cudnn);
    c.setAllowTF32CuBLAS(tf32_cublas);
  }

  bool deterministic = true;
  bool warn_only = false;
  bool deterministic_cudnn = true;
  bool fills_new_tensors = false;  // which would only cost time
  bool benchmark_cudnn = false;
  bool tf32_cudnn = false;
  bool tf32_cublas = false;
};

/// Counts the live requests, which may end in any order.
struct Requests {
  void apply() const {
    AlgorithmSettings settings = determinism > 0 ? AlgorithmSettings() : before;
    if (determinism == 0 && tf32 > 0) settings.tf32_cublas = settings.tf32_cudnn = true;
    settings.apply();
  }

  std::mutex mutex;
  AlgorithmSettings before;
  int determinism = 0;
  int tf32 = 0;
};

std::shared_ptr<const void> request(int Requests::* count) {
  static auto* const requests = new Requests;  // engines may outlive static objects
  const std::scoped_lock lock(requests->mutex);
  if (requests->determinism + requests->tf32 == 0) requests->before = AlgorithmSettings::current();
  ++(requests->*count);
  requests->apply();
  return {requests, [count](Requests* all) {
            const std::scoped_lock last_lock(all->mutex);
            --(all->*count);
            all->apply();
          }};
}

}  // namespace

std::shared_ptr<const void> require_determinism() { return request(&Requests::determinism); }

std::shared_ptr<const void> allow_tf32() { return request(&Requests::tf32); }

}  // namespace deepshard::device

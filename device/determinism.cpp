#include <ATen/Context.h>
#include <deepshard/device/determinism.h>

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

}  // namespace

std::shared_ptr<const void> require_determinism() {
  static std::mutex mutex;
  static std::weak_ptr<const void> shared;
  const std::scoped_lock lock(mutex);
  if (auto alive = shared.lock()) return alive;
  const std::shared_ptr<const void> token(new AlgorithmSettings(AlgorithmSettings::current()),
                                          [](const AlgorithmSettings* former) {
                                            former->apply();
                                            delete former;
                                          });
  AlgorithmSettings().apply();
  shared = token;
  return token;
}

}  // namespace deepshard::device

#pragma once

#include <deepshard/tests/kernels/both_passes.h>
#include <deepshard/torch_ext/backend_kernels.h>

namespace deepshard::kernels::cpu {

/// Fails the test unless our kernel computes a call of `Op` while this exists. A comparison with
/// LibTorch would also pass if the kernel left every call to LibTorch.
template <class Op, class Schema = typename Op::schema>
class ExpectOurKernel;

template <class Op, class Result, class... Args>
class ExpectOurKernel<Op, Result(Args...)> {
 public:
  ExpectOurKernel() {
    const CpuOptionsGuard installs_the_kernels(our_layers());
    count_ = 0;
    kernel_ = Kernel::on_cpu.exchange(counted);
  }
  ~ExpectOurKernel() {
    Kernel::on_cpu = kernel_;
    if (supported_gemms().empty()) return;
    EXPECT_GT(count_, 0) << Op::name << " was left to LibTorch";
  }
  ExpectOurKernel(const ExpectOurKernel&) = delete;
  ExpectOurKernel& operator=(const ExpectOurKernel&) = delete;

 private:
  using Kernel = torch_ext::backend::Kernel<Op>;

  static std::optional<std::remove_reference_t<Result>> counted(Args... args) {
    auto result = kernel_ != nullptr ? kernel_(std::forward<Args>(args)...) : std::nullopt;
    count_ += result.has_value();
    return result;
  }

  static inline typename Kernel::Override kernel_ = nullptr;
  static inline int64_t count_ = 0;
};

}  // namespace deepshard::kernels::cpu

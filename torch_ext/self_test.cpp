#include <ATen/ThreadLocalState.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/flop_counter.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <deepshard/torch_ext/self_test.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/torch_ext/versions.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/version.h>

#include <array>
#include <future>
#include <mutex>

namespace deepshard::torch_ext {
namespace {
namespace probes {

at::Tensor matrix() { return at::arange(1, 7, at::kFloat).view({2, 3}).clone(); }
at::Tensor parameter() { return matrix().requires_grad_(); }

/// Lists the operators that it sees, and gives them `result` if that is defined.
struct ListingMode final : DispatchMode {
  void dispatch(OperatorCall& call) override {
    names.push_back(name_of(call.op()));
    result.defined() ? call.set_result(result) : call.run();
  }

  std::vector<std::string> names;
  at::Tensor result;
};

bool execution_context() {
  std::optional<at::ThreadLocalState> captured;
  {
    const ContextGuard guard([](ExecutionContext& context) { context.loss_weight = 3; });
    captured.emplace();
  }
  if (ExecutionContext::current().loss_weight != 1) return false;
  const at::ThreadLocalStateGuard restored(*captured);
  return ExecutionContext::current().loss_weight == 3;
}

bool dispatch_modes() {
  const at::Tensor input = matrix();
  const at::Tensor weight = parameter();
  intercept_dtypes([](const c10::OperatorName& op) { return op.name == "aten::linear"; });
  ListingMode mode;
  const DispatchModeGuard observing(mode);
  const DispatchModeGuard casting(DispatchLevel::dtype, &mode);
  // Both levels come before autograd, where `linear` would be taken apart.
  return at::linear(input, weight).requires_grad() &&
         mode.names == std::vector<std::string>(2, "aten::linear");
}

bool backend_kernels() {
  const at::Tensor weight = parameter();
  ListingMode mode;
  mode.result = at::zeros({2, 2}, at::kFloat);
  const DispatchModeGuard guard(DispatchLevel::matmul, &mode);
  const at::Tensor output = at::linear(matrix(), weight);
  return output.requires_grad() && !output.any().item<bool>() &&
         mode.names == std::vector<std::string>{"aten::mm"};
}

bool saved_tensor_hooks() {
  const at::Tensor weight = parameter();
  const SavedTensorHooksGuard doubling([](const at::Tensor& saved) -> UnpackHook {
    return [value = saved.tensor_data()] { return value.mul(2); };
  });
  return torch::autograd::grad({weight.mul(matrix()).sum()}, {weight})[0].equal(matrix().mul(2));
}

struct OneGradient final : GradientSink {
  bool belongs_elsewhere(const at::Tensor& /*leaf*/) const override { return false; }
  bool accepts_in_place(size_t /*param*/) const override { return true; }
  Slot open(size_t /*param*/) override { return {gradient, false}; }
  void complete(size_t /*param*/) override { ++completions; }
  int ranks() const override { return 1; }
  void expect_collectives(size_t /*count*/) override {}

  at::Tensor gradient = at::zeros({2, 3}, at::kFloat);
  int completions = 0;
};

bool backward_pass() {
  const at::Tensor weight = parameter();
  const at::Tensor rows = at::embedding(weight, at::ones({2}, at::kLong));
  const at::Tensor loss =
      at::linear(rows, weight).add(at::linear(rows, weight, rows[0].slice(0, 1))).sum();
  OneGradient sink;
  BackwardPass(loss, {&weight, 1}, sink).run({}, /*retain_graph=*/true);
  return sink.completions == 1 && !weight.grad().defined() &&
         sink.gradient.equal(torch::autograd::grad({loss}, {weight})[0]);
}

bool storages() {
  const at::Tensor tensor = matrix();
  const at::Tensor row = tensor[1];
  free_storage(tensor.storage(), "freed");
  bool refused = false;
  try {
    row.const_data_ptr();
  } catch (const c10::Error&) {
    refused = is_freed(row);
  }
  rebind_storage_permanently(tensor.storage(), at::ones({6}, at::kFloat));
  return refused && !is_sharded(row) && row.sum().item<float>() == 3;
}

bool version_counters() {
  const at::Tensor tensor = matrix();
  const VersionStamp stamp(tensor);
  const bool was_edited = stamp.edited();
  mark_written(tensor[0]);
  return !was_edited && stamp.edited();
}

bool cpu_allocator() {
  constexpr int64_t kBytes = 1 << 16;
  install_allocator();
  const ContextGuard guard([](ExecutionContext& context) { context.cpu.caching_allocator = true; });
  if (tensor_arena().owns(at::empty({kBytes}, at::kByte).const_data_ptr())) return true;
  // Under a tight `ulimit -v` the arena has no addresses, and rightly passes everything on.
  void* block = tensor_arena().allocate(kBytes);
  if (block != nullptr) tensor_arena().release(block);
  return block == nullptr;
}

bool flop_counter() {
  double total = 0;
  const FlopCounter counter({[](const at::Tensor&) {}, [&](double flops) { total += flops; }});
  at::linear(matrix(), matrix());
  return total == 2 * 2 * 3 * 2;
}

struct Probe {
  const char* name;
  bool (*passes)();
};

// The probes are in the order of Hook's values.
constexpr std::array kAll{Probe{"thread-local state", execution_context},
                          Probe{"dispatch keys above autograd", dispatch_modes},
                          Probe{"kernels below autograd", backend_kernels},
                          Probe{"saved-tensor hooks", saved_tensor_hooks},
                          Probe{"autograd graph", backward_pass},
                          Probe{"storages", storages},
                          Probe{"version counters", version_counters},
                          Probe{"CPU allocator", cpu_allocator},
                          Probe{"RecordFunction callbacks", flop_counter}};

void run(const Probe& probe) {
  std::string cause = "a wrong result";
  try {
    // A new thread has none of the caller's modes.
    if (std::async(std::launch::async, probe.passes).get()) return;
  } catch (const c10::Error& fault) {
    cause = fault.msg();
  }
  fail("deepshard's self-test of LibTorch's {} has failed with {}; LibTorch " TORCH_VERSION
       " or another extension in this process does not behave as deepshard needs. Use a version "
       "that docs/design/libtorch-hooks.md lists",
       probe.name, cause);
}

}  // namespace probes
}  // namespace

void self_test(std::initializer_list<Hook> hooks) {
  static std::mutex mutex;
  static std::array<bool, probes::kAll.size()> passed{};
  const std::scoped_lock lock(mutex);
  for (const Hook hook : hooks) {
    const auto index = static_cast<size_t>(hook);
    if (!passed[index]) probes::run(probes::kAll[index]);
    passed[index] = true;
  }
}

}  // namespace deepshard::torch_ext

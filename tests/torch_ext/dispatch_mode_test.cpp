#include <deepshard/activation/checkpoint.h>
#include <deepshard/torch_ext/context_snapshot.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/self_test.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <future>

namespace deepshard::torch_ext {
namespace {

using Names = std::vector<std::string>;

struct Signing final : DispatchMode {
  Signing(std::string its_name, Names& shared) : name(std::move(its_name)), log(shared) {}
  void dispatch(OperatorCall& call) override {
    log.push_back(name);
    call.run();
  }

  std::string name;
  Names& log;
};

TEST(LibTorchHooks, AllPassTheirSelfTestUnderAnyModeOfTheCaller) {
  const c10::InferenceMode inference;
  const at::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_NO_THROW(self_test({Hook::execution_context, Hook::dispatch_modes, Hook::backend_kernels,
                             Hook::saved_tensor_hooks, Hook::backward_pass, Hook::storages,
                             Hook::version_counters, Hook::cpu_allocator, Hook::flop_counter}));
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(before));
}

TEST(DispatchModes, InterceptACallInTheOrderOfTheirLevels) {
  const at::Tensor x = torch::ones({2, 2});
  intercept_dtypes([](const c10::OperatorName& op) { return op.name == "aten::mm"; });
  Names log;
  Signing matmul("matmul", log);
  Signing dtype("dtype", log);
  Signing linear("linear", log);
  Signing outer("outer", log);
  Signing inner("inner", log);
  Signing parameters("parameters", log);
  const DispatchModeGuard a(DispatchLevel::matmul, &matmul);
  const DispatchModeGuard b(DispatchLevel::dtype, &dtype);
  const DispatchModeGuard c(DispatchLevel::linear, &linear);
  const DispatchModeGuard d(outer);
  const DispatchModeGuard e(inner);
  const DispatchModeGuard f(DispatchLevel::parameters, &parameters);
  x.mm(x);
  EXPECT_EQ(std::exchange(log, {}),
            (Names{"parameters", "outer", "inner", "linear", "dtype", "matmul"}));

  const NoDispatchGuard hidden;
  x.neg();
  EXPECT_EQ(std::exchange(log, {}), Names{});
  const DispatchModeGuard again(inner);
  x.neg();
  EXPECT_EQ(log, (Names{"parameters", "inner", "linear"}));
}

TEST(ExecutionContext, AnotherThreadInheritsTheSettingsButNotTheObservers) {
  const at::Tensor x = torch::ones({2});
  Names log;
  Signing observer("observer", log);
  Signing linear("linear", log);
  const DispatchModeGuard a(observer);
  const DispatchModeGuard b(DispatchLevel::linear, &linear);
  auto owner = std::async(std::launch::async, [&, state = at::ThreadLocalState()] {
    const at::ThreadLocalStateGuard inherited(state);
    x.neg();
    return owner_thread();
  });
  EXPECT_EQ(owner.get(), std::this_thread::get_id());
  EXPECT_EQ(log, Names{"linear"});
}

TEST(ExecutionContext, ARecomputationRunsInTheContextOfItsForward) {
  const at::Tensor x = torch::ones({2}, torch::requires_grad());
  std::vector<std::tuple<double, bool, int>> seen;
  const auto region = unchecked_captures([&](const at::Tensor& input) {
    const ExecutionContext& context = ExecutionContext::current();
    seen.emplace_back(context.loss_weight, context.checkpointing, context.cpu.threads);
    return input.sin();
  });
  at::Tensor loss;
  {
    const ContextGuard forward([](ExecutionContext& context) {
      context.loss_weight = 5;
      context.cpu.threads = 1;
    });
    loss = checkpoint(region, x).sum();
  }
  const ContextGuard backward([](ExecutionContext& context) { context.checkpointing = false; });
  loss.backward();
  EXPECT_EQ(seen, std::vector(2, std::tuple(5.0, true, 1)));
  EXPECT_TRUE(x.grad().equal(x.cos()));
}

TEST(SavedTensorBackends, CheckpointingGoesThroughTheOneThatIsSet) {
  struct : SavedTensorBackend {
    void push(const PackHook& pack) override {
      autograd_engine_backend().push(pack);
      ++pushes;
    }
    void pop() noexcept override {
      autograd_engine_backend().pop();
      ++pops;
    }
    int pushes = 0;
    int pops = 0;
  } counting;
  self_test({Hook::saved_tensor_hooks});
  const at::Tensor x = torch::ones({2}, torch::requires_grad());
  SavedTensorBackend& before = set_saved_tensor_backend(counting);
  checkpoint([](const at::Tensor& input) { return input.sin(); }, x).sum().backward();
  set_saved_tensor_backend(before);
  EXPECT_EQ(counting.pushes, 2);  // the forward, and the recomputation
  EXPECT_EQ(counting.pops, 2);
  EXPECT_TRUE(x.grad().equal(x.cos()));
}

}  // namespace
}  // namespace deepshard::torch_ext

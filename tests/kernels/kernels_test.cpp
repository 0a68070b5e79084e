#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/optimizer.h>
#include <deepshard/tests/support/expect.h>

#include <array>

namespace deepshard::kernels::cpu {
namespace {

using at::Tensor;
using testing::close;
using testing::identical;

constexpr int64_t kLength = 1003;
constexpr std::array kTypes{at::kFloat, at::kBFloat16};

TEST(Kernels, EveryInstructionSetSumsAsLibTorchDoes) {
  at::manual_seed(1);
  for (const Kernels* set : supported_kernels()) {
    for (const auto from : kTypes) {
      for (const auto to : kTypes) {
        const Tensor parts = (at::randn({3, kLength}) * 1e20).to(from);
        const Tensor out = (at::randn({kLength}) * 1e20).to(to);
        const Tensor wide = parts.to(at::kFloat);
        const Tensor expected = out.clone();
        expected.slice(0, 5, 1000).copy_((wide[0] + wide[1] + wide[2] + out).slice(0, 5, 1000));
        const std::array<const void*, 3> rows{parts[0].data_ptr(), parts[1].data_ptr(),
                                              parts[2].data_ptr()};
        const double squares = set->sum(
            {out.data_ptr(), to == at::kBFloat16, true, rows.data(), 3, from == at::kBFloat16}, 5,
            1000);
        EXPECT_TRUE(identical(out, expected)) << set->name;
        EXPECT_NEAR(squares / out.slice(0, 5, 1000).to(at::kDouble).square().sum().item<double>(),
                    1, 1e-12);
      }
    }
  }
}

UpdateOperands random_operands(at::ScalarType weights, at::ScalarType gradient) {
  at::manual_seed(2);
  const Tensor master = at::randn({kLength});
  return {master.to(weights), weights == at::kFloat ? Tensor() : master,
          at::randn({kLength}).to(gradient), at::randn({kLength}).abs(),
          at::randn({kLength}).square()};
}

template <class Scalar>
constexpr Coefficients<Scalar> kFactors{0.5, 0.125, 0.875, 0.25,   0.75, 0.25,
                                        0.5, 0.5,   1.5,   0.0625, 0,    true};

void expect_alike(Rule rule, at::ScalarType weights, at::ScalarType gradient) {
  const UpdateOperands slow = random_operands(weights, gradient);
  update(rule, slow, std::vector<Segment>{{3, 1001, kFactors<double>}}, {}, false);
  const bool mixed = weights != at::kFloat;
  Tensor portable;
  for (const Kernels* set : supported_kernels()) {
    SCOPED_TRACE(set->name);
    const UpdateOperands fast = random_operands(weights, gradient);
    const Tensor& master = mixed ? fast.master : fast.weights;
    set->update(
        {rule, kFactors<float>, master.data_ptr<float>(), mixed ? fast.weights.data_ptr() : nullptr,
         fast.gradient.data_ptr(), gradient == at::kBFloat16, fast.first.data_ptr<float>(),
         fast.second.data_ptr<float>()},
        3, 1001);
    EXPECT_TRUE(close(master, mixed ? slow.master : slow.weights, 1e-6));
    EXPECT_TRUE(close(fast.first, slow.first, 1e-6));
    EXPECT_TRUE(close(fast.second, slow.second, 1e-6));
    EXPECT_TRUE(identical(fast.weights, master.to(weights)));
    if (!portable.defined()) portable = master;
    EXPECT_TRUE(identical(master, portable));
  }
}

TEST(Kernels, EveryInstructionSetUpdatesAsTheOperatorsDo) {
  using enum Rule;
  for (const Rule rule : {sgd, momentum, adam, adagrad, lion, lamb_measure, lamb_apply}) {
    for (const auto weights : kTypes) {
      for (const auto gradient : kTypes) expect_alike(rule, weights, gradient);
    }
  }
}

TEST(Threads, RanksShareTheCoresThatTheyMayUse) {
  const CoreSet eight(0xFF);
  EXPECT_EQ(thread_share(eight, std::vector(2, eight), 1e9), 4);
  EXPECT_EQ(thread_share(eight, std::vector(3, eight), 1e9), 2);
  EXPECT_EQ(thread_share(eight, std::vector(20, eight), 1e9), 1);
  EXPECT_EQ(thread_share(eight, std::vector{eight, eight << 8}, 1e9), 8);
  EXPECT_EQ(thread_share(eight, std::vector(2, eight), 4), 2);
}

}  // namespace
}  // namespace deepshard::kernels::cpu

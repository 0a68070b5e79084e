#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>
#include <deepshard/kernels/cpu/matrix_library.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/tests/support/expect.h>
#include <fmt/format.h>

#include <random>

namespace deepshard::kernels::cpu {
namespace {

using at::Tensor;
using testing::close;
using testing::identical;

/// A random matrix inside a frame of NaNs, which shows any stray read or write.
struct Framed {
  Framed(int64_t rows, int64_t columns, bool by_columns, at::ScalarType type = at::kFloat)
      : frame(by_columns ? at::full({columns + 2, rows + 2}, NAN, type).t()
                         : at::full({rows + 2, columns + 2}, NAN, type)),
        values(frame.slice(0, 1, -1).slice(1, 1, -1).normal_()) {}

  bool intact() const {
    return frame.isnan().sum().item<int64_t>() == frame.numel() - values.numel();
  }

  Tensor frame;
  Tensor values;
};

void expect_right_products(int64_t m, int64_t n, int64_t k, unsigned orders) {
  SCOPED_TRACE(fmt::format("{} x {} x {}, orders {}", m, n, k, orders));
  const Tensor a = Framed(m, k, (orders & 1) != 0).values;
  const Tensor b = Framed(k, n, (orders & 2) != 0).values;
  const Tensor bias = at::randn({n});
  const Tensor product = a.to(at::kDouble).mm(b.to(at::kDouble));
  EXPECT_TRUE(close(a.mm(b), product, 1e-5));
  EXPECT_TRUE(close(bias.addmm(a, b), product + bias, 1e-5));
  EXPECT_TRUE(close(bias.addmm(a, b, 2, 3), 3 * product + 2 * bias, 1e-5));
  Framed out(m, n, (orders & 4) != 0);
  const Tensor sum = product + out.values;
  EXPECT_TRUE(close(out.values.addmm_(a, b), sum, 1e-5));
  out.values.fill_(NAN);
  EXPECT_TRUE(close(at::mm_out(out.values, a, b), product, 1e-5));
  EXPECT_TRUE(out.intact());
}

TEST(MatrixLibraries, MultiplyAnyShapeInAnyOrder) {
  using enum MatrixLibrary;
  for (const MatrixLibrary library : {automatic, builtin}) {
    if (!is_available(library)) continue;
    const CpuOptionsGuard scope({.matrix_library = library});
    at::manual_seed(1);
    std::mt19937 random(1);
    const auto side = [&] { return static_cast<int64_t>(1 + random() % (4U << random() % 8)); };
    for (unsigned trial = 0; trial < 160; ++trial) {
      const int64_t m = side();
      const int64_t n = side();
      expect_right_products(m, n, side(), trial % 8);
    }
    for (unsigned orders = 0; orders < 8; ++orders) {
      expect_right_products(4301, 50, 270, orders);
      expect_right_products(35, 2100, 128, orders);
      expect_right_products(33, 49, 6500, orders);
    }
  }
}

/// Small whole numbers sum exactly in fp32, so one rounding leaves no choice of result.
TEST(MatrixLibraries, Bf16MatmulsAreSummedInFp32AndRoundedOnce) {
  if (bf16_gemm() == nullptr) GTEST_SKIP();
  const CpuOptionsGuard scope({.matrix_library = MatrixLibrary::builtin});
  at::manual_seed(1);
  const auto check = [](int64_t m, int64_t n, int64_t k, unsigned orders) {
    SCOPED_TRACE(fmt::format("{} x {} x {}, orders {}", m, n, k, orders));
    const Tensor a = Framed(m, k, (orders & 1) != 0, at::kBFloat16).values.random_(-8, 9);
    const Tensor b = Framed(k, n, (orders & 2) != 0, at::kBFloat16).values.random_(-8, 9);
    const Tensor bias = at::randn({n}, at::kBFloat16).random_(-8, 9);
    const Tensor product = a.to(at::kFloat).mm(b.to(at::kFloat));
    EXPECT_TRUE(identical(bias.addmm(a, b), (product + bias).to(at::kBFloat16)));
    Framed out(m, n, (orders & 4) != 0, at::kBFloat16);
    const Tensor sum = product + out.values.random_(-8, 9);
    EXPECT_TRUE(identical(out.values.addmm_(a, b), sum.to(at::kBFloat16)));
    EXPECT_TRUE(identical(at::mm_out(out.values.fill_(NAN), a, b), product.to(at::kBFloat16)));
    EXPECT_TRUE(out.intact());
  };
  std::mt19937 random(3);
  const auto side = [&] { return static_cast<int64_t>(2 + random() % (4U << random() % 9)); };
  for (unsigned trial = 0; trial < 160; ++trial) {
    const int64_t m = side();
    const int64_t n = side();
    check(m, n, side(), trial % 8);
  }
  for (const unsigned orders : {0, 3, 5}) {
    check(4301, 50, 271, orders);
    check(35, 2100, 129, orders);
    check(33, 49, 13001, orders);
    check(530, 2100, 2051, orders);
  }
}

TEST(MatrixLibraries, EveryInstructionSetGivesTheSameBits) {
  const Tensor scratch = at::full({kGemmScratch}, NAN);
  const auto operand = [](const Tensor& t) {
    return Operand{t.const_data_ptr<float>(), t.stride(0), t.stride(1)};
  };
  std::mt19937 random(2);
  for (unsigned trial = 0; trial < 200; ++trial) {
    const int64_t m = 2 + static_cast<int64_t>(random() % 70);
    const int64_t n = 2 + static_cast<int64_t>(random() % 500);
    const int64_t k = 2 + static_cast<int64_t>(random() % 600);
    const Tensor a = Framed(m, k, (trial & 1) != 0).values;
    const Tensor b = Framed(k, n, (trial & 2) != 0).values;
    const Tensor start = at::randn({m, n});
    Tensor first;
    for (const GemmKernel kernel : supported_gemms()) {
      const Framed c(m, n, false);
      c.values.copy_(start);
      kernel({m, n, k, operand(a), operand(b), c.values.data_ptr<float>(), c.values.stride(0), true,
              nullptr},
             scratch.data_ptr<float>());
      if (!first.defined()) first = c.values;
      ASSERT_TRUE(c.intact());
      ASSERT_TRUE(close(c.values, start.addmm(a, b), 1e-5));
      ASSERT_TRUE(identical(c.values, first));
    }
  }
}

TEST(MatrixLibraries, TheBuiltinResultDoesNotDependOnTheThreads) {
  if (!is_available(MatrixLibrary::builtin)) GTEST_SKIP();
  const CpuOptionsGuard scope({.matrix_library = MatrixLibrary::builtin});
  const Tensor a = at::randn({100, 700});
  const Tensor b = at::randn({700, 500});
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const Tensor alone = a.mm(b);
  at::set_num_threads(3);
  EXPECT_TRUE(identical(a.mm(b), alone));
  at::set_num_threads(threads);
}

TEST(MatrixLibraries, LeaveLibTorchsErrorsAlone) {
  const CpuOptionsGuard scope({.matrix_library = MatrixLibrary::automatic});
  const Tensor a = at::randn({64, 65});
  EXPECT_TRUE(testing::fails_with("cannot be multiplied", [&] { a.mm(a); }));
  EXPECT_TRUE(testing::fails_with("same dtype", [&] { a.mm(a.t().to(at::kDouble)); }));
}

}  // namespace
}  // namespace deepshard::kernels::cpu

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>
#include <deepshard/kernels/cpu/matmul.h>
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
  EXPECT_TRUE(close(out.values.addmm(a, b), sum, 1e-5));
  EXPECT_TRUE(close(at::stack({a, -a}).bmm(b.expand({2, k, n}))[1], -product, 1e-5));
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
  if (!is_available(MatrixLibrary::builtin)) GTEST_SKIP();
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
    const Framed wide(m, n, (orders & 4) != 0);
    EXPECT_TRUE(matmul_into_fp32(wide.values, a, b, false));
    EXPECT_TRUE(matmul_into_fp32(wide.values, a, b, true));
    EXPECT_TRUE(identical(wide.values, 2 * product));
    EXPECT_TRUE(wide.intact());
  };
  std::mt19937 random(3);
  const auto side = [&] { return static_cast<int64_t>(2 + random() % (4U << random() % 9)); };
  for (unsigned trial = 0; trial < 160; ++trial) {
    const int64_t m = side();
    const int64_t n = side();
    check(m, n, side(), trial % 8);
  }
  for (const unsigned orders : {0, 3, 5}) {
    check(4301, 50, 771, orders);
    check(35, 2100, 129, orders);
    check(33, 49, 13001, orders);
    check(9, 250, 33001, orders);
  }
  check(2750, 400, 1537, 1);
}

TEST(MatrixLibraries, EveryInstructionSetGivesTheSameBits) {
  const Tensor scratch = at::full({kGemmScratch}, NAN);
  std::mt19937 random(2);
  for (unsigned trial = 0; trial < 200; ++trial) {
    const int64_t m = 2 + static_cast<int64_t>(random() % 70);
    const int64_t n = 2 + static_cast<int64_t>(random() % 500);
    const int64_t k = 2 + static_cast<int64_t>(random() % 600);
    const Tensor a = Framed(m, k, (trial & 1) != 0).values;
    const Tensor b = Framed(k, n, (trial & 2) != 0).values;
    const Tensor start = at::randn({m, n});
    Tensor first;
    for (const GemmKernels* kernels : supported_gemms()) {
      const Framed c(m, n, false);
      c.values.copy_(start);
      kernels->multiply(
          {m, n, k, matrix_of(a), matrix_of(b), matrix_of(c.values), matrix_of(c.values)},
          scratch.data_ptr<float>(), false);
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
  // A thread's part may be thin enough for the other path.
  EXPECT_TRUE(identical(a.slice(0, 0, 5).mm(b), alone.slice(0, 0, 5)));
  EXPECT_TRUE(identical(a.mm(b.slice(1, 0, 13)), alone.slice(1, 0, 13)));
}

TEST(MatrixLibraries, ASharedInputIsPackedAgainOnceItMayHaveChanged) {
  if (!is_available(MatrixLibrary::builtin)) GTEST_SKIP();
  for (const int threads : {1, 3}) {
    const CpuOptionsGuard scope({.matrix_library = MatrixLibrary::builtin, .threads = threads});
    const Tensor x = at::empty({200, 200});
    const std::array weights{at::randn({200, 300}), at::randn({200, 60}), at::randn({200, 8})};
    const auto products = [&] {
      std::vector<Tensor> all;
      for (const size_t i : {0, 1, 2, 1, 0}) all.push_back(x.mm(weights[i]));
      for (const Tensor& other : {x.t(), x.slice(0, 0, 99), x * 2, x})
        all.push_back(other.mm(weights[0]));
      return all;
    };
    for (int round = 0; round < 2; ++round) {
      x.normal_();
      const std::vector<Tensor> found = [&] {
        const SharedInputGuard shared(x);
        return products();
      }();
      EXPECT_TRUE(identical(found, products()));
    }
  }
}

TEST(MatrixLibraries, TheLogitsGradientMayHaveRowsOfZeros) {
  if (!is_available(MatrixLibrary::builtin)) GTEST_SKIP();
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const Tensor gradient = at::randn({21, 8201}, type);
    gradient.slice(0, 0, {}, 2).mul_(0);
    gradient[4][8200] = 50;  // the only element of its row
    const Tensor weight = at::randn({8201, 20}, type);
    const Tensor hidden = at::randn({21, 20}, type);
    const auto products = [&](at::ScalarType as) {
      const Tensor g = gradient.to(as);
      return std::array{g.mm(weight.to(as)), g.t().mm(hidden.to(as)), hidden.to(as).t().mm(g),
                        weight.to(as, false, true).addmm_(g.t(), hidden.to(as))};
    };
    const auto expected = products(at::kDouble);
    const CpuOptionsGuard scope({.matrix_library = MatrixLibrary::builtin});
    static int64_t selections = 0;
    selections = 0;
    const at::CallbackHandle counter = at::addThreadLocalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
          selections += std::string_view(call.name()) == "aten::index_select";
          return nullptr;
        }));
    for (size_t i = 0; const Tensor& found : products(type))
      EXPECT_TRUE(close(found, expected[i++], type == at::kFloat ? 1e-5 : 4e-3));
    at::removeCallback(counter);
    // The first product selects the rows of one operand, and the others those of both.
    EXPECT_EQ(selections, 7);
    // Each of these meets a row of zeros.
    weight[5][1].fill_(INFINITY);
    hidden[0][1].fill_(INFINITY);
    const auto with_nans = products(at::kDouble);
    for (size_t i = 0; const Tensor& found : products(type))
      EXPECT_TRUE(found.isnan().equal(with_nans[i++].isnan()));
  }
}

TEST(MatrixLibraries, TheChoiceFollowsFromWhatTheProcessorCanDo) {
  using enum MatrixLibrary;
  const MatmulAbilities generic_blas{
      .avx2 = true, .avx512 = true, .amx = false, .tuned_blas = false};
  const MatmulAbilities tuned_blas{.avx2 = true, .avx512 = true, .amx = false, .tuned_blas = true};
  const MatmulAbilities amx{.avx2 = true, .avx512 = true, .amx = true, .tuned_blas = true};
  for (const int64_t rows : {8, 128, 1024}) {
    for (const bool bf16 : {false, true}) {
      const MatmulShape shape{rows, 3072, 768, bf16};
      EXPECT_EQ(choose_library(shape, generic_blas, 1), builtin);
      EXPECT_EQ(choose_library(shape, tuned_blas, 1), bf16 || rows == 128 ? builtin : libtorch);
      EXPECT_EQ(choose_library(shape, amx, 1), libtorch);
      EXPECT_EQ(choose_library(shape, {}, 1), libtorch);
    }
  }
}

TEST(MatrixLibraries, LeaveLibTorchsErrorsAlone) {
  const CpuOptionsGuard scope({.matrix_library = MatrixLibrary::automatic});
  const Tensor a = at::randn({64, 65});
  EXPECT_TRUE(testing::fails_with("cannot be multiplied", [&] { a.mm(a); }));
  EXPECT_TRUE(testing::fails_with("same dtype", [&] { a.mm(a.t().to(at::kDouble)); }));
}

}  // namespace
}  // namespace deepshard::kernels::cpu

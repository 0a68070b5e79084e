// The accelerator's kernels, held to the CPU's bits and to LibTorch's operators.
#include <ATen/ATen.h>
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/optimizer.h>
#include <deepshard/kernels/reduce.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>

namespace deepshard::kernels {
namespace {

using at::Tensor;
using testing::close;
using testing::identical;
using testing::test_device;

constexpr std::array kGridTypes{at::kFloat, at::kBFloat16, at::kHalf};

Tensor on_device(const Tensor& values) {
  return values.defined() ? values.to(test_device()) : values;
}

TEST(AcceleratorKernels, SumAsTheCpuDoes) {
  at::manual_seed(1);
  for (const auto from : kGridTypes) {
    for (const auto to : kGridTypes) {
      for (const auto& [count, length] : {std::pair{1, 1}, {2, 2048}, {11, 5001}}) {
        const Tensor rows = (at::randn({count, length}) * 100).to(from);
        const Tensor expected = at::randn({length}).to(to);
        const Tensor out = on_device(expected);
        const Tensor squares = at::ones({}, at::kDouble);
        const Tensor found = on_device(squares);
        sum_rows(expected, rows, count == 2, squares);
        sum_rows(out, on_device(rows), count == 2, found);
        EXPECT_TRUE(identical(out, expected));
        EXPECT_TRUE(close(found, squares, 1e-13));
      }
    }
  }
}

/// Many short segments, with gaps, so that they need several launches.
std::vector<Segment> random_segments(int64_t length) {
  std::mt19937 random(1);
  std::vector<Segment> segments;
  for (int64_t at = 3; at < length;) {
    const auto size = static_cast<int64_t>(segments.size() % 30 == 1 ? 4500 : 1 + random() % 60);
    const double rate = 0.25 / static_cast<double>(1 + segments.size() % 4);
    segments.push_back({at,
                        std::min(length, at + size),
                        {0.5, 0.125, 0.875, rate, 0.75, 0.25, 0.5, 0.5, 1.5, 0.0625, 0, true},
                        std::ssize(segments)});
    at += size + static_cast<int64_t>(random() % 3);
  }
  return segments;
}

struct UpdateTrial {
  static constexpr int64_t kLength = 16'000;

  UpdateTrial(at::ScalarType weights, at::ScalarType gradient, at::Device where) {
    at::manual_seed(2);
    const Tensor master = at::randn({kLength});
    const Tensor narrow = master.to(weights).clone();
    if (weights != at::kFloat) narrow.slice(0, 0, kLength, 7).fill_(2);  // edited
    operands = {narrow.to(where), weights == at::kFloat ? Tensor() : master.to(where),
                at::randn({kLength}).to(where, gradient), at::randn({kLength}).abs().to(where),
                at::randn({kLength}).square().to(where)};
    device_state.trust = at::randint(1, 3, {std::ssize(segments)}, at::kDouble).to(where);
    device_state.sums = at::zeros({std::ssize(segments), 2}, at::device(where).dtype(at::kDouble));
  }

  std::vector<Tensor> state() const {
    return {operands.weights, operands.master.defined() ? operands.master : operands.weights,
            operands.first, operands.second};
  }

  std::vector<Segment> segments = random_segments(kLength);
  UpdateOperands operands;
  DeviceStepState device_state;
};

TEST(AcceleratorKernels, UpdateAsTheCpuDoes) {
  using enum Rule;
  for (const Rule rule : {sgd, momentum, adam, adagrad, lion, lamb_measure, lamb_apply}) {
    for (const auto weights : kGridTypes) {
      for (const auto gradient : kGridTypes) {
        SCOPED_TRACE(
            fmt::format("{} {} {}", static_cast<int>(rule), toString(weights), toString(gradient)));
        const UpdateTrial expected(weights, gradient, at::kCPU);
        const UpdateTrial actual(weights, gradient, test_device());
        ASSERT_GT(actual.segments.size(), 50);
        for (const UpdateTrial* trial : {&expected, &actual})
          update(rule, trial->operands, trial->segments, trial->device_state, true);
        // The CPU has no kernel for fp16, and its operators round a little differently.
        const double tolerance = weights == at::kHalf || gradient == at::kHalf ? 1e-6 : 0;
        for (size_t i = 1; i < 4; ++i)
          EXPECT_TRUE(close(actual.state()[i], expected.state()[i], tolerance)) << i;
        EXPECT_TRUE(close(actual.device_state.sums, expected.device_state.sums, tolerance + 1e-13));
        const auto [begin, end, coefficients, index] = actual.segments[1];
        EXPECT_TRUE(identical(actual.state()[0].slice(0, begin, end),
                              actual.state()[1].slice(0, begin, end).to(weights)));
      }
    }
  }
}

TEST(AcceleratorKernels, AStepDecisionUnscalesAndClipsOrChangesNothing) {
  const ClipOptions rule{0.25, 0.5, 8, 2, true};
  const auto number = [](double value) { return on_device(at::scalar_tensor(value, at::kDouble)); };
  for (const auto& [squares, faults, scale] : {std::tuple{64.0, 0.0, 0.125},
                                               {4096.0, 0.0, 2 / (8 + 1e-6) / 8},
                                               {INFINITY, 0.0, 0.0},
                                               {NAN, 0.0, 0.0},
                                               {64.0, 1.0, 0.0}}) {
    UpdateTrial expected(at::kBFloat16, at::kFloat, at::kCPU);
    for (Segment& segment : expected.segments) segment.coefficients.gradient_scale = scale;
    if (scale != 0) update(Rule::adam, expected.operands, expected.segments, {}, true);
    const UpdateTrial actual(at::kBFloat16, at::kFloat, test_device());
    update(Rule::adam, actual.operands, actual.segments,
           {decide_step_on_device(rule, number(squares), number(faults)), {}, {}}, true);
    EXPECT_TRUE(identical(actual.state(), expected.state())) << squares;
  }
}

TEST(AcceleratorKernels, RowLossesAreLibTorchsCrossEntropy) {
  at::manual_seed(3);
  for (const auto type : kGridTypes) {
    for (const auto& [classes, width] : {std::pair{1, 1}, {7, 64}, {5003, 5056}}) {
      const Tensor values = (at::randn({6, width}) * 5 - 80).to(type);
      if (classes > 1) values.select(1, 1).fill_(-INFINITY);
      const Tensor targets = at::tensor({0, classes - 1, 0, classes / 2, 0, 0}, at::kLong);
      const Tensor factors = at::randn({6});
      const Tensor plain = values.clone().requires_grad_();
      const Tensor expected = at::cross_entropy_loss(plain.narrow(1, 0, classes).to(at::kFloat),
                                                     targets, {}, at::Reduction::None);
      const Tensor logits = on_device(values).requires_grad_();
      const Tensor losses = row_losses({logits, classes, on_device(targets)});
      EXPECT_TRUE(close(losses, expected, 1e-6));

      const double tolerance = type == at::kFloat ? 1e-5 : 4e-3;
      for (const bool twice : {false, true}) {
        const Tensor wanted = torch::autograd::grad({expected}, {plain}, {factors}, true, twice)[0];
        const Tensor found =
            torch::autograd::grad({losses}, {logits}, {on_device(factors)}, true, twice)[0];
        EXPECT_TRUE(close(found, wanted, tolerance));
        if (!twice || type != at::kFloat) continue;
        EXPECT_TRUE(close(torch::autograd::grad({found.square().sum()}, {logits})[0],
                          torch::autograd::grad({wanted.square().sum()}, {plain})[0], 1e-4));
      }
    }
  }
}

}  // namespace
}  // namespace deepshard::kernels

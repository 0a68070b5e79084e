#include <ATen/ATen.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/support/shared_scratch.h>
#include <deepshard/tests/support/twins.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

struct Distilled : Net {
  using Edit = std::function<void(Distilled&, const Tensor& x)>;

  static NetMaker with(const Edit& edit) {
    return [edit] {
      auto net = std::make_shared<Distilled>();
      net->edit = edit;
      return net;
    };
  }

  Tensor loss(const Tensor& x) override {
    if (edit) {
      const at::NoGradGuard no_grad;
      edit(*this, x);
    }
    return (student(x).tanh() - at::linear(x, teacher).tanh()).square().mean();
  }

  torch::nn::Linear student = register_module("student", torch::nn::Linear(kFeatures, 7));
  Tensor teacher = register_parameter("teacher", at::rand({7, kFeatures}) / 4 + 0.5, false);
  Edit edit;
};

std::vector<Distilled::Edit> moving_averages(double rate) {
  return {[rate](Distilled& net, const Tensor&) { net.teacher.lerp_(net.student->weight, rate); },
          [rate](Distilled& net, const Tensor&) {
            net.teacher.data().lerp_(net.student->weight.data(), rate);
          },
          [rate](Distilled& net, const Tensor&) {
            net.teacher.set_data(net.teacher.lerp(net.student->weight, rate));
          }};
}

TEST(RanksFrozenParams, ATeacherFollowsItsStudentInsideForwardOnceUnderVerify) {
  for_each_stage([](const Settings& stage) {
    for (const Distilled::Edit& edit : moving_averages(0.25)) {
      Twins twins(Distilled::with(edit), stage);
      for (int update = 1; update <= 3; ++update) {
        const Tensor x = samples(int64_t{4} * world().size(), update) / 8;
        const Tensor own = x.chunk(world().size())[world().rank()];
        if (update < 3) {
          twins.engine.verify(&Net::loss, twins.net, own);
        } else {
          twins.engine.backward(twins.engine.forward(&Net::loss, twins.net, own));
        }
        const Tensor loss = twins.twin->loss(x);
        twins.plain.backward(loss);
        twins.expect_update(twins.engine.step(), loss.item<double>(), 1);
      }
    }
  });
}

TEST(RanksFrozenParams, UnderBf16ATeacherIsKeptInFp32OrItsEditsAreRefused) {
  constexpr int kUpdates = 12;
  const Settings bf16{"bf16.enabled=true", "optimizer.params.lr=0"};
  for_each_stage([&](const Settings& stage) {
    for (const Distilled::Edit& edit : moving_averages(0.01)) {
      EXPECT_TRUE(fails_with("name it or its module in data_types.keep_in_fp32_modules", [&] {
        Trainee(Distilled::with(edit), stage + bf16).train(1, kUpdates);
      }));
      world().barrier();
    }
    Trainee kept(Distilled::with(moving_averages(0.001).front()),
                 stage + bf16 + Settings{"data_types.keep_in_fp32_modules=teacher"});
    const std::vector<Tensor> start = kept.weights();
    kept.train(1, kUpdates);
    EXPECT_TRUE(close(kept.weights()[0] - start[0],
                      (start[1] - start[0]) * (1 - std::pow(0.999, kUpdates)), 1e-3));
  });
}

TEST(RanksFrozenParams, UnderBf16EditsOfATeacherThatRunsWithoutGradientsAreRefused) {
  for_each_stage([](const Settings& stage) {
    for (const bool is_frozen : {false, true}) {
      Trainee trainee(Distilled::with({}), stage + Settings{"bf16.enabled=true"});
      auto& net = dynamic_cast<Distilled&>(*trainee.net);
      net.teacher.set_requires_grad(!is_frozen);
      EXPECT_TRUE(fails_with("keep_in_fp32_modules", [&] {
        for (int update = 0; update < 8; ++update) {
          net.student->bias.set_requires_grad(update % 2 == 0);  // as in a GAN
          trainee.engine.backward(trainee.engine.forward(
              [&](const Tensor& x) { return net.student(x).mean(); }, samples(4, update)));
          *trainee.engine.step();
          trainee.engine.with_whole_weights(
              [&] { net.teacher.data().lerp_(net.student->weight.data(), 0.01); });
        }
      }));
      world().barrier();
    }
  });
}

TEST(RanksFrozenParams, OneEditAndALoadAreNoMovingAverage) {
  const SharedScratch scratch;
  Trainee trainee(Distilled::with({}), stage_three() + Settings{"bf16.enabled=true"});
  trainee.train(1, 2);
  trainee.save(scratch / "run");
  for (int round = 0; round < 2; ++round) {
    trainee.engine.with_whole_weights([&] { trainee.net->parameters()[0].fill_(0.25); });
    trainee.train(3, 4);
    EXPECT_TRUE(trainee.weights()[0].eq(0.25).all().item<bool>());
    trainee.engine.load(scratch / "run");
  }
}

TEST(RanksFrozenParams, ACodebookThatFollowsEachRanksSamplesFailsInThatStep) {
  if (world().size() == 1) GTEST_SKIP();
  for_each_stage([](const Settings& stage) {
    for (const bool versioned : {true, false}) {
      Trainee trainee(Distilled::with({}), stage);
      trainee.train(1, 3);
      dynamic_cast<Distilled&>(*trainee.net).edit = [&](Distilled& net, const Tensor& x) {
        (versioned ? net.teacher : net.teacher.data())[3].slice(0, 1, 2).add_(x.mean());
      };
      EXPECT_TRUE(fails_with("teacher was edited differently on different ranks",
                             [&] { trainee.train(4, 4); }));
      world().barrier();
    }
  });
}

TEST(RanksFrozenParams, ATrainedParameterEditedThroughDataOnEachRankFailsInThatStep) {
  if (world().size() == 1 || !test_device().is_cpu()) GTEST_SKIP();
  Trainee trainee(Distilled::with([](Distilled& net, const Tensor& x) {
                    net.student->weight.data().add_(x.mean());
                  }),
                  {"zero_optimization.stage=1"});
  EXPECT_TRUE(fails_with("student.weight was edited differently", [&] { trainee.train(1, 1); }));
}

}  // namespace
}  // namespace deepshard::testing

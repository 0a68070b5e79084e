#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>
#include <torch/optim/adagrad.h>

namespace deepshard::testing {
namespace {

using at::Tensor;
using Loss = std::function<Tensor(const std::shared_ptr<Net>&, const Tensor&)>;

Tensor noisy_loss(const std::shared_ptr<Net>& net, const Tensor& x) {
  return checkpoint(&Net::loss, net, at::dropout(x, 0.2, true));
}

/// Takes four steps, and verifies the first `verified`. Returns the parameters and the buffers.
std::vector<Tensor> train_verified(const NetMaker& make, const Settings& settings, int verified,
                                   const Loss& loss = noisy_loss,
                                   const Options& options = quiet()) {
  at::manual_seed(1);
  const auto net = make();
  net->to(test_device());
  net->register_buffer("calls", at::zeros({}));

  Engine engine(
      net,
      config_with(Settings{"gradient_accumulation_steps=2", "optimizer.params.lr=0.1"} + settings),
      options);
  for (int micro = 0; micro < 8; ++micro) {
    const int64_t count = 2 + (micro + world().rank()) % 3;
    const int64_t counted = micro % 2 == 1 && world().rank() == 1 ? 0 : count;
    const Tensor x = samples(count, micro * world().size() + world().rank());
    if (micro / 2 < verified) {
      engine.verify({.count = counted}, loss, net, x);
    } else {
      engine.backward(engine.forward(loss, net, x), {.count = counted});
    }
    engine.step();
  }
  std::vector<Tensor> values = net->buffers();
  engine.with_whole_weights([&] {
    for (const Tensor& weight : net->parameters()) values.push_back(weight.detach().clone());
  });
  return values;
}

TEST(RanksVerify, PassesARightRunAndLeavesItUndisturbed) {
  const Scratch scratch;
  for (const Settings& settings :
       std::vector<Settings>{{R"(optimizer={"type": "AdamW", "params": {"weight_decay": 0.1}})",
                              "gradient_clipping=0.05"},
                             {"bf16.enabled=true", offload_to_disk("optimizer", scratch)}}) {
    for_each_stage([&](const Settings& stage) {
      EXPECT_TRUE(identical(train_verified(make_stateful, stage + settings, 3),
                            train_verified(make_stateful, stage + settings, 0)));
    });
  }
}

TEST(RanksVerify, KnowsEveryOptimizer) {
  for (const char* rule :
       {R"("Adam", "params": {"adam_w_mode": false, "weight_decay": 0.1})",
        R"("SGD", "params": {"momentum": 0.9, "nesterov": true, "lr": 0.1})",
        R"("Adagrad", "params": {"lr_decay": 0.3, "initial_accumulator_value": 0.1})",
        R"("Lion", "params": {"weight_decay": 0.5})",
        R"("Lamb", "params": {"lr": 0.1, "weight_decay": 0.1})"}) {
    EXPECT_NO_THROW(train_verified(
        make_odd_sizes,
        stage_three() + Settings{fmt::format(R"(optimizer={{"type": {}}})", rule),
                                 R"(deepshard.parameter_groups=[{"match": "m*", "lr_scale": 3}])"},
        4))
        << rule;
  }
  EXPECT_NO_THROW(train_verified(make_mlp,
                                 stage_three() + Settings{"fp16.enabled=true", "fp16.hysteresis=1",
                                                          "fp16.initial_scale_power=21"},
                                 4));
  EXPECT_NO_THROW(train_verified(make_branching, {"zero_optimization.stage=2"}, 4));
}

TEST(RanksVerify, FindsAPlantedFault) {
  // The recomputation counts again, through a pointer that no dispatch mode sees.
  const Loss counting = [](const std::shared_ptr<Net>& net, const Tensor& x) {
    auto* const calls = net->named_buffers()["calls"].data_ptr<float>();
    return checkpoint(unchecked_captures([=](const Tensor& in) {
                        ++*calls;
                        return net->loss(in);
                      }),
                      x);
  };
  // One rank's gradient is spoilt in the second step, and only for the engine.
  int passes = 0;
  const Loss spoilt = [&](const std::shared_ptr<Net>& net, const Tensor& x) {
    const Tensor bias = net->named_parameters()["out.bias"].sum();
    return net->loss(x) +
           (bias - bias.detach()) * (++passes == 6 && world().rank() == 0 ? 0.01 : 0);
  };
  // An optimizer whose state starts otherwise each time that it is made.
  int made = 0;
  Options fickle = quiet();
  fickle.optimizer = [&](const NamedTensors& tensors) {
    const double start = tensors["in.weight"].size(0) == 67 ? 100.0 * ++made : 1;
    return std::make_shared<torch::optim::Adagrad>(
        tensors.values(), torch::optim::AdagradOptions(1).initial_accumulator_value(start));
  };
  for_each_stage([&](const Settings& stage) {
    passes = 0;
    EXPECT_TRUE(fails_with("in step 1, buffer calls differs",
                           [&] { train_verified(make_mlp, stage, 2, counting); }));
    EXPECT_TRUE(fails_with("in step 2, the gradient of out.bias differs",
                           [&] { train_verified(make_mlp, stage, 2, spoilt); }));
    EXPECT_TRUE(fails_with("the update of parameter in.weight differs",
                           [&] { train_verified(make_mlp, stage, 2, noisy_loss, fickle); }));
  });
}

TEST(Verify, CoversCompleteStepsFromTheFirstOn) {
  const auto net = make_mlp();
  Engine engine(net, config_with({"optimizer.params.lr=0.1"}), quiet());
  engine.verify(&Net::loss, net, samples(4, 1));
  EXPECT_TRUE(
      fails_with("for all its micro-batches", [&] { engine.backward(net->loss(samples(4, 1))); }));
  engine.step();
  engine.backward(net->loss(samples(4, 1)));
  engine.step();
  EXPECT_TRUE(
      fails_with("only the first steps", [&] { engine.verify(&Net::loss, net, samples(4, 1)); }));
}

}  // namespace
}  // namespace deepshard::testing

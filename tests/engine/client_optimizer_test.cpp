#include <ATen/ATen.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/support/shared_scratch.h>
#include <deepshard/tests/support/twins.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

namespace deepshard::testing {
namespace {

namespace optim = torch::optim;
using at::Tensor;

/// Matrices decay, and the rest learn twice as fast.
std::shared_ptr<optim::Optimizer> grouped_rmsprop(const NamedTensors& tensors) {
  std::vector<Tensor> matrices;
  std::vector<Tensor> others;
  for (const auto& tensor : tensors)
    (tensor->dim() > 1 ? matrices : others).push_back(tensor.value());
  const auto options = [](double lr, double decay) {
    return std::make_unique<optim::RMSpropOptions>(
        optim::RMSpropOptions(lr).eps(1e-3).momentum(0.5).weight_decay(decay));
  };
  return std::make_shared<optim::RMSprop>(std::vector<optim::OptimizerParamGroup>{
      {matrices, options(0.01, 0.1)}, {others, options(0.02, 0)}});
}

/// Scales each parameter's gradient to a norm of 1, and so needs all of it.
struct Normalising : optim::SGD {
  explicit Normalising(const NamedTensors& tensors) : SGD(tensors.values(), 0.1) {}

  Tensor step(LossClosure closure) override {
    for (const Tensor& weight : param_groups()[0].params())
      weight.grad().div_(weight.grad().norm());
    return SGD::step(closure);
  }
};

std::shared_ptr<optim::Optimizer> normalising(const NamedTensors& tensors) {
  return std::make_shared<Normalising>(tensors);
}

/// `rate` gives the first group's learning rate for each step, or leaves it to a StepLR on both
/// sides.
void expect_plain_optimizer(const NetMaker& make, const OptimizerFactory& factory,
                            const Settings& settings, const Options& base,
                            const std::function<double(int)>& rate) {
  at::manual_seed(1);
  const auto net = make();
  at::manual_seed(1);
  const auto twin = make();
  net->to(test_device());
  Options options = base;
  options.optimizer = factory;
  Engine engine(net, config_with(settings), options);
  NamedTensors trained;
  for (const auto& weight : twin->named_parameters()) {
    if (weight->requires_grad()) trained.insert(weight.key(), weight.value());
  }
  const auto plain = factory(trained);
  const double first = plain->param_groups()[0].options().get_lr();
  std::vector<double> ratios;
  for (const auto& group : plain->param_groups())
    ratios.push_back(group.options().get_lr() / first);
  optim::StepLR ours(*engine.optimizer(), 1, 0.5);
  optim::StepLR theirs(*plain, 1, 0.5);
  for (int update = 1; update <= 4; ++update) {
    engine.backward(
        engine.forward(&Net::loss, net, samples(4, update * world().size() + world().rank())));
    plain->zero_grad();
    for (int rank = 0; rank < world().size(); ++rank)
      (twin->loss(samples(4, update * world().size() + rank)) / world().size()).backward();
    for (size_t i = 0; rate && i < ratios.size(); ++i)
      plain->param_groups()[i].options().set_lr(rate(update) * ratios[i]);
    EXPECT_DOUBLE_EQ(engine.step()->lr, plain->param_groups()[0].options().get_lr());
    plain->step();
    ours.step();
    theirs.step();
  }
  engine.with_whole_weights([&] {
    for (const auto& weight : net->named_parameters())
      EXPECT_TRUE(close(weight.value(), twin->named_parameters()[weight.key()], 1e-4))
          << weight.key();
  });
}

TEST(RanksClientOptimizer, IsShardedExactlyUnderAnyKindOfSchedule) {
  Options scheduled = quiet();
  scheduled.schedule = [](int64_t update) { return 0.01 / static_cast<double>(update); };
  const std::string warmup =
      R"(scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}})";
  for_each_stage([&](const Settings& stage) {
    expect_plain_optimizer(make_odd_sizes, grouped_rmsprop, stage, quiet(), nullptr);
    expect_plain_optimizer(make_odd_sizes, grouped_rmsprop, stage, scheduled,
                           [](int update) { return 0.01 / update; });
    expect_plain_optimizer(make_mlp, grouped_rmsprop, stage + Settings{warmup}, quiet(),
                           [](int update) { return 0.01 * std::max(0, update - 2) / 4; });
  });
}

TEST(RanksClientOptimizer, WorksOnMasterWeights) {
  for_each_stage([](const Settings& stage) {
    Options options = quiet();
    options.optimizer = [](const NamedTensors& tensors) {
      return std::make_unique<optim::SGD>(tensors.values(), 1e-3);
    };
    const auto model = std::make_shared<torch::nn::Module>();
    const Tensor weight = model->register_parameter("weight", at::ones({100}, test_device()));
    Engine engine(model, config_with(stage + Settings{"bf16.enabled=true"}), options);
    for (int step = 0; step < 125; ++step) {
      engine.backward(engine.forward([&] { return weight.sum(); }));
      engine.step();
    }
    engine.with_whole_weights([&] { EXPECT_TRUE(close(weight, at::full({100}, 0.875), 0)); });
  });
}

TEST(RanksClientOptimizer, OneThatNeedsFullParametersIsExactOrRefusedAtTheStart) {
  expect_plain_optimizer(make_mlp, normalising, {}, quiet(), nullptr);
  if (world().size() == 1) return;
  const OptimizerFactory lbfgs = [](const NamedTensors& tensors) {
    return std::make_shared<optim::LBFGS>(tensors.values());
  };
  for (const OptimizerFactory& factory : {OptimizerFactory(normalising), lbfgs}) {
    EXPECT_TRUE(fails_with("cannot be sharded", [&] {
      expect_plain_optimizer(make_mlp, factory, {"zero_optimization.stage=1"}, quiet(), nullptr);
    }));
  }
}

TEST(ClientOptimizer, MustHoldExactlyTheTensorsThatItIsGiven) {
  const auto net = make_mlp();
  const auto refuses = [&](std::string_view part, const OptimizerFactory& factory) {
    Options options = quiet();
    options.optimizer = factory;
    return fails_with(part, [&] {
      Engine(net, config_with({}), options).verify(&Net::loss, net, samples(4, 1));
    });
  };
  EXPECT_TRUE(refuses("not on the model's parameters", [&](const NamedTensors&) {
    return std::make_shared<optim::SGD>(net->parameters(), 1);
  }));
  EXPECT_TRUE(refuses("left out parameter in.bias", [](const NamedTensors& all) {
    return std::make_shared<optim::SGD>(std::vector{all["in.weight"]}, 1);
  }));
  std::shared_ptr<optim::Optimizer> kept;
  EXPECT_TRUE(refuses("has kept a pointer", [&](const NamedTensors& all) {
    return kept = std::make_shared<optim::SGD>(all.values(), 1);
  }));
}

TEST(ClientSchedule, DrivesTheConfigsOptimizer) {
  Options options = quiet();
  options.schedule = [](int64_t update) { return update == 1 ? 0.25 : -1; };
  const auto model = std::make_shared<torch::nn::Module>();
  const Tensor weight = model->register_parameter("weight", at::ones({3}));
  Engine engine(model, config_with({}), options);
  engine.backward(weight.sum());
  engine.step();
  EXPECT_TRUE(identical(weight, at::full({3}, 0.75)));
  engine.backward(weight.sum());
  EXPECT_TRUE(fails_with("must be 0 or more", [&] { engine.step(); }));
}

TEST(RanksClientOptimizer, ASchedulerThatIsSteppedUpAfterALoadGivesTheUnbrokenLearningRates) {
  constexpr int64_t kUpdates = 9;
  Options options = quiet();
  options.optimizer = grouped_rmsprop;
  const Settings settings{"zero_optimization.stage=2", "optimizer=null"};
  const auto rate_of = [](Trainee& trainee, int64_t step) { return trainee.train(step, step)[2]; };
  for (const bool saves_first : {false, true}) {
    const SharedScratch scratch;
    Trainee unbroken(make_mlp, settings, 0, options);
    optim::StepLR schedule(*unbroken.engine.optimizer(), 2, 0.3);
    std::vector<double> rates;
    std::vector<std::filesystem::path> saves;
    for (int64_t step = 1; step <= kUpdates; ++step) {
      rates.push_back(rate_of(unbroken, step));
      if (!saves_first) schedule.step();
      saves.push_back(unbroken.save(scratch / "run"));
      if (saves_first) schedule.step();
    }
    for (const int64_t saved : {3, 4, 5, 7}) {
      Trainee resumed(make_mlp, settings, 0, options);
      optim::StepLR again(*resumed.engine.optimizer(), 2, 0.3);
      resumed.engine.load(saves[saved - 1]);
      for (int64_t step = 0; step < saved; ++step) again.step();
      for (int64_t step = saved + 1; step <= kUpdates; ++step) {
        EXPECT_NEAR(rate_of(resumed, step), rates[step - 1], 1e-14 * rates[step - 1]) << saved;
        again.step();
      }
      EXPECT_TRUE(close(resumed.weights()[1], unbroken.weights()[1], 1e-6));
    }
    // A change by the application is intended, even if it is by the same factor.
    optim::OptimizerOptions& group = unbroken.engine.optimizer()->param_groups()[0].options();
    for (const double factor : {0.5, 0.3, 0.3 * 0.3}) {
      unbroken.engine.load(saves[3]);
      const double changed = group.get_lr() * factor;
      group.set_lr(changed);
      EXPECT_EQ(rate_of(unbroken, 5), changed);
    }
    // After a scheduler's steps, it cannot be told from them.
    unbroken.engine.load(saves[3]);
    optim::StepLR late(*unbroken.engine.optimizer(), 2, 0.3);
    for (int step = 0; step < 4; ++step) late.step();
    group.set_lr(group.get_lr() / 2);
    EXPECT_TRUE(fails_with("call load again", [&] { rate_of(unbroken, 5); }));
    world().barrier();
  }
}

}  // namespace
}  // namespace deepshard::testing

#include <ATen/ATen.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/presets.h>
#include <deepshard/tests/support/twins.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace deepshard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using SplitMaker = std::function<std::shared_ptr<Net>(const Group&)>;

constexpr int64_t kWords = 5;  // on 4 ranks, the last has none

/// Stock layers only. SplitNet draws the same values in the same order.
struct WholeNet : Net {
  Tensor loss(const Tensor& x) override {
    const Tensor h = norm(table(x.slice(1, 0, kWords).argmax(1)) + in(x));
    const auto gates = up(h).chunk(2, 1);
    const Tensor logits = at::linear(last(h + down(gates[0] * gates[1].sigmoid())), table->weight);
    return at::cross_entropy_loss(logits.to(at::kFloat), targets_of(x));
  }

  static Tensor targets_of(const Tensor& x) {
    const Tensor targets = x.slice(1, 10, 10 + kWords).argmax(1);
    targets[0].fill_(-100);
    return targets;
  }

  nn::Embedding table =
      register_module("table", nn::Embedding(nn::EmbeddingOptions(kWords, 24).padding_idx(3)));
  nn::Linear in = register_module("in", nn::Linear(kFeatures, 24));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector<int64_t>{24}));
  nn::Linear up = register_module("up", nn::Linear(24, 72));
  nn::Linear down = register_module("down", nn::Linear(36, 24));
  nn::Linear last = register_module("last", nn::Linear(24, 24));
};

struct SplitNet : Net {
  explicit SplitNet(const Group& ranks, double dropout = 0, bool recompute = false,
                    const WholeNet& whole = {})
      : table(register_module("table", parallel::Vocabulary(whole.table, ranks))),
        in(register_module("in", parallel::ColumnLinear(
                                     whole.in, ranks,
                                     parallel::ColumnOptions{.gather_output = true, .pieces = 2}))),
        norm(register_module("norm", whole.norm)),
        up(register_module(
            "up", parallel::ColumnLinear(whole.up, ranks, parallel::ColumnOptions{.pieces = 2}))),
        down(register_module("down", parallel::RowLinear(whole.down, ranks))),
        last(register_module(
            "last",
            parallel::RowLinear(whole.last, ranks, parallel::RowOptions{.scatter_input = true}))),
        rate(dropout),
        recomputes(recompute) {}

  Tensor block(const Tensor& h) {
    const auto gates = up(at::dropout(h, rate, true)).chunk(2, 1);
    Tensor inner = gates[0] * gates[1].sigmoid();
    if (rate > 0) {
      const parallel::ShardRandomness own_masks(up->group(), h.device());
      inner = at::dropout(inner, rate, true);
    }
    return last(h + at::dropout(down(inner), rate, true));
  }

  Tensor loss(const Tensor& x) override {
    const Tensor h = norm(table(x.slice(1, 0, kWords).argmax(1)) + in(x));
    const Tensor y = recomputes ? checkpoint(&SplitNet::block, this, h) : block(h);
    return parallel::cross_entropy(table->logits(y), WholeNet::targets_of(x), kWords,
                                   table->group());
  }

  parallel::Vocabulary table;
  parallel::ColumnLinear in;
  nn::LayerNorm norm;
  parallel::ColumnLinear up;
  parallel::RowLinear down;
  parallel::RowLinear last;
  double rate;
  bool recomputes;
};

struct TinyGpt : Net {
  TinyGpt(const Group& ranks, double dropout, bool recompute)
      : gpt(register_module(
            "gpt",
            models::Architecture(models::gpt2_json({2, 24, 12, 8, 13, dropout})).make(ranks))) {
    gpt->set_recompute(recompute);
  }

  Tensor loss(const Tensor& x) override {
    const Tensor tokens = x.slice(1, 0, 9).abs().mul(100).to(at::kLong).remainder(13);
    const Tensor targets = tokens.slice(1, 1);
    return gpt->loss(tokens.slice(1, 0, 8), targets.masked_fill(targets < 3, -100));
  }

  std::shared_ptr<models::LanguageModel> gpt;
};

/// An engine on a model that each rank builds from another seed.
struct SplitRun {
  SplitRun(const SplitMaker& make, int group, const Settings& settings)
      : engine(build(make, net),
               config_with(settings +
                           Settings{"tensor_parallel.autotp_size=" + std::to_string(group)}),
               quiet()) {}

  static Engine::Factory build(const SplitMaker& make, std::shared_ptr<Net>& into) {
    at::manual_seed(world().rank());
    return [&](const Mesh& mesh) {
      into = make(mesh.tensor());
      into->to(test_device());
      return into;
    };
  }

  Update step(int number) {
    const Group& data = engine.mesh().data();
    engine.backward(
        engine.forward(&Net::loss, net, samples(4, number * data.size() + data.rank())));
    return *engine.step();
  }

  /// Calls `visit(name, weight, owner)`; the owner is null unless the parameter is split.
  void for_each_weight(const std::function<void(const std::string&, const Tensor&,
                                                const parallel::SplitModule*)>& visit) {
    engine.with_whole_weights([&] {
      for (const auto& module : net->named_modules("", false)) {
        const auto* owner = module.value()->as<parallel::SplitModule>();
        for (const auto& weight : module.value()->named_parameters(false)) {
          SCOPED_TRACE(module.key() + "." + weight.key());
          visit(module.key() + "." + weight.key(), weight.value(),
                owner != nullptr && owner->is_split(weight.key()) ? owner : nullptr);
        }
      }
    });
  }

  void expect_identical_replicas() {
    for_each_weight(
        [&](const std::string&, const Tensor& weight, const parallel::SplitModule* owner) {
          const Tensor first = weight.detach().clone();
          (owner != nullptr ? engine.mesh().data() : engine.mesh().world()).broadcast(first, 0);
          EXPECT_TRUE(identical(weight, first));
        });
  }

  std::shared_ptr<Net> net;
  Engine engine;
};

std::vector<int> tensor_sizes() {
  return world().size() == 4 ? std::vector{2, 4} : std::vector{world().size()};
}

void expect_plain_training(const SplitMaker& make, const NetMaker& make_whole,
                           const Settings& settings, int updates) {
  for (const int size : tensor_sizes()) {
    SplitRun run(make, size, settings);
    at::manual_seed(0);
    const auto twin = make_whole();
    std::map<std::string, Tensor> start;
    for (const auto& weight : twin->named_parameters())
      start[weight.key()] = weight->detach().clone();
    PlainTrainer plain(twin, run.engine.config());
    const int replicas = run.engine.mesh().data().size();
    for (int step = 0; step < updates; ++step) {
      double loss = 0;
      for (int rank = 0; rank < replicas; ++rank) {
        const Tensor term = twin->loss(samples(4, step * replicas + rank));
        plain.backward(term);
        loss += term.item<double>() / replicas;
      }
      const double norm = plain.update(replicas);
      const Update update = run.step(step);
      EXPECT_NEAR(update.loss, loss, 1e-4 * loss);
      EXPECT_NEAR(update.grad_norm, norm, 1e-4 * norm);
    }
    run.for_each_weight(
        [&](const std::string& name, const Tensor& weight, const parallel::SplitModule* owner) {
          const auto mine = [&](const Tensor& whole) {
            return owner != nullptr ? owner->shard(name.substr(name.rfind('.') + 1), whole) : whole;
          };
          EXPECT_TRUE(close(weight.cpu() - mine(start.at(name)),
                            mine(twin->named_parameters()[name] - start.at(name)), 3e-4));
        });
    run.expect_identical_replicas();
  }
}

std::shared_ptr<Net> make_split(const Group& ranks) { return std::make_shared<SplitNet>(ranks); }
std::shared_ptr<Net> make_whole() { return std::make_shared<WholeNet>(); }

TEST(RanksTensorParallel, LayersEqualPlainTrainingWithTheRightNorm) {
  for (
      const char* rule :
      {"optimizer.params.lr=0.1", "gradient_clipping=0.05",
       R"(optimizer={"type": "Lamb", "params": {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-4}})"}) {
    for_each_stage([&](const Settings& stage) {
      expect_plain_training(make_split, make_whole,
                            stage + Settings{rule, "zero_optimization.reduce_bucket_size=700"}, 3);
    });
  }
}

TEST(RanksTensorParallel, FiftyStepsStayOnCourseWithAndWithoutRecomputation) {
  for (const bool recompute : {false, true}) {
    expect_plain_training(
        [&](const Group& ranks) { return std::make_shared<SplitNet>(ranks, 0, recompute); },
        make_whole, {"optimizer.params.lr=0.02"}, 50);
  }
}

TEST(RanksTensorParallel, Gpt2WithAnOddVocabularyEqualsPlainTraining) {
  for_each_stage([](const Settings& stage) {
    expect_plain_training(
        [](const Group& ranks) { return std::make_shared<TinyGpt>(ranks, 0, true); },
        [] { return std::make_shared<TinyGpt>(Group(), 0, false); },
        stage + Settings{"activation_checkpointing.partition_activations=true"}, 2);
  });
}

TEST(RanksTensorParallel, UnderDropoutReplicasStayIdenticalAndRecomputationChangesNoBit) {
  for (const bool gpt : {false, true}) {
    const auto train = [&](bool recompute) {
      const SplitMaker make = [&](const Group& ranks) -> std::shared_ptr<Net> {
        if (gpt) return std::make_shared<TinyGpt>(ranks, 0.2, recompute);
        return std::make_shared<SplitNet>(ranks, 0.2, recompute);
      };
      SplitRun run(
          make, tensor_sizes().front(),
          {"optimizer.params.lr=0.02", "activation_checkpointing.partition_activations=true"});
      for (int step = 0; step < (gpt ? 3 : 50); ++step) run.step(step);
      run.expect_identical_replicas();
      return run.net->parameters();
    };
    EXPECT_TRUE(identical(train(true), train(false)));
  }
}

TEST(RanksTensorParallel, MasksAgreeOnReplicasAndDifferOnShards) {
  if (world().size() == 1) GTEST_SKIP();
  const SplitRun run(make_split, world().size(), {});
  const auto same_on_all = [&](const Tensor& mine) {
    const auto parts =
        parallel::gather(mine.detach().flatten(), run.engine.mesh().tensor()).chunk(world().size());
    return parts[0].equal(parts[1]);
  };
  const auto mask = [] { return at::dropout(at::ones({100}, test_device()), 0.5, true); };
  const auto own_mask = [&] {
    const parallel::ShardRandomness own(run.engine.mesh().tensor(), test_device());
    return mask();
  };
  EXPECT_TRUE(same_on_all(mask()));
  EXPECT_FALSE(same_on_all(own_mask()));
  EXPECT_FALSE(own_mask().equal(own_mask()));
  EXPECT_TRUE(same_on_all(mask()));
  EXPECT_FALSE(same_on_all(run.net->named_parameters()["up.weight"]));
}

TEST(RanksTensorParallel, AGradientPenaltyEqualsThePlainOne) {
  const auto curvature = [](Net& net, at::Device where) {
    const Tensor x = samples(4, 1).to(where).requires_grad_();
    const Tensor slope = torch::autograd::grad({net.loss(x)}, {x}, {}, true, true)[0];
    return torch::autograd::grad({slope.square().sum()},
                                 {net.named_parameters()["norm.weight"]})[0];
  };
  const SplitRun run(make_split, world().size(), {});
  at::manual_seed(0);
  EXPECT_TRUE(close(curvature(*run.net, test_device()), curvature(*make_whole(), at::kCPU), 1e-4));
}

TEST(RanksTensorParallel, RefusesRanksThatWouldDrift) {
  if (world().size() == 1) GTEST_SKIP();
  SplitRun mixed(make_split, world().size(), {});
  mixed.step(0);
  EXPECT_TRUE(fails_with("need the same samples", [&] {
    mixed.engine.forward(&Net::loss, mixed.net, samples(4, world().rank()));
  }));

  const parallel::ColumnLinear layer(nn::Linear(kFeatures, 12), mixed.engine.mesh().tensor());
  EXPECT_TRUE(fails_with("need the same samples", [&] {
    const at::NoGradGuard evaluating;
    for (const int seed : {0, world().rank()}) layer.ptr()->forward(samples(4, seed));
  }));

  for (const int sound_steps : {0, 1}) {
    SplitRun run([](const Group& ranks) { return std::make_shared<SplitNet>(ranks, 0.3); },
                 world().size(), {"bf16.enabled=true"});
    if (sound_steps == 1) run.step(0);
    at::manual_seed(world().rank());
    EXPECT_TRUE(
        fails_with(sound_steps == 0 ? "the same seed" : "ranks disagree", [&] { run.step(1); }));
  }
}

TEST(RanksTensorParallel, RoundingDifferencesDoNotMakeReplicasDrift) {
  SplitRun run(make_split, world().size(), {"optimizer.params.lr=0.1"});
  run.net->named_parameters()["norm.weight"].register_hook(
      [](const Tensor& g) { return g * (1 + 1e-5 * world().rank()); });
  for (int step = 0; step < 3; ++step) run.step(step);
  run.expect_identical_replicas();
}

TEST(RanksTensorParallel, RefusesLayersThatDoNotFit) {
  if (world().size() == 1) GTEST_SKIP();
  const Group other = new_group();
  const auto refuses = [](std::string_view part, const SplitMaker& make) {
    return fails_with(part, [&] { SplitRun(make, world().size(), {}).step(0); });
  };
  EXPECT_TRUE(refuses("with mesh.tensor()", [&](const Group&) { return make_split(other); }));
  EXPECT_TRUE(refuses("7 is not a multiple", [](const Group& ranks) {
    const parallel::ColumnLinear odd(nn::Linear(2, 7), ranks);
    return make_split(ranks);
  }));
  EXPECT_TRUE(refuses("slopes differs", [](const Group& ranks) {
    auto net = make_split(ranks);
    net->register_buffer("slopes", at::ones({2}) * ranks.rank());
    return net;
  }));
  EXPECT_TRUE(fails_with("token 5 is outside", [&] {
    parallel::Vocabulary(nn::Embedding(kWords, 2), other)(at::arange(6));
  }));
}

}  // namespace
}  // namespace deepshard::testing

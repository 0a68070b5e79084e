#include <ATen/ATen.h>
#include <deepshard/tests/models/family_run.h>
#include <deepshard/tests/support/decoder_run.h>
#include <deepshard/tests/support/usage.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {
namespace {

using at::Tensor;

Tensor causal_attention(const Tensor& queries, const Tensor& keys, const Tensor& values) {
  const auto by_head = [&](const Tensor& x) {
    return x.unsqueeze(3)
        .expand({-1, -1, -1, queries.size(2) / x.size(2), -1})
        .flatten(2, 3)
        .transpose(1, 2);
  };
  const Tensor later = at::ones({queries.size(1), queries.size(1)}, queries.options()).triu(1);
  return by_head(queries)
      .matmul(by_head(keys).transpose(2, 3))
      .sub(later * 1e4)
      .softmax(3)
      .matmul(by_head(values))
      .transpose(1, 2);
}

TEST(RanksSequence, AttentionEqualsTheWholeForAnyGroupingOfTheHeads) {
  const Group group = new_group();
  const auto own = [&](const Tensor& x) { return x.chunk(group.size(), 1)[group.rank()]; };
  for (const auto& [heads, key_heads] :
       {std::pair{4, 4}, {4, 1}, {6, 2}, {9, 3}, {10, 5}, {7, 7}}) {
    SCOPED_TRACE(fmt::format("{} heads, {} key heads", heads, key_heads));
    at::manual_seed(heads);
    std::vector<Tensor> whole;
    std::vector<Tensor> split;
    for (const int64_t count : {heads, key_heads, key_heads}) {
      whole.push_back(at::randn({2, 12, count, 3}).requires_grad_());
      split.push_back(own(whole.back().detach()).to(test_device()).requires_grad_());
    }
    const Tensor expected = causal_attention(whole[0], whole[1], whole[2]);
    const Tensor result =
        parallel::ulysses_attention(split[0], split[1], split[2], group, causal_attention);
    EXPECT_TRUE(close(result, own(expected), 1e-5));
    expected.square().sum().backward();
    result.square().sum().backward();
    for (size_t i = 0; i < whole.size(); ++i)
      EXPECT_TRUE(close(split[i].grad(), own(whole[i].grad()), 1e-5)) << i;
  }
  if (group.size() == 1) return;
  const Tensor one_head = at::zeros({1, 2, 1, 3}, test_device());
  EXPECT_TRUE(fails_with("lower sequence_parallel_size", [&] {
    parallel::ulysses_attention(one_head, one_head, one_head, group, causal_attention);
  }));
}

/// A model of one's own. With `forgets_exchange`, each rank's tokens attend only to each other.
struct Attending : torch::nn::Module {
  Attending(Group ranks, bool forgets) : group(std::move(ranks)), forgets_exchange(forgets) {
    to(test_device());
  }

  Tensor loss(const Tensor& all) {
    const Tensor x = parallel::scatter(all.unsqueeze(0), group, 1);
    const auto qkv = in(x).view({1, -1, 3, 4, 2}).unbind(2);
    const Tensor y = parallel::ulysses_attention(
        qkv[0], qkv[1], qkv[2], forgets_exchange ? Group() : group, causal_attention);
    return parallel::sum(y.square().sum(), group) / all.size(0);
  }

  Group group;
  bool forgets_exchange;
  torch::nn::Linear in = register_module("in", torch::nn::Linear(kFeatures, 24));
};

TEST(RanksSequence, VerifyPassesOnlyAModelThatEqualsTheUndividedOne) {
  if (world().size() == 1) GTEST_SKIP();
  const Tensor x = samples(12, 1).to(test_device());
  const auto loss_of = [&](torch::nn::Module& model) { return model.as<Attending>()->loss(x); };
  for (const bool forgets : {false, true}) {
    Engine engine(
        [&](const Mesh& mesh) { return std::make_shared<Attending>(mesh.sequence(), forgets); },
        config_with(stage_three() + families::in_sequence_groups(world().size())), quiet());
    const auto whole = std::make_shared<Attending>(Group(), false);
    if (forgets) {
      EXPECT_TRUE(fails_with("the loss differs from the undivided model's",
                             [&] { engine.verify_undivided(whole, loss_of); }));
      continue;
    }
    engine.verify_undivided(whole, loss_of);
    engine.backward(engine.forward(loss_of, *engine.model()));
    EXPECT_TRUE(close(engine.gradient(engine.model()->parameters()[0]),
                      torch::autograd::grad({whole->loss(x)}, {whole->in->weight})[0], 1e-5));
  }
}

TEST(RanksSequence, RanksOfAGroupMustHaveTheSameSamples) {
  if (world().size() == 1) GTEST_SKIP();
  DecoderRun run(llama_with({{"num_hidden_layers", 1}}),
                 families::in_sequence_groups(world().size()));
  const Tensor ids = at::arange(16).view({2, 8}) + world().rank();
  EXPECT_TRUE(fails_with("the input of the model", [&] {
    run.engine.backward(run.engine.forward(&models::LanguageModel::loss, run.model, ids, ids));
    run.engine.step();
  }));
}

TEST(RanksSequence, ARanksActivationsFollowItsShareOfTheTokens) {
  if (!test_device().is_cpu()) GTEST_SKIP();
  const auto peak_at = [](int64_t length, int ranks) {
    DecoderRun run(llama_with({{"num_hidden_layers", 2}, {"max_position_embeddings", 8192}}),
                   families::in_sequence_groups(ranks) +
                       Settings{"activation_checkpointing={}", "deepshard.sequence_tiles=8"});
    run.model->set_recompute(true);
    const Tensor ids = at::arange(length).unsqueeze(0) % 256;
    int64_t before = 0;
    for (int step = 0; step < 2; ++step) {
      before = take_device_usage().live;
      run.engine.backward(run.engine.forward(&models::LanguageModel::loss, run.model, ids, ids));
      run.engine.step();
    }
    return static_cast<double>(take_device_usage().peak - before);
  };
  const int ranks = world().size() == 3 ? 1 : world().size();  // 3 do not divide the heads
  EXPECT_LT(peak_at(int64_t{1000} * ranks, ranks), 1.25 * peak_at(1000, 1));
  EXPECT_LT(peak_at(2000, ranks), 12 * peak_at(200, ranks));
}

TEST(RanksSequence, UnderDropoutNeitherRecomputationNorVerifyChangesTheRun) {
  const auto train = [](const Settings& settings, bool verified) {
    const Settings split = world().size() == 4 ? families::in_sequence_groups(2) +
                                                     Settings{"tensor_parallel.autotp_size=2"}
                                               : families::in_sequence_groups(world().size());
    DecoderRun run(
        models::Architecture(models::gpt2_json({2, 24, 6, 8, 256, 0.3})),
        split + settings +
            Settings{"deepshard.sequence_tiles=2", "deepshard.replica_check_interval=1"});
    run.model->set_recompute(run.engine.config().activations.enabled);
    const Tensor ids = at::arange(14).view({2, 7});
    if (verified) {
      run.engine.verify(&models::LanguageModel::loss, run.model, ids, ids);
    } else {
      run.engine.backward(run.engine.forward(&models::LanguageModel::loss, run.model, ids, ids));
    }
    run.engine.step();
    return run.step()->grad_norm;
  };
  const double norm = train({}, false);
  EXPECT_NEAR(train({"activation_checkpointing={}"}, false), norm, 1e-5 * norm);
  EXPECT_NEAR(train({"activation_checkpointing={}"}, true), norm, 1e-5 * norm);
}

}  // namespace
}  // namespace deepshard::testing

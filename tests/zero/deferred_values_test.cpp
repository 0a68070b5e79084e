#include <deepshard/common/trace.h>
#include <deepshard/models/model_source.h>
#include <deepshard/parallel/tensor/deferred_shard.h>
#include <deepshard/tests/support/decoder_run.h>
#include <deepshard/tests/support/twins.h>
#include <deepshard/zero/params/sharded_init.h>

#include <random>

namespace deepshard::testing {
namespace {

zero::DeferredValues counting(uint64_t offset, int64_t& made) {
  return {offset, [offset, &made](const at::Tensor& out, Range range) {
            out.copy_(at::arange(range.begin, range.end) + static_cast<int64_t>(offset));
            made += range.size();
          }};
}

TEST(DeferredValues, AnyRangeOfAShardIsThatOfTheCutMatrix) {
  using parallel::Split;
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random()) % end; };
  const at::Tensor matrix = at::arange(12 * 18, at::kFloat).view({12, 18});
  for (const Split& split : {Split{0}, Split{1}, Split{0, 2}, Split{1, 3},
                             Split{0, 1, false, {3, 9}}, Split{0, 1, true}}) {
    const ShardSpec spec{split, {12, 18}};
    const int64_t parts = split.pad ? 5 : 3;
    for (int trial = 0; trial < 20; ++trial) {
      const int64_t part = below(parts);
      const at::Tensor expected = spec.cut(matrix, part, parts).flatten();
      const int64_t begin = below(expected.numel() + 1);
      const at::Tensor found = at::empty({below(expected.numel() - begin + 1)});
      int64_t made = 0;
      parallel::deferred_shard(counting(0, made), spec, part, parts)
          .write(found, {begin, begin + found.numel()});
      EXPECT_TRUE(identical(found, expected.narrow(0, begin, found.numel())));
    }
  }
}

TEST(RanksDeferredValues, ARankMakesOnlyItsShardUnlessAnOperatorOrOtherValuesNeedAll) {
  constexpr int64_t kElements = int64_t{257} * 129;
  enum Case { plain, read, different, secretly_different };
  for (const Case how : {plain, read, different, secretly_different}) {
    int64_t made = 0;
    auto model = std::make_shared<torch::nn::Module>();
    Engine engine(
        [&](const Mesh&) {
          const at::Tensor weight = model->register_parameter("weight", at::empty({257, 129}));
          const bool is_odd_one = how >= different && world().rank() == 1;
          zero::DeferredValues values = counting(is_odd_one ? 100 : 0, made);
          if (how == secretly_different) values.identity = 0;
          zero::ShardedInit::set_values(weight, values);
          if (how == read) {
            EXPECT_EQ(weight.t()[1][0].item<double>(), 1);
          }
          model->to(at::kHalf);
          model->to(test_device(), at::kFloat);
          return model;
        },
        config_with(stage_three()), quiet());
    // A rank makes its own shard, and checks one other.
    const int64_t shards = std::min(kElements, 2 * kElements / world().size());
    if (how != secretly_different) {
      EXPECT_NEAR(made, how == plain ? shards : kElements, 64 * world().size());
    }
    engine.with_whole_weights([&] {
      EXPECT_TRUE(identical(model->parameters()[0].flatten(),
                            at::arange(kElements).to(at::kHalf).to(at::kFloat)));
    });
  }
}

TEST(RanksDeferredValues, NoRankReceivesABuiltInModelsMatrices) {
  if (world().size() == 1) GTEST_SKIP();
  const models::Architecture large = llama_with({{"num_hidden_layers", 1},
                                                 {"hidden_size", 1032},
                                                 {"intermediate_size", 1040},
                                                 {"num_key_value_heads", 4},
                                                 {"vocab_size", 1031},
                                                 {"pad_token_id", 1030}});
  at::manual_seed(1);
  const auto whole = large.make({});
  storage::Tensors stored;
  for (const auto& param : whole->named_parameters()) stored[param.key()] = param->detach();
  for (const bool loads : {false, true}) {
    for (const int tensor : {1, 2}) {
      if (world().size() % tensor != 0 || world().size() == tensor) continue;
      int64_t received = 0;
      std::optional<TraceListener> listener(
          std::in_place, [&](const TraceEvent& event) { received += event.bytes; });
      std::shared_ptr<models::LanguageModel> model;
      Engine engine(
          [&](const Mesh& mesh) {
            at::manual_seed(1);
            model = loads ? models::ModelSource(large, stored, "stored").build(mesh.tensor())
                          : large.make(mesh.tensor());
            model->to(test_device());
            return model;
          },
          config_with(
              {"zero_optimization.stage=3", fmt::format("tensor_parallel.autotp_size={}", tensor)}),
          quiet());
      listener.reset();
      EXPECT_LT(received, 200'000);  // of 34 MB
      const at::NoGradGuard no_grad;
      const at::Tensor ids = at::arange(1023, 1031).view({1, 8});
      EXPECT_TRUE(close(engine.forward(&models::LanguageModel::logits, model, ids),
                        whole->logits(ids), 1e-5));
    }
  }
}

}  // namespace
}  // namespace deepshard::testing

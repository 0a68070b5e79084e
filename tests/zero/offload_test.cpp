#include <deepshard/tests/zero/tower.h>
#include <sys/resource.h>

namespace deepshard::testing {
namespace {

std::vector<at::Tensor> weights_after_training(const Settings& settings) {
  at::manual_seed(1);
  const auto net = make_odd_sizes();
  net->to(test_device());
  Engine engine(net,
                config_with(settings + Settings{"gradient_accumulation_steps=2",
                                                "deepshard.cpu.fused_kernels=false"}),
                quiet());
  for (int micro = 0; micro < 6; ++micro) {
    engine.backward(
        engine.forward(&Net::loss, net, samples(4, micro * world().size() + world().rank())));
    engine.step();
  }
  std::vector<at::Tensor> values;
  engine.with_whole_weights([&] {
    for (const at::Tensor& weight : net->parameters()) values.push_back(weight.detach().clone());
  });
  return values;
}

TEST(RanksOffload, ChangesNoBit) {
  const Scratch scratch;
  const std::string host = "zero_optimization.offload_optimizer.device=cpu";
  const std::string host_weights = "zero_optimization.offload_param.device=cpu";
  const std::string disk = offload_to_disk("optimizer", scratch);
  const std::string disk_weights = offload_to_disk("param", scratch);
  for (const char* rule :
       {R"(optimizer={"type": "AdamW", "params": {"lr": 0.01}})",
        R"(optimizer={"type": "Adagrad", "params": {"initial_accumulator_value": 0.5}})"}) {
    for_each_stage([&](const Settings& stage) {
      const Settings base = stage + Settings{rule, zero_key("reduce_bucket_size", 500)};
      const auto expected = weights_after_training(base);
      std::vector<Settings> offloads{{host}, {disk, zero_key("sub_group_size", 100)}};
      if (stage == stage_three())
        offloads.insert(offloads.end(), {{host_weights},
                                         {disk_weights},
                                         {host, disk_weights},
                                         {disk, host_weights},
                                         {disk, disk_weights}});
      for (const Settings& offload : offloads)
        EXPECT_TRUE(identical(weights_after_training(base + offload), expected)) << offload.back();
    });
  }
}

TEST(RanksOffload, HoldsForLambAndMasterWeights) {
  const Scratch scratch;
  const Settings disks{offload_to_disk("optimizer", scratch), offload_to_disk("param", scratch),
                       zero_key("sub_group_size", 200)};
  for_each_stage([&](const Settings& stage) {
    Twins(make_odd_sizes,
          stage + disks +
              Settings{R"(optimizer={"type": "Lamb", "params": {"lr": 0.05, "eps": 1e-6}})"})
        .train(3);
    Twins(make_mlp, stage + disks + Settings{"bf16.enabled=true"}).train(2);
  });
}

TEST(RanksOffload, AMissingPathOrAFullDiskStopsAllRanksAtTheStart) {
  const Scratch scratch;
  const auto refuses = [](std::string_view part, const Settings& settings) {
    return fails_with(part, [&] {
      const Engine engine(make_mlp(), config_with(stage_three() + settings), quiet());
    });
  };
  for (const std::string block : {"optimizer", "param"}) {
    const std::string key = "zero_optimization.offload_" + block;
    EXPECT_TRUE(refuses("nvme needs a folder", {key + ".device=nvme"}));
    EXPECT_TRUE(refuses(key + ".nvme_path): No such file",
                        {key + ".device=nvme",
                         key + ".nvme_path=" + scratch / (world().rank() == 0 ? "absent" : "")}));
  }
  if (world().size() > 1) return;  // the limit would also hit the transports' own files
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const std::array verdicts{refuses("is full", {offload_to_disk("optimizer", scratch)}),
                            refuses("is full", {offload_to_disk("param", scratch)})};
  setrlimit(RLIMIT_FSIZE, &usual);
  for (const Verdict& verdict : verdicts) EXPECT_TRUE(verdict);
}

}  // namespace
}  // namespace deepshard::testing

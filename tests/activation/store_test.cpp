// The options of activation_checkpointing: they change no bit, and save what they promise.
#include <c10/core/StreamGuard.h>
#include <deepshard/device/streams.h>
#include <deepshard/examples/unet/unet.h>
#include <deepshard/tests/activation/outcomes.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/usage.h>
#include <sys/resource.h>
#include <torch/csrc/autograd/autograd.h>

namespace deepshard::testing {
namespace {

using at::Tensor;
using enum MemoryKind;

std::string option(std::string_view name, std::string_view value = "true") {
  return fmt::format("activation_checkpointing.{}={}", name, value);
}

std::string tensor_groups(int size) { return fmt::format("tensor_parallel.autotp_size={}", size); }

/// Whatever really takes checkpointed inputs off the test device.
Settings offload(const Scratch& scratch) {
  if (!test_device().is_cpu()) return {option("cpu_checkpointing")};
  return {option("cpu_checkpointing"), "deepshard.activation_offload_path=" + scratch / "spill"};
}

MemoryTier far_tier() { return test_device().is_cpu() ? MemoryTier::disk : MemoryTier::host; }

/// All 8 mixes of the three options. On a CPU, offload is tried with and without a folder.
void for_each_mix(const std::function<void(const Settings&)>& test) {
  const Scratch scratch;
  for (int mix = 0; mix < (test_device().is_cpu() ? 12 : 8); ++mix) {
    Settings settings{option("number_checkpoints", "12")};
    if ((mix & 1) != 0) settings.push_back(option("partition_activations"));
    if ((mix & 2) != 0) settings.push_back(option("contiguous_memory_optimization"));
    if ((mix & 4) != 0) settings = settings + offload(scratch);
    if ((mix & 8) != 0) settings.push_back(option("cpu_checkpointing"));
    SCOPED_TRACE(mix);
    test(settings);
  }
}

struct Model : torch::nn::Module {
  virtual Tensor loss(const Mesh& mesh) = 0;
};
using ModelMaker = std::function<std::shared_ptr<Model>(bool recompute)>;

struct Segmenter : Model {
  explicit Segmenter(bool recompute)
      : net(register_module("net", std::make_shared<unet::UNet>(3, 2, recompute))) {}
  Tensor loss(const Mesh& /*mesh*/) override {
    return net->forward(noise({3, 1, 13, 11})).square().mean();
  }

  std::shared_ptr<unet::UNet> net;
};

/// One weight in 14 regions, with awkward inputs. One differs between tensor-parallel ranks.
struct Awkward : Model {
  explicit Awkward(bool recompute) : call{recompute} {}

  static Tensor layer(const Tensor& weight, const std::array<Tensor, 9>& in) {
    const auto& [x, mask, absent, transposed, gapped, expanded, own, empty, on_host] = in;
    EXPECT_FALSE(absent.defined());
    EXPECT_EQ(transposed.stride(0), 1);
    EXPECT_EQ(gapped.stride(1), 2);
    EXPECT_EQ(expanded.stride(0), 0);
    const Tensor h =
        (x.mm(weight) * transposed + gapped * expanded).masked_fill(mask, 0) * on_host +
        empty.sum();
    // This factor is 1, unless `own` has been mixed with another rank's.
    return at::dropout(h.tanh(), 0.2, true) * (own.ge(own.max()).all() * own.ne(0).all());
  }

  Tensor loss(const Mesh& mesh) override {
    Tensor x = noise({5, 7});
    const Tensor mask = noise({5, 7}) > 1;
    const Tensor own =
        at::full({3 + mesh.tensor().rank() % 2, 3}, mesh.tensor().rank() + 1.0, test_device());
    for (int i = 0; i < 14; ++i) {
      const Tensor wide = noise({5, 15});
      const Tensor before = wide.clone();
      x = call(&layer, weight,
               std::array<Tensor, 9>{x,
                                     mask,
                                     {},
                                     noise({7, 5}).t(),
                                     wide.slice(1, 1, 15, 2),
                                     noise({7}).expand({5, 7}),
                                     i % 2 == 0 ? own : own.slice(0, 0, 3) + 0,
                                     noise({0}),
                                     at::rand({}) + 1});
      EXPECT_TRUE(identical(wide, before));
    }
    return x.square().mean();
  }

  Caller call;
  Tensor weight = register_parameter("weight", at::randn({7, 7}) / 2);
};

/// Three steps. Returns the last gradients, the parameters, the buffers and later random draws.
std::vector<Tensor> train(const ModelMaker& make, bool recompute, const Settings& settings) {
  at::manual_seed(1);
  const auto model = make(recompute);
  model->to(test_device());
  Engine engine(model, config_with(Settings{"optimizer.params.lr=0.1"} + settings), quiet());
  at::manual_seed(engine.mesh().data().rank());
  std::vector<Tensor> results;
  for (int step = 0; step < 3; ++step) {
    const Tensor loss = engine.forward(&Model::loss, model, engine.mesh());
    if (step == 2)
      results = engine.forward(
          [&] { return torch::autograd::grad({loss}, model->parameters(), {}, true); });
    engine.backward(loss);
    engine.step();
  }
  EXPECT_EQ(engine.memory_report()(kept_inputs).now, 0);
  engine.with_whole_weights([&] {
    for (const auto& list : {model->parameters(), model->buffers(), {at::rand({4}), noise({4})}}) {
      for (const Tensor& tensor : list) results.push_back(tensor.detach().clone());
    }
  });
  for (Tensor& result : results) result = result.cpu();
  return results;
}

std::vector<int> group_sizes() {
  return world().size() == 4 ? std::vector{2, 4} : std::vector{world().size()};
}

TEST(RanksStore, NoMixOfOptionsChangesABit) {
  for (const ModelMaker& make : {ModelMaker(std::make_shared<Segmenter, bool>),
                                 ModelMaker(std::make_shared<Awkward, bool>)}) {
    for (const int size : group_sizes()) {
      const Settings mesh{tensor_groups(size), "zero_optimization.stage=2"};
      const auto expected = train(make, false, mesh);
      for_each_mix([&](const Settings& mix) {
        EXPECT_TRUE(identical(train(make, true, mesh + mix), expected));
      });
    }
  }
}

TEST(RanksStore, AParameterInManyRegionsIsReducedOnceAtEveryStage) {
  const ModelMaker make = std::make_shared<Awkward, bool>;
  for_each_stage([&](const Settings& stage) {
    const auto expected = train(make, false, stage);
    EXPECT_TRUE(identical(train(make, true, stage), expected));
    EXPECT_TRUE(identical(train(make, true, stage + Settings{"deepshard.selective_recompute=true"}),
                          expected));
  });
}

TEST(RanksStore, OverlapAndOtherStreamsChangeNoBit) {
  const Scratch scratch;
  const ModelMaker make = std::make_shared<Segmenter, bool>;
  for_each_stage([&](const Settings& stage) {
    const Settings buckets = stage + Settings{"zero_optimization.reduce_bucket_size=1"};
    const auto expected =
        train(make, false,
              buckets + Settings{"zero_optimization.overlap_comm=false",
                                 "zero_optimization.stage3_prefetch_bucket_size=0"});
    for (int repeat = 0; repeat < 2; ++repeat) {
      const c10::OptionalStreamGuard stream(repeat == 0 ? std::nullopt
                                                        : device::new_stream(test_device()));
      EXPECT_TRUE(identical(
          train(make, true,
                buckets + offload(scratch) + Settings{"zero_optimization.overlap_comm=true"}),
          expected));
    }
  });
}

/// Twelve regions, whose inputs dwarf the weight. No group size divides an input.
class Column {
 public:
  static constexpr int64_t kRows = 4099;
  static constexpr int64_t kInput = kRows * 7 * 4;
  static constexpr int64_t kRegions = 12;

  explicit Column(const Settings& settings) : engine(model, config_with(settings), quiet(&log)) {}

  Tensor forward(int64_t rows = kRows, bool same_input = false) {
    return engine.forward([&] {
      Tensor x = at::ones({rows, 7}, test_device());
      Tensor loss = at::zeros({}, test_device());
      for (int i = 0; i < kRegions; ++i) {
        const Tensor y =
            checkpoint([](const Tensor& w, const Tensor& in) { return (in * w).sin(); }, weight, x);
        if (same_input) loss = loss + y.mean();
        if (!same_input) x = y;
      }
      return loss + x.mean();
    });
  }

  void step(int64_t rows = kRows) {
    engine.backward(forward(rows));
    engine.step();
  }

  MemoryUse kept(MemoryTier tier = MemoryTier::device) const {
    return engine.memory_report()(kept_inputs, tier);
  }

  std::string log;
  std::shared_ptr<torch::nn::Module> model = std::make_shared<torch::nn::Module>();
  Tensor weight = model->register_parameter("weight", at::ones({7}, test_device()));
  Engine engine;
};

constexpr int64_t kSlack = 4096;  // alignment, and scalars

TEST(RanksStore, PartitioningStoresOneShardPerRank) {
  for (const int size : group_sizes()) {
    Column column({tensor_groups(size), option("partition_activations")});
    const int64_t before = take_device_usage().live;
    const Tensor loss = column.forward();
    const int64_t share = Column::kRegions * Column::kInput / size;
    EXPECT_NEAR(take_device_usage().live - before, share, kSlack);
    EXPECT_NEAR(column.kept().now, share, Column::kRegions * size);
    column.engine.backward(loss);
    EXPECT_LE(column.kept().peak, share + (size > 1 ? 2 * Column::kInput : 0) + kSlack);
    EXPECT_EQ(static_cast<bool>(contains(column.log, "set tensor_parallel.autotp_size")),
              size == 1 && world().rank() == 0);
  }
}

TEST(RanksStore, OffloadLeavesAtMostTwoRegionsOnTheDevice) {
  const Scratch scratch;
  const auto peak_of_step = [](Column& column) {
    const int64_t before = take_device_usage().live;
    column.step();
    return take_device_usage().peak - before;
  };
  Column plain({});
  const int64_t all_kept = peak_of_step(plain);
  for (const int size : {1, world().size()}) {
    Column column(offload(scratch) +
                  Settings{tensor_groups(size), option("partition_activations")});
    EXPECT_LE(peak_of_step(column), all_kept - (Column::kRegions - 2) * Column::kInput + kSlack);
    EXPECT_LE(column.kept().peak, 2 * Column::kInput + kSlack);
    EXPECT_NEAR(column.kept(far_tier()).peak,
                Column::kRegions * Column::kInput / static_cast<double>(size), kSlack);
    const int64_t before = take_device_usage().live;
    const Tensor loss = column.forward();
    EXPECT_LE(take_device_usage().live - before, Column::kInput + kSlack);
  }
}

TEST(RanksStore, ATensorPassedToManyRegionsIsStoredOnce) {
  Column column({option("contiguous_memory_optimization"), option("number_checkpoints", "12")});
  const Tensor loss = column.forward(Column::kRows, true);
  EXPECT_EQ(column.kept().now, Column::kInput);
}

TEST(RanksStore, HoldsEditedArgumentsAndCopesWithAliases) {
  const Scratch scratch;
  Column column(offload(scratch));
  const auto loss_of = [&](const Caller& call) {
    const auto edits = [](const Tensor& w, const Tensor& in) { return in.relu_() * w; };
    const auto aliases =
        unchecked_captures([w = column.weight](const Tensor& detached, const Tensor& in) {
          return (in * w + detached).sin();
        });
    const auto peeks = [](const Tensor& in) {
      return in.as_strided({5}, {1}, in.storage_offset() + 9).sin();
    };
    Tensor x = at::ones({Column::kRows, 7}, test_device()) * column.weight;
    x = call(aliases, column.weight.detach(), call(edits, column.weight, x));
    return call(peeks, x[1]).sum();
  };
  const Tensor loss = column.engine.forward(loss_of, Caller{true});
  EXPECT_GE(column.kept(far_tier()).now, 2 * Column::kInput);
  EXPECT_TRUE(identical(torch::autograd::grad({loss}, {column.weight}),
                        torch::autograd::grad({loss_of({false})}, {column.weight})));
}

int64_t count_of(const std::string& text, std::string_view part) {
  int64_t count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(CheckpointArena, IsSizedByTheCountAndOtherwiseGrowsWithOneWarning) {
  for (const auto& [count, warnings] : {std::pair{20, 0}, {12, 0}, {5, 1}, {0, 1}}) {
    Column column({option("contiguous_memory_optimization"),
                   option("number_checkpoints", std::to_string(count))});
    column.step();
    const int64_t reserved = column.kept().reserved;
    EXPECT_NEAR(reserved, std::max(12, count) * Column::kInput, kSlack);
    for (const int64_t rows : {Column::kRows, Column::kRows / 3, Column::kRows}) {
      const int64_t before = take_device_usage().live;
      const Tensor loss = column.forward(rows);
      EXPECT_LE(take_device_usage().live - before, kSlack) << "a checkpointed input was allocated";
      column.engine.backward(loss);
      column.engine.step();
    }
    EXPECT_EQ(column.kept().reserved, reserved);
    EXPECT_EQ(count_of(column.log, "grows as needed"), warnings) << count;
    column.step(3 * Column::kRows);
    column.step(4 * Column::kRows);
    EXPECT_EQ(count_of(column.log, "grows as needed"), 1);
  }
}

TEST(CheckpointProfile, LogsEachPassOfEachRegion) {
  Column column({option("profile")});
  column.step();
  EXPECT_EQ(count_of(column.log, ": forward "), Column::kRegions);
  EXPECT_EQ(count_of(column.log, ": recomputation "), Column::kRegions);
  EXPECT_TRUE(contains(column.log, "(region 12): recomputation"));
  EXPECT_TRUE(contains(column.engine.memory_report().to_string(), "checkpointed inputs   device"));
}

TEST(CheckpointStore, OutlivesItsEngine) {
  const Scratch scratch;
  std::optional<Column> column(std::in_place, offload(scratch));
  const Tensor weight = column->weight;
  const Tensor loss = column->forward();
  const Tensor expected = torch::autograd::grad({column->forward()}, {weight})[0];
  column.reset();
  EXPECT_TRUE(identical(torch::autograd::grad({loss}, {weight})[0], expected));
}

TEST(Spill, AFullDiskIsAClearErrorAndNoFileIsEverSeen) {
  const Scratch scratch;
  Column column(offload(scratch));
  const Tensor loss = column.forward(100);
  EXPECT_TRUE(std::filesystem::is_empty(scratch / "spill"));
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{3 * Column::kInput, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const Verdict refused = fails_with("is full", [&] { column.forward(); });
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_TRUE(refused);
  column.step();
  EXPECT_TRUE(fails_with("cannot create a file", [&] {
    const Column other({"deepshard.activation_offload_path=" + scratch.write("a file", "")});
  }));
}

TEST(SimStore, AllocatesPinnedMemoryOnce) {
  Column column({option("cpu_checkpointing")});
  column.step();
  EXPECT_NEAR(sim::take_usage(true).live, Column::kRegions * Column::kInput, kSlack);
  column.step();
  const sim::Usage pinned = sim::take_usage(true);
  EXPECT_EQ(pinned.allocations, 1);  // the few bytes of the step's statistics
  EXPECT_NEAR(pinned.peak, Column::kRegions * Column::kInput, kSlack);
}

TEST(SimStore, EveryKindOfWaitIsNeeded) {
  for (const bool by_compute_stream : {true, false}) {
    for (const bool in_backward : {true, false}) {
      Column column({option("cpu_checkpointing")});
      const auto drop = [&] {
        sim::drop_waits([=](int waiter, int) { return (waiter == 0) == by_compute_stream; });
      };
      if (!in_backward) drop();
      const Tensor loss = column.forward();
      sim::drop_waits({});
      if (in_backward) drop();
      column.engine.backward(loss);
      sim::drop_waits({});
      EXPECT_FALSE(sim::take_faults().empty()) << by_compute_stream << in_backward;
      device::synchronize(test_device());
    }
  }
}

TEST(SimStore, SynchronizesAtBoundariesOnlyIfAsked) {
  for (const bool asked : {true, false}) {
    Column column({option("synchronize_checkpoint_boundary", asked ? "true" : "false")});
    const int64_t before = sim::device_synchronizations();
    column.step();
    EXPECT_EQ(sim::device_synchronizations() - before, asked ? 4 * Column::kRegions : 0);
  }
}

}  // namespace
}  // namespace deepshard::testing

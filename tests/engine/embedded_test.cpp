// With --host-mpi, these run on half the ranks of an application that has started MPI itself.
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <deepshard/data.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/support/usage.h>
#include <malloc.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/transforms/stack.h>

#include <csignal>

namespace deepshard::testing {
namespace {

/// Whatever might use another thread, or a file.
Settings busy(const Scratch& scratch) {
  return adamw() + stage_three() +
         Settings{"zero_optimization.overlap_comm=true", offload_to_disk("optimizer", scratch)};
}

int64_t entries_of(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST(RanksEmbedded, TwentyEnginesLeaveNoMemoryNoFileAndNoThread) {
  const SharedScratch shared;
  const Scratch scratch;
  const auto live_once = [&](int serial) {
    Trainee trainee(make_tied, busy(scratch));
    trainee.train(1, 2);
    trainee.save(shared / std::to_string(serial));
  };
  const auto heap = [] { return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  for (int serial = 0; serial < 3; ++serial)
    live_once(serial);  // LibTorch and MPI set themselves up
  const std::array before{entries_of("/proc/self/fd"), entries_of("/proc/self/task"),
                          entries_of("/proc/self/map_files"), take_device_usage().live};
  const double heap_before = heap();
  for (int serial = 3; serial < 23; ++serial) live_once(serial);
  EXPECT_EQ(entries_of("/proc/self/fd"), before[0]);
  EXPECT_EQ(entries_of("/proc/self/task"), before[1]);
  EXPECT_EQ(entries_of("/proc/self/map_files"), before[2]);
  EXPECT_EQ(take_device_usage().live, before[3]);
  // A channel's buffers alone are 512 KB.
  EXPECT_LT(heap() - heap_before, 400e3);
}

TEST(RanksEmbedded, OnlyTheGivenRanksTrainAndTheyEqualPlainTraining) {
  for_each_stage([](const Settings& stage) {
    Twins(make_tied,
          stage + Settings{"optimizer.params.lr=0.1", "zero_optimization.overlap_comm=true"})
        .train(3);
  });
}

TEST(RanksEmbedded, SetsNoSignalHandlerAndPrintsNothingUnlessAsked) {
  const auto handlers = [] {
    std::vector<void (*)(int)> all;
    for (int signal = 1; signal < SIGRTMIN - 2; ++signal) {
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  const Options options{.world = world()};
  const auto before = handlers();
  const Scratch scratch;
  for (const bool asked : {false, true}) {
    ::testing::internal::CaptureStdout();
    ::testing::internal::CaptureStderr();
    {
      Trainee trainee(
          make_mlp,
          busy(scratch) + Settings{"no_such_key=1"} + Settings(asked ? 1 : 0, "steps_per_print=1"),
          0, options);
      trainee.train(1, 1);
      EXPECT_EQ(handlers(), before);
    }
    const std::string printed =
        ::testing::internal::GetCapturedStdout() + ::testing::internal::GetCapturedStderr();
    EXPECT_EQ(printed.empty(), !asked || world().rank() != 0) << printed;
  }
}

TEST(RanksEmbedded, LeavesTheApplicationsLibTorchWorkAsItWas) {
  const at::Tensor matrix = samples(300, 1);
  const auto own_work = [&] {
    const at::Tensor x = matrix.clone().requires_grad_();
    x.mm(matrix.t()).square().sum().backward();
    return x.grad();
  };
  const int threads = at::get_num_threads();
  const at::Tensor expected = own_work();
  Trainee trainee(make_mlp,
                  {"deepshard.cpu.threads=3", "torch_autocast.enabled=true", "fp16.loss_scale=1"});
  const at::Tensor draws = at::globalContext().defaultGenerator(at::kCPU).get_state();
  trainee.train(1, 1);
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    EXPECT_EQ(trainee.engine.forward(at::get_num_threads), 3);
  }
  EXPECT_EQ(at::get_num_threads(), threads);
  EXPECT_FALSE(at::autocast::is_autocast_enabled(test_device().type()));
  EXPECT_TRUE(identical(at::globalContext().defaultGenerator(at::kCPU).get_state(), draws));
  const at::Tensor result = own_work();
  EXPECT_TRUE(identical(result, expected));
  EXPECT_FALSE(torch_ext::tensor_arena().owns(result.data_ptr()));
}

TEST(RanksData, RanksShareEachEpochAsOneRankWouldTakeIt) {
  const Settings sizes{"train_micro_batch_size_per_gpu=2", "train_batch_size=24"};
  const Engine engine(make_mlp(), config_with(sizes), quiet());
  const Engine alone(make_mlp(), config_with(sizes), {.world = Group()});
  const auto epochs_of = [](const Engine& trainer, DataOptions options) {
    namespace data = torch::data;
    options.drop_last = true;
    const auto loader = make_data_loader(data::datasets::TensorDataset(at::arange(80))
                                             .map(data::transforms::Stack<data::TensorExample>()),
                                         trainer, options);
    const Group& ranks = trainer.mesh().data();
    std::vector<at::Tensor> epochs;
    for (int epoch = 0; epoch < 2; ++epoch) {
      std::vector<at::Tensor> batches;
      for (const data::TensorExample& batch : *loader) {
        batches.push_back(batch.data.repeat({ranks.size()}));
        ranks.all_gather(batches.back());
      }
      epochs.push_back(at::cat(batches));
    }
    return epochs;
  };
  const auto epochs = epochs_of(engine, {.seed = 5, .workers = 2});
  EXPECT_TRUE(identical(epochs, epochs_of(alone, {.seed = 5})));
  EXPECT_EQ(std::get<0>(at::_unique(epochs[0])).numel(), 72);
  EXPECT_FALSE(identical(epochs[0], epochs[1]));
  EXPECT_TRUE(identical(epochs_of(engine, {.shuffle = false})[1], at::arange(72)));
  EXPECT_TRUE(
      identical(epochs_of(engine, {.seed = 5, .start = 48}), {epochs[0].slice(0, 48), epochs[1]}));
  EXPECT_TRUE(identical(epochs_of(engine, {.seed = 5, .start = 72})[0], epochs[1]));
  EXPECT_TRUE(
      fails_with("one step needs 24", [&] { RankSampler(23, engine, {.drop_last = true}); }));
}

TEST(Embedded, WithoutALogAFailureToSaveStillShowsOnStderr) {
  const Scratch scratch;
  ::testing::internal::CaptureStderr();
  {
    Trainee trainee(make_mlp, {}, 0, {.world = Group()});
    trainee.net->named_parameters()["out.bias"].data().fill_(std::nan(""));
    trainee.engine.save(scratch / "run");
  }
  EXPECT_TRUE(contains(::testing::internal::GetCapturedStderr(), "out.bias"));
}

}  // namespace
}  // namespace deepshard::testing

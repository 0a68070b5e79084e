#include <deepshard/checkpoints/folder.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/tests/engine/trainee.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>

namespace deepshard::testing {
namespace {

std::vector<std::string> names_in(const std::string& folder) {
  world().barrier();
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.insert(entry.path().filename());
  return {names.begin(), names.end()};
}

void replace_file(const std::filesystem::path& file, const std::string& bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
}

TEST(RanksCheckpointFolder, DamageIsNamedWithTheLastGoodCheckpoint) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, adamw() + stage_three());
  trainee.train(1, 1);
  const auto good = trainee.save(scratch / "run");
  trainee.train(2, 2);
  const auto newest = trainee.save(scratch / "run");
  trainee.train(3, 3);
  const auto weights = trainee.weights();
  for (const std::string& name :
       {fmt::format("rank-{}.safetensors", world().size() - 1), std::string("manifest.json")}) {
    const std::filesystem::path file = newest / name;
    const std::string bytes = read_file(file);
    std::string altered = bytes;
    altered[bytes.size() - 9] ^= 1;
    for (const std::optional<std::string>& damaged :
         {std::optional(altered), {bytes.substr(0, bytes.size() / 2)}, {""}, {}}) {
      on_first_rank(
          [&] { damaged ? replace_file(file, *damaged) : void(std::filesystem::remove(file)); });
      for (const std::string& part :
           {file.string(), "The last good checkpoint is " + good.string()})
        EXPECT_TRUE(fails_with(part, [&] { trainee.engine.load(scratch / "run"); }));
    }
    on_first_rank([&] { replace_file(file, bytes); });
    world().barrier();
  }
  EXPECT_TRUE(identical(trainee.weights(), weights));
  EXPECT_EQ(trainee.engine.load(good).step, 1);
}

TEST(RanksCheckpointFolder, NothingFoundIsAnError) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, {});
  on_first_rank([&] { std::filesystem::create_directories(scratch / "run/0001-step-5.partial"); });
  EXPECT_FALSE(has_save(scratch / "run"));
  EXPECT_TRUE(fails_with("there is no checkpoint", [&] { trainee.engine.load(scratch / "run"); }));
  EXPECT_TRUE(fails_with("does not exist", [&] { trainee.engine.load(scratch / "absent"); }));
  trainee.save(scratch / "run");
  EXPECT_EQ(names_in(scratch / "run"), Settings{"0001-step-0"});
}

TEST(RanksCheckpointFolder, AFullDiskOnOneRankLosesNothing) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, adamw() + Settings{"zero_optimization.stage=2"});
  trainee.train(1, 1);
  trainee.save(scratch / "run", {.keep = 1});
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{world().rank() == world().size() - 1 ? 5000 : usual.rlim_cur, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const Verdict verdict =
      fails_with("was not saved", [&] { trainee.save(scratch / "run", {.keep = 1}); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(verdict);
  trainee.train(2, 2);
  EXPECT_EQ(trainee.engine.load(scratch / "run").step, 1);
  EXPECT_EQ(names_in(scratch / "run"), Settings{"0001-step-1"});
}

TEST(RanksCheckpointFolder, KeepsTheLastFewAndOtherFiles) {
  const SharedScratch scratch;
  {
    Trainee trainee(make_mlp, adamw());
    on_first_rank([&] { std::filesystem::create_directories(scratch / "run/notes"); });
    for (int step = 1; step <= 4; ++step) {
      trainee.train(step, step);
      trainee.engine.save(scratch / "run", {.keep = 2});
    }
  }
  EXPECT_EQ(names_in(scratch / "run"), (Settings{"0003-step-3", "0004-step-4", "notes"}));
}

TEST(RanksCheckpointFolder, ACheckpointThatGivesNoFiniteLossDisplacesNoOther) {
  const SharedScratch scratch;
  {
    Trainee trainee(make_mlp, adamw());
    trainee.save(scratch / "run", {.keep = 1});
    trainee.train(1, 1);
    trainee.net->parameters()[0].detach().fill_(INFINITY);
    for (int step = 2; step <= 4; ++step) {
      trainee.save(scratch / "run", {.keep = 1});
      trainee.train(step, step);
    }
  }
  EXPECT_EQ(names_in(scratch / "run").front(), "0001-step-0");
}

TEST(RanksCheckpointFolder, ParametersWithNanAreNotSaved) {
  const SharedScratch scratch;
  {
    Trainee trainee(make_mlp, adamw());
    trainee.save(scratch / "run", {.keep = 1});
    trainee.net->parameters()[2].detach()[66].fill_(NAN);
    trainee.engine.save(scratch / "run", {.keep = 1});
    // Whichever ranks know of a failure, all or none throw in the next collective call.
    if (world().rank() == 0) {
      EXPECT_TRUE(
          fails_with("parameter norm.weight holds NaN", [&] { trainee.engine.wait_for_save(); }));
    }
    if (world().size() > 1) {
      EXPECT_TRUE(fails_with("holds NaN", [&] { trainee.engine.load(scratch / "run"); }));
    }
    trainee.engine.load(scratch / "run");
  }
  EXPECT_EQ(names_in(scratch / "run"), Settings{"0001-step-0"});
}

TEST(RanksCheckpointFolder, EachFolderKeepsItsOwnFewAndAbandonedCheckpointsDoNotCount) {
  const SharedScratch scratch;
  {
    Trainee trainee(make_mlp, adamw());
    for (int step = 1; step <= 3; ++step) {
      trainee.train(step, step);
      trainee.engine.save(scratch / "run", {.keep = 2});
      trainee.engine.save(scratch / "best", {.keep = 1});
    }
    trainee.train(4, 4);
    trainee.engine.load(scratch / "run/0002-step-2");
    trainee.train(3, 4);
    trainee.engine.save(scratch / "run/", {.keep = 2});
  }
  EXPECT_EQ(names_in(scratch / "best"), Settings{"0003-step-3"});
  EXPECT_EQ(names_in(scratch / "run"), (Settings{"0002-step-2", "0003-step-3", "0004-step-4"}));
}

TEST(RanksCheckpointFolder, AnotherRunsFolderIsRefusedUnlessAsked) {
  const SharedScratch scratch;
  Trainee(make_mlp, {}).save(scratch / "run");
  {
    Trainee second(make_mlp, {});
    EXPECT_TRUE(fails_with("another run's checkpoints", [&] { second.save(scratch / "run"); }));
    second.train(1, 1);
    second.save(scratch / "run", {.overwrite = true});
  }
  EXPECT_EQ(names_in(scratch / "run"), Settings{"0002-step-1"});
}

TEST(RanksCheckpointFolder, RefusesAnotherModelOrOptimizerAndAnUnfinishedStep) {
  const SharedScratch scratch;
  Trainee trainee(make_mlp, adamw());
  trainee.save(scratch / "run");
  EXPECT_TRUE(fails_with("the checkpoint lacks mix.weight",
                         [&] { Trainee(make_tied, adamw()).engine.load(scratch / "run"); }));
  EXPECT_TRUE(fails_with("keep the optimizer",
                         [&] { Trainee(make_mlp, {}).engine.load(scratch / "run"); }));
  trainee.engine.backward(trainee.engine.forward(&Net::loss, trainee.net, samples(4, 1)));
  EXPECT_TRUE(fails_with("flush first", [&] { trainee.save(scratch / "run"); }));
  EXPECT_TRUE(trainee.engine.flush());
}

TEST(Checksum, TheChecksumIsCrc32cInAnyPieces) {
  EXPECT_EQ(storage::checksum("123456789"), 0xE3069283);
  std::string bytes(100'000, 0);
  uint32_t slow = ~0U;
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<char>(i * i >> 3);
    slow ^= static_cast<unsigned char>(bytes[i]);
    for (int bit = 0; bit < 8; ++bit) slow = (slow >> 1) ^ ((slow & 1) * 0x82F63B78);
  }
  for (const size_t cut : {0, 1, 7, 4097, 99'999})
    EXPECT_EQ(storage::checksum(bytes.substr(cut), storage::checksum(bytes.substr(0, cut))), ~slow);
}

}  // namespace
}  // namespace deepshard::testing

// Times a step of a reversible sequence against the same couplings with stored activations, in
// alternating rounds on one thread.
#include <deepshard/examples/revnet/nets.h>
#include <fmt/format.h>

#include <chrono>

namespace {

namespace nn = torch::nn;
constexpr int kDepth = 16;
constexpr int kRounds = 9;

class Contestant {
 public:
  Contestant(const std::function<nn::Sequential()>& branch, bool reversible)
      : reversible_(reversible),
        engine_(build(branch),
                deepshard::ConfigSource::from_text(R"({"train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}, "deepshard": {"cpu": {"threads": 1}}})")) {
  }

  double step_seconds(const torch::Tensor& input) {
    const auto start = std::chrono::steady_clock::now();
    engine_.backward(engine_.forward(
        [&](torch::Tensor x) {
          if (reversible_) return sequence_->forward(x).square().mean();
          std::vector<torch::Tensor> halves = x.chunk(2, 1);
          for (size_t i = 0; i < branches_.size(); ++i)
            halves[i % 2] = halves[i % 2] + branches_[i]->forward(halves[1 - i % 2]);
          return torch::cat(halves, 1).square().mean();
        },
        input));
    engine_.step();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::shared_ptr<nn::Module> build(const std::function<nn::Sequential()>& branch) {
    torch::manual_seed(1);
    for (int i = 0; i < kDepth; ++i) {
      branches_.insert(branches_.end(), {branch(), branch()});
      sequence_->push_back(
          std::make_shared<deepshard::AdditiveCoupling>(branches_.end()[-2], branches_.back()));
    }
    return sequence_;
  }

  bool reversible_;
  std::vector<nn::Sequential> branches_;
  std::shared_ptr<deepshard::ReversibleSequence> sequence_ =
      std::make_shared<deepshard::ReversibleSequence>();
  deepshard::Engine engine_;
};

void race(const char* name, const std::function<nn::Sequential()>& branch,
          const torch::Tensor& input) {
  Contestant plain(branch, false);
  Contestant ours(branch, true);
  std::array<std::vector<double>, 3> figures;
  for (int round = -2; round < kRounds; ++round) {
    const std::array seconds{plain.step_seconds(input), ours.step_seconds(input)};
    for (size_t i = 0; round >= 0 && i < figures.size(); ++i)
      figures[i].push_back(i < 2 ? seconds[i] : seconds[1] / seconds[0]);
  }
  for (std::vector<double>& list : figures) std::ranges::sort(list);
  fmt::print("| {} | {:.2f} | {:.2f} | {:.2f} ({:.2f} to {:.2f}) |\n", name,
             figures[0][kRounds / 2], figures[1][kRounds / 2], figures[2][kRounds / 2],
             figures[2].front(), figures[2].back());
}

}  // namespace

int main() try {
  fmt::print(
      "| Branch | Stored, s | Reversible, s | Ratio (lowest to highest) |\n|---|---|---|---|\n");
  race(
      "Two convolutions with BatchNorm", [] { return revnet::residual(32); },
      torch::randn({16, 64, 32, 32}));
  race(
      "An MLP with dropout",
      [] {
        return nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({256})), nn::Linear(256, 1024),
                              nn::GELU(), nn::Linear(1024, 256), nn::Dropout(0.1));
      },
      torch::randn({1024, 512}));
} catch (const std::exception& fault) {
  std::fprintf(stderr, "%s\n", fault.what());
  return 1;
}

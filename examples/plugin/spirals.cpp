// Trains your own model and data with the command's sharding, checkpoints, metrics and checks:
//   mpirun -np 2 deepshard train --model libspirals.so --model-option width=64
//     --config ds_config.json --steps 300 --eval-fraction 0.1
#include <deepshard/plugin.h>
#include <torch/nn/modules/linear.h>

#include <numbers>

namespace {

namespace parallel = deepshard::parallel;
using torch::nn::Linear;

constexpr int64_t kArms = 3;

/// The parallel layers are needed only for tensor parallelism. Plain layers work otherwise.
struct Block : torch::nn::Module {
  Block(int64_t width, const deepshard::Group& ranks)
      : up(register_module("up", parallel::ColumnLinear(Linear(width, 2 * width), ranks))),
        down(register_module("down", parallel::RowLinear(Linear(2 * width, width), ranks))) {}

  torch::Tensor forward(const torch::Tensor& x) { return x + down(torch::gelu(up(x))); }

  parallel::ColumnLinear up;
  parallel::RowLinear down;
};

struct Classifier : torch::nn::Module {
  Classifier(int64_t width, const deepshard::Group& ranks, bool with_recompute)
      : in(register_module("in", Linear(2, width))),
        block(register_module("block", std::make_shared<Block>(width, ranks))),
        out(register_module("out", Linear(width, kArms))),
        recompute(with_recompute) {}

  torch::Tensor forward(const torch::Tensor& points) {
    const torch::Tensor x = in(points).sin();
    return out(recompute ? deepshard::checkpoint(block, x) : block->forward(x));
  }

  Linear in;
  std::shared_ptr<Block> block;
  Linear out;
  bool recompute;
};

/// The task is to classify points by the arm of a spiral that they lie on.
class Spirals : public deepshard::Plugin {
 public:
  explicit Spirals(const deepshard::PluginArguments& arguments) {
    for (const auto& [key, value] : arguments.options) {
      if (key != "width") throw std::invalid_argument("the only option is width, not " + key);
      width_ = std::stoll(value);
    }
  }

  std::shared_ptr<torch::nn::Module> build(const deepshard::Mesh& mesh,
                                           const deepshard::Config& config) override {
    return model_ = std::make_shared<Classifier>(width_, mesh.tensor(), config.activations.enabled);
  }

  int64_t samples() const override { return 3000; }

  std::vector<torch::Tensor> batch(std::span<const int64_t> samples) override {
    const torch::Tensor index = torch::tensor(at::IntArrayRef(samples.data(), samples.size()));
    const torch::Tensor arm = index % kArms;
    const torch::Tensor radius = 0.5 + 3 * (index * std::numbers::phi).frac();
    const torch::Tensor angle = radius * 1.5 + arm * (2 * std::numbers::pi / kArms);
    return {torch::stack({radius * angle.cos(), radius * angle.sin()}, 1), arm};
  }

  torch::Tensor loss(const std::vector<torch::Tensor>& batch) override {
    return torch::cross_entropy_loss(model_->forward(batch[0]).to(torch::kFloat), batch[1]);
  }

 private:
  int64_t width_ = 32;
  std::shared_ptr<Classifier> model_;
};

}  // namespace

DEEPSHARD_PLUGIN(Spirals)

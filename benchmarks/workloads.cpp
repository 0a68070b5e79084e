// The seq2seq, unet and resnet of peers/models.py, as a user would write them, and a model of very
// many small tensors, in a plug-in:
//   deepshard train --model libbench_workloads.so --model-option workload=unet ...
#include <deepshard/plugin.h>
#include <torch/nn.h>

namespace {

namespace nn = torch::nn;
using torch::Tensor;

struct Workload : nn::Module {
  virtual Tensor loss(const Tensor& inputs, const Tensor& targets) = 0;
};

struct Seq2Seq : Workload {
  static constexpr int64_t kWords = 8000;
  static constexpr int64_t kWidth = 256;
  static constexpr int64_t kLength = 40;

  Tensor loss(const Tensor& inputs, const Tensor& targets) override {
    Tensor state;
    for (const Tensor& x : embedding(inputs).unbind(1)) state = encoder(x, state);
    std::vector<Tensor> states;
    for (const Tensor& x : embedding(torch::pad(targets.slice(1, 0, -1), {1, 0})).unbind(1))
      states.push_back(state = decoder(x, state));
    const Tensor logits = head(norm(torch::stack(states, 1)));
    return torch::cross_entropy_loss(logits.flatten(0, 1).to(torch::kFloat), targets.flatten());
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kWords, kWidth));
  nn::GRUCell encoder = register_module("encoder", nn::GRUCell(kWidth, kWidth));
  nn::GRUCell decoder = register_module("decoder", nn::GRUCell(kWidth, kWidth));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector{kWidth}));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kWords));
};

nn::Conv2d convolution(int64_t inputs, int64_t outputs, int64_t size) {
  const auto options = nn::Conv2dOptions(inputs, outputs, size).padding(size / 2);
  return nn::Conv2d{options};
}

struct ResidualBlock : nn::Module {
  ResidualBlock(int64_t inputs, int64_t outputs)
      : shortcut(register_module("shortcut", convolution(inputs, outputs, 1))),
        body(register_module(
            "body", nn::Sequential(convolution(inputs, outputs, 3), nn::LeakyReLU(),
                                   nn::BatchNorm2d(outputs), convolution(outputs, outputs, 3),
                                   nn::LeakyReLU(), nn::BatchNorm2d(outputs)))) {}

  Tensor forward(const Tensor& x) { return dropout(shortcut(x) + body->forward(x)); }

  nn::Conv2d shortcut;
  nn::Sequential body;
  nn::Dropout2d dropout = register_module("dropout", nn::Dropout2d(0.2));
};

struct UNet : Workload {
  static constexpr int64_t kChannels = 5;
  static constexpr int64_t kBase = 16;
  static constexpr size_t kDepth = 4;
  static constexpr int64_t kClasses = 20;

  explicit UNet(bool with_recompute) : recompute(with_recompute) {
    const auto add = [&](int64_t inputs, int64_t outputs) {
      blocks.push_back(register_module(std::to_string(blocks.size()),
                                       std::make_shared<ResidualBlock>(inputs, outputs)));
    };
    add(kChannels, kBase);
    for (size_t level = 0; level < kDepth; ++level) add(kBase << level, 2 * kBase << level);
    for (size_t level = kDepth; level-- > 0;) add(3 * kBase << level, kBase << level);
  }

  Tensor loss(const Tensor& inputs, const Tensor& targets) override {
    Tensor x = inputs;
    std::vector<Tensor> skips;
    for (size_t level = 0; level < blocks.size(); ++level) {
      if (level > kDepth) {
        x = torch::cat({upsample(x), skips.back()}, 1);
        skips.pop_back();
      }
      x = recompute ? deepshard::checkpoint(blocks[level], x) : blocks[level]->forward(x);
      if (level < kDepth) x = pool(skips.emplace_back(x));
    }
    return torch::cross_entropy_loss(head(x).to(torch::kFloat), targets);
  }

  bool recompute;
  std::vector<std::shared_ptr<ResidualBlock>> blocks;
  nn::AvgPool2d pool{2};
  nn::Upsample upsample{nn::UpsampleOptions().scale_factor(std::vector{2.0, 2.0})};
  nn::Conv2d head = register_module("head", convolution(kBase, kClasses, 1));
};

void add_normed_convolution(nn::Sequential& layers, int64_t inputs, int64_t outputs, int64_t size,
                            int64_t stride) {
  layers->push_back(nn::Conv2d(
      nn::Conv2dOptions(inputs, outputs, size).stride(stride).padding(size / 2).bias(false)));
  layers->push_back(nn::BatchNorm2d(outputs));
}

struct BasicBlock : nn::Module {
  BasicBlock(int64_t inputs, int64_t outputs) {
    const int64_t stride = outputs / inputs;
    add_normed_convolution(body, inputs, outputs, 3, stride);
    body->push_back(nn::ReLU(true));
    add_normed_convolution(body, outputs, outputs, 3, 1);
    if (stride > 1) add_normed_convolution(shortcut, inputs, outputs, 1, stride);
  }

  Tensor forward(const Tensor& x) {
    return (body->forward(x) + (shortcut->is_empty() ? x : shortcut->forward(x))).relu_();
  }

  nn::Sequential body = register_module("body", nn::Sequential());
  nn::Sequential shortcut = register_module("shortcut", nn::Sequential());
};

struct ResNet18 : Workload {
  static constexpr int64_t kClasses = 1000;

  explicit ResNet18(bool with_recompute) : recompute(with_recompute) {
    add_normed_convolution(stem, 3, 64, 7, 2);
    stem->push_back(nn::ReLU(true));
    stem->push_back(nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1)));
    int64_t inputs = 64;
    for (const int64_t outputs : {64, 64, 128, 128, 256, 256, 512, 512}) {
      blocks.push_back(
          register_module(std::to_string(blocks.size()),
                          std::make_shared<BasicBlock>(std::exchange(inputs, outputs), outputs)));
    }
  }

  Tensor loss(const Tensor& inputs, const Tensor& targets) override {
    Tensor x = stem->forward(inputs);
    for (const auto& block : blocks)
      x = recompute ? deepshard::checkpoint(block, x) : block->forward(x);
    return torch::cross_entropy_loss(head(x.mean({2, 3})).to(torch::kFloat), targets);
  }

  bool recompute;
  nn::Sequential stem = register_module("stem", nn::Sequential());
  std::vector<std::shared_ptr<BasicBlock>> blocks;
  nn::Linear head = register_module("head", nn::Linear(512, kClasses));
};

struct Scattered : Workload {
  static constexpr int64_t kWidth = 16;

  explicit Scattered(int64_t tensors) {
    for (int64_t i = 0; i < tensors / 2; ++i)
      layers.emplace_back(register_module(std::to_string(i), nn::Linear(kWidth, kWidth)));
  }

  Tensor loss(const Tensor& inputs, const Tensor& targets) override {
    Tensor x = inputs;
    for (nn::Linear& layer : layers) x = x.add(layer(x).tanh(), 0.001);
    return torch::mse_loss(x, targets);
  }

  std::vector<nn::Linear> layers;
};

class Workloads : public deepshard::Plugin {
 public:
  explicit Workloads(const deepshard::PluginArguments& arguments) : options_(arguments.options) {
    if (options_["workload"] == "unet") {
      inputs_ = torch::randn({12, UNet::kChannels, 64, 256});
      targets_ = torch::randint(UNet::kClasses, {12, 64, 256}, torch::kLong);
    } else if (options_["workload"] == "resnet") {
      inputs_ = torch::randn({32, 3, 224, 224});
      targets_ = torch::randint(ResNet18::kClasses, {32}, torch::kLong);
    } else if (options_["workload"] == "seq2seq") {
      inputs_ = torch::randint(Seq2Seq::kWords, {1024, Seq2Seq::kLength}, torch::kLong);
      targets_ = torch::randint(Seq2Seq::kWords, {1024, Seq2Seq::kLength}, torch::kLong);
    } else if (options_["workload"] == "scattered" && options_.contains("tensors")) {
      inputs_ = torch::randn({1024, Scattered::kWidth});
      targets_ = inputs_.flip(1);
    } else {
      throw std::invalid_argument(
          "pass --model-option workload=seq2seq, workload=unet, workload=resnet, or "
          "workload=scattered with tensors=N");
    }
  }

  std::shared_ptr<nn::Module> build(const deepshard::Mesh& /*mesh*/,
                                    const deepshard::Config& config) override {
    if (options_["workload"] == "unet")
      return model_ = std::make_shared<UNet>(config.activations.enabled);
    if (options_["workload"] == "resnet")
      return model_ = std::make_shared<ResNet18>(config.activations.enabled);
    if (options_["workload"] == "seq2seq") return model_ = std::make_shared<Seq2Seq>();
    return model_ = std::make_shared<Scattered>(std::stoll(options_["tensors"]));
  }

  int64_t samples() const override { return inputs_.size(0); }

  std::vector<Tensor> batch(std::span<const int64_t> samples) override {
    const Tensor index = torch::tensor(at::IntArrayRef(samples.data(), samples.size()));
    return {inputs_.index_select(0, index), targets_.index_select(0, index)};
  }

  Tensor loss(const std::vector<Tensor>& batch) override {
    return model_->loss(batch[0], batch[1]);
  }

 private:
  std::map<std::string, std::string> options_;
  Tensor inputs_;
  Tensor targets_;
  std::shared_ptr<Workload> model_;
};

}  // namespace

DEEPSHARD_PLUGIN(Workloads)

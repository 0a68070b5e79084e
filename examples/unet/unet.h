#pragma once

#include <deepshard/deepshard.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/pooling.h>

namespace unet {

namespace nn = torch::nn;

/// Holds the skip tensors so far, followed by the current activation.
using State = std::vector<torch::Tensor>;

class Block : public nn::Module {
 public:
  enum class Way { down, up };

  Block(Way way, int64_t inputs, int64_t outputs)
      : way_(way),
        conv_(
            register_module("conv", nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1)))),
        norm_(register_module("norm", nn::BatchNorm2d(outputs))) {}

  State forward(State state) {
    torch::Tensor x = pop(state);
    if (way_ == Way::up) {
      const torch::Tensor skip = pop(state);
      x = torch::cat({torch::upsample_nearest2d(x, {skip.size(2), skip.size(3)}), skip}, 1);
    }
    state.push_back(dropout_(norm_(activation_(conv_(x)))));
    if (way_ == Way::down) state.push_back(pool_(state.back()));
    return state;
  }

 private:
  static torch::Tensor pop(State& state) {
    torch::Tensor last = std::move(state.back());
    state.pop_back();
    return last;
  }

  Way way_;
  nn::Conv2d conv_;
  nn::BatchNorm2d norm_;
  nn::LeakyReLU activation_ = register_module("activation", nn::LeakyReLU());
  nn::Dropout2d dropout_ = register_module("dropout", nn::Dropout2d(0.05));
  nn::AvgPool2d pool_ =
      register_module("pool", nn::AvgPool2d(nn::AvgPool2dOptions(2).ceil_mode(true)));
};

/// Twelve blocks map single-channel images to a score per class and pixel.
class UNet : public nn::Module {
 public:
  UNet(int64_t width, int64_t classes, bool recompute)
      : head_(register_module("head", nn::Conv2d(width, classes, 1))), recompute_(recompute) {
    for (int i = 0; i < 6; ++i) add(Block::Way::down, i == 0 ? 1 : width, width);
    for (int i = 0; i < 6; ++i) add(Block::Way::up, 2 * width, width);
  }

  torch::Tensor forward(const torch::Tensor& images) {
    State state{images};
    for (const auto& block : blocks_) {
      state = recompute_ ? deepshard::checkpoint(block, std::move(state))
                         : block->forward(std::move(state));
    }
    return head_(state.back());
  }

 private:
  void add(Block::Way way, int64_t inputs, int64_t outputs) {
    blocks_.push_back(register_module(std::to_string(blocks_.size()),
                                      std::make_shared<Block>(way, inputs, outputs)));
  }

  std::vector<std::shared_ptr<Block>> blocks_;
  nn::Conv2d head_;
  bool recompute_;
};

}  // namespace unet

#pragma once

#include <ATen/ATen.h>
#include <deepshard/tests/support/shared_scratch.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {

inline Settings adamw() {
  return {R"(optimizer={"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4}})"};
}

/// A model under an engine, whose global batches depend only on the step.
struct Trainee {
  Trainee(const NetMaker& make, const Settings& settings, uint64_t seed = 0,
          const Options& options = quiet())
      : net(built(make, seed)), engine(net, config_with(settings), options) {
    at::manual_seed(seed * 100 + engine.mesh().data().rank());
  }

  static std::shared_ptr<Net> built(const NetMaker& make, uint64_t seed) {
    at::manual_seed(seed);
    auto made = make();
    made->to(test_device());
    return made;
  }

  /// Returns every statistic of the steps.
  std::vector<double> train(int64_t first, int64_t last, double dropout = 0) {
    const BatchSizes batch = engine.config().batch;
    const Group& data = engine.mesh().data();
    std::vector<double> figures;
    for (int64_t step = first; step <= last; ++step) {
      const at::Tensor all =
          samples(batch.global, step).view({-1, data.size(), batch.micro, kFeatures});
      for (int64_t micro = 0; micro < batch.accumulation; ++micro) {
        engine.backward(engine.forward(
            [&](const at::Tensor& x) { return net->loss(at::dropout(x, dropout, true)); },
            all[micro][data.rank()]));
        if (const auto update = engine.step()) {
          figures.insert(figures.end(),
                         {static_cast<double>(update->step), update->loss, update->lr,
                          std::isfinite(update->grad_norm) ? update->grad_norm : -1,
                          update->loss_scale.value_or(0)});
        }
      }
    }
    return figures;
  }

  std::vector<at::Tensor> weights() {
    std::vector<at::Tensor> copies;
    engine.with_whole_weights([&] {
      for (const at::Tensor& weight : net->parameters())
        copies.push_back(weight.detach().cpu().clone());
    });
    return copies;
  }

  std::filesystem::path save(const std::string& folder, const SaveOptions& options = {}) {
    engine.save(folder, options);
    return engine.wait_for_save();
  }

  std::shared_ptr<Net> net;
  Engine engine;
};

}  // namespace deepshard::testing

#pragma once

#include <ATen/ATen.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/presets.h>
#include <deepshard/tests/support/ranks.h>

namespace deepshard::testing {

/// llama-nano, with these fields of its config.json changed.
inline models::Architecture llama_with(const config::Json& changes) {
  config::Json json = models::presets().at("llama-nano");
  json.update(changes);
  return models::Architecture(json);
}

/// A built-in model that an engine's factory has built on the test device.
struct DecoderRun {
  DecoderRun(const models::Architecture& architecture, const Settings& settings,
             const Options& options = quiet())
      : engine(
            [&](const Mesh& mesh) {
              at::manual_seed(1);
              (model = architecture.make(mesh.tensor()))->to(test_device());
              return model;
            },
            config_with(settings), options) {}

  StepResult step() {
    StepResult result;
    while (!result) {
      const at::Tensor ids =
          (at::arange(16) * (++batches + engine.mesh().data().rank())).view({2, 8}) % 256;
      engine.backward(engine.forward(&models::LanguageModel::loss, model, ids, ids.roll(1)));
      result = engine.step();
    }
    return result;
  }

  std::shared_ptr<models::LanguageModel> model;
  Engine engine;
  int64_t batches = 0;
};

}  // namespace deepshard::testing

#pragma once

#include <ATen/ATen.h>
#include <deepshard/models/model_source.h>
#include <deepshard/tests/launcher/pretrained.h>
#include <deepshard/tests/parallel/pipeline_twins.h>

namespace deepshard::testing::families {

using Ids = std::vector<int64_t>;

inline const Json& recorded() {
  static const Json all = Json::parse(read_file(family_file("expected.json")));
  return all;
}

/// Returns the inputs, the lengths and the targets of pairs of ids and labels.
inline std::vector<at::Tensor> batch_of(const std::vector<Json>& examples, bool packs) {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> targets;
  Ids lengths;
  for (const Json& example : examples) {
    inputs.push_back(at::tensor(example[0].get<Ids>()).slice(0, 0, -1));
    targets.push_back(at::tensor(example[1].get<Ids>()).slice(0, 1));
    lengths.push_back(inputs.back().numel());
  }
  if (packs)
    return {at::cat(inputs).unsqueeze(0), at::tensor(lengths), at::cat(targets).unsqueeze(0)};
  return {at::pad_sequence(inputs, true, 2), at::tensor(lengths),
          at::pad_sequence(targets, true, -100)};
}

inline Settings in_sequence_groups(int size) {
  return {"sequence_parallel_size=" + std::to_string(size)};
}

inline Settings in_expert_groups(int size) {
  return {"expert_parallel.enabled=true", "expert_parallel.autoep_size=" + std::to_string(size)};
}

struct StepPlan {
  bool packs = false;
  int64_t examples = 4;
  int64_t micro_batches = 1;
  bool verified = false;
};

/// A family's small model, under an engine with the config of the recorded runs.
struct Trained {
  Trained(std::string family, bool with_lora, const Settings& settings,
          const Options& options = quiet())
      : name(std::move(family)),
        has_lora(with_lora),
        engine([&](const Mesh& mesh) { return build(mesh); }, config_of(settings), options),
        model(std::dynamic_pointer_cast<models::LanguageModel>(engine.model())) {
    if (model) model->set_recompute(engine.config().activations.enabled);
  }

  static ConfigSource config_of(const Settings& settings) {
    ConfigSource source = ConfigSource::from_text(recorded()["config"].dump());
    for (const std::string& setting :
         Settings{"train_batch_size=12", "deepshard.transport=" + transport_name()} + settings)
      source.set(setting);
    return source;
  }

  std::shared_ptr<torch::nn::Module> build(const Mesh& mesh) const {
    models::ModelSource source(family_file(name));
    if (has_lora) source.add_adapter(models::Adapter::open(family_file(name + "-adapter")));
    std::shared_ptr<torch::nn::Module> made;
    if (mesh.pipeline().size() > 1) {
      made = std::move(source).build_pipeline(mesh, 32);
    } else {
      made = std::move(source).build(mesh);
    }
    made->to(test_device());
    return made;
  }

  /// The replicas and the micro-batches get unequal shares of the step's examples.
  std::vector<MicroBatch> micro_batches_of(int64_t number, const StepPlan& plan) const {
    const Group& data = engine.mesh().data();
    const Json& all = recorded()["examples"];
    const int64_t parts = data.size() * plan.micro_batches;
    std::vector<MicroBatch> batches;
    for (int64_t part = data.rank(); part < parts; part += data.size()) {
      std::vector<Json> own;
      for (int64_t i = plan.examples * part / parts; i < plan.examples * (part + 1) / parts; ++i)
        own.push_back(all[(plan.examples * number + i) % all.size()]);
      const std::vector<at::Tensor> batch = batch_of(own, plan.packs);
      batches.push_back(
          {{batch[0], batch[1]}, {batch[2]}, batch[2].ne(-100).sum().item<int64_t>()});
    }
    return batches;
  }

  static at::Tensor loss_of(torch::nn::Module& module, const MicroBatch& batch) {
    return dynamic_cast<models::LanguageModel&>(module).loss_of_examples(
        batch.inputs[0].to(test_device()), batch.inputs[1], batch.targets[0].to(test_device()));
  }

  void verify_undivided(const MicroBatch& batch) {
    const auto whole = build(engine.mesh().undivided());
    if (!model) return engine.verify_undivided(std::dynamic_pointer_cast<Pipeline>(whole), batch);
    engine.verify_undivided(whole,
                            [&](torch::nn::Module& module) { return loss_of(module, batch); });
  }

  Update step(int64_t number, const StepPlan& plan) {
    const std::vector<MicroBatch> batches = micro_batches_of(number, plan);
    if (plan.verified) verify_undivided(batches.front());
    if (!model)
      return *(plan.verified ? engine.verify_batch(batches) : engine.train_batch(batches));
    for (size_t i = 0; batches.size() > 1 && i < batches.size(); ++i)
      engine.measure_expert_load({batches[i].count}, [&] { return loss_of(*model, batches[i]); });
    StepResult result;
    for (const MicroBatch& batch : batches) {
      const auto loss = [&] { return loss_of(*model, batch); };
      if (plan.verified) {
        engine.verify({batch.count}, loss);
      } else {
        engine.backward(engine.forward(loss), {batch.count});
      }
      result = engine.step(&batch == &batches.back());
    }
    return *result;
  }

  void expect_steps(const Json& rows, int64_t first, int64_t end, const StepPlan& plan) {
    for (int64_t number = first; number < end; ++number) {
      const Update update = step(number, plan);
      ASSERT_NEAR(update.loss, rows[number]["loss"], 1e-5 * update.loss) << number;
      ASSERT_NEAR(update.grad_norm, rows[number]["grad_norm"], 1e-4 * update.grad_norm) << number;
    }
  }

  std::string name;
  bool has_lora;
  Engine engine;
  std::shared_ptr<models::LanguageModel> model;  // null for a pipeline
};

}  // namespace deepshard::testing::families

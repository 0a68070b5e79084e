#include <deepshard/checkpoints/tensor_codec.h>
#include <deepshard/common/error.h>
#include <deepshard/python/csrc/bindings.h>
#include <deepshard/zero/optim/external_optimizer.h>

#include <nlohmann/json.hpp>

namespace deepshard::python {
namespace {

using TensorMap = std::map<std::string, at::Tensor>;

/// The Python optimizer keeps every other hyperparameter itself.
class LrOptions final : public torch::optim::OptimizerOptions {
 public:
  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<LrOptions>(*this);
  }
  double get_lr() const override { return lr_; }
  void set_lr(const double lr) override { lr_ = lr; }

 private:
  double lr_ = 0;
};

/// Lets the engine run a `deepshard._client_optimizer.ClientOptimizer`.
class PythonOptimizer final : public zero::ExternalOptimizer {
 public:
  /// It needs the GIL.
  explicit PythonOptimizer(const py::object& optimizer)
      : ExternalOptimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                          std::make_unique<LrOptions>()),
        optimizer_(optimizer),
        family_(optimizer.attr("family").cast<std::string>()) {
    for (const auto& [params, lr] :
         optimizer.attr("groups")()
             .cast<std::vector<std::pair<std::vector<at::Tensor>, double>>>()) {
      add_param_group(params);
      param_groups().back().options().set_lr(lr);
    }
  }

  at::Tensor step(LossClosure /*closure*/) override {
    std::vector<double> lrs;
    for (const auto& group : param_groups()) lrs.push_back(group.options().get_lr());
    call<void>("step", lrs);
    return {};
  }

  std::string_view family() const override { return family_; }

  ParamState state_of(const at::Tensor& param) const override {
    auto [steps, moments] = call<std::pair<int64_t, TensorMap>>("state_of", param);
    return {steps, std::move(moments)};
  }

  void load_state_of(const at::Tensor& param, const ParamState& state) override {
    call<void>("load_state_of", param, state.steps, state.moments);
  }

  std::string archive() const override {
    const auto [text, tensors] = call<std::pair<std::string, TensorMap>>("archive");
    nlohmann::json content{{"text", text}, {"tensors", nlohmann::json::object()}};
    for (const auto& [name, tensor] : tensors)
      content["tensors"][name] = checkpoints::encode_tensor(tensor);
    std::string bytes;
    nlohmann::json::to_msgpack(content, bytes);
    return bytes;
  }

  void load_archive(const std::string& archive) override {
    const auto content = nlohmann::json::from_msgpack(archive, true, /*allow_exceptions=*/false);
    if (!content.is_object())
      throw Error("the checkpoint has the state of a custom C++ optimizer; load the weights alone");
    TensorMap tensors;
    for (const auto& [name, bytes] : content.at("tensors").items())
      tensors[name] = checkpoints::decode_tensor(bytes.get<std::string>());
    call<void>("load_archive", content.at("text").get<std::string>(), tensors);
  }

 private:
  template <class Result, class... Args>
  Result call(const char* method, const Args&... args) const {
    return call_application(
        [&] { return optimizer_.get().attr(method)(args...).template cast<Result>(); });
  }

  Object optimizer_;
  std::string family_;
};

}  // namespace

OptimizerFactory as_optimizer_factory(Object make) {
  return [make = std::move(make)](const NamedTensors& tensors) {
    return call_application([&]() -> std::shared_ptr<torch::optim::Optimizer> {
      py::dict by_name;
      for (const auto& item : tensors) by_name[py::str(item.key())] = item.value();
      return std::make_shared<PythonOptimizer>(make.get()(by_name));
    });
  };
}

}  // namespace deepshard::python

#include <deepshard/config_schemas/optimizers.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/resolve.h>
#include <deepshard/config_schemas/schedule.h>
#include <deepshard/python/csrc/bindings.h>

namespace deepshard::python {
namespace {

void bind_optimizer_options(py::module_& module) {
  py::enum_<OptimizerType>(module, "OptimizerType")
      .value("adam", OptimizerType::adam)
      .value("adamw", OptimizerType::adamw)
      .value("sgd", OptimizerType::sgd)
      .value("adagrad", OptimizerType::adagrad)
      .value("lion", OptimizerType::lion)
      .value("lamb", OptimizerType::lamb)
      .value("muon", OptimizerType::muon);
  module.def("suits_muon", config::suits_muon);
  py::class_<OptimizerConfig>(module, "OptimizerOptions")
      .def(py::init([] { return OptimizerConfig{.bias_correction = true}; }))
      .def_readwrite("type", &OptimizerConfig::type)
      .def_readwrite("lr", &OptimizerConfig::lr)
      .def_readwrite("weight_decay", &OptimizerConfig::weight_decay)
      .def_property(
          "betas", [](const OptimizerConfig& o) { return std::pair(o.beta1, o.beta2); },
          [](OptimizerConfig& o, std::pair<double, double> betas) {
            std::tie(o.beta1, o.beta2) = betas;
          })
      .def_readwrite("eps", &OptimizerConfig::eps)
      .def_readwrite("bias_correction", &OptimizerConfig::bias_correction)
      .def_readwrite("decoupled_weight_decay", &OptimizerConfig::adam_w_mode)
      .def_readwrite("momentum", &OptimizerConfig::momentum)
      .def_readwrite("dampening", &OptimizerConfig::dampening)
      .def_readwrite("nesterov", &OptimizerConfig::nesterov)
      .def_readwrite("lr_decay", &OptimizerConfig::lr_decay)
      .def_readwrite("initial_accumulator_value", &OptimizerConfig::initial_accumulator_value)
      .def_readwrite("adam_lr", &OptimizerConfig::adam_lr)
      .def_property(
          "ns_method",
          [](const OptimizerConfig& o) {
            return o.ns_method == NewtonSchulz::gram ? "gram" : "standard";
          },
          [](OptimizerConfig& o, const std::string& name) {
            if (name != "gram" && name != "standard")
              throw Error("ns_method must be gram or standard");
            o.ns_method = name == "gram" ? NewtonSchulz::gram : NewtonSchulz::standard;
          })
      .def_readwrite("min_coeff", &OptimizerConfig::min_coeff)
      .def_readwrite("max_coeff", &OptimizerConfig::max_coeff)
      .def_readwrite("eps_inside_sqrt", &OptimizerConfig::eps_inside_sqrt);
}

Resolution resolve_for_training(const ConfigSource& source, int64_t world_size,
                                bool client_optimizer, bool client_schedule) {
  Resolution resolution = resolve(source, {.world_size = world_size,
                                           .for_training = true,
                                           .client_optimizer = client_optimizer,
                                           .client_schedule = client_schedule});
  resolution.require_valid(source.name());
  return resolution;
}

/// Returns the config's own keys and values, as plain JSON.
std::string parse_config(const ConfigSource& source) {
  const config::Document document = config::parse_document(source.text());
  Resolution{.config = {}, .findings = document.faults, .resolved_json = {}}.require_valid(
      source.name());
  return document.root.dump();
}

/// Returns the values that the engine would use, as JSON. Faulty ones are left out, not reported.
std::string preview_config(const ConfigSource& source) { return resolve(source, {}).resolved_json; }

/// Returns the learning rate of a step, and its betas if the schedule sets them.
auto scheduled(const Resolution& resolution, int64_t step, double base_lr) {
  OptimizerConfig optimizer = resolution.config.optimizer;
  SchedulerConfig scheduler = resolution.config.scheduler;
  optimizer.lr = base_lr;
  optimizer.beta1 = -1;
  if (scheduler.max_lr_from_optimizer) scheduler.max_lr = base_lr;
  const auto [lr, beta1, beta2] = config::hyperparams_at(optimizer, scheduler, step);
  return std::pair(lr, beta1 < 0 ? std::nullopt : std::optional(std::pair(beta1, beta2)));
}

}  // namespace

void bind_config(py::module_& module) {
  bind_optimizer_options(module);
  py::class_<ConfigSource>(module, "ConfigSource")
      .def_static(
          "from_file",
          [](const std::string& path) { return without_gil([&] { return ConfigSource(path); }); })
      .def_static("from_text",
                  [](std::string text) {
                    return ConfigSource::from_text(std::move(text), "the config as JSON");
                  })
      .def("set",
           [](ConfigSource& source, std::string assignment) { source.set(std::move(assignment)); })
      .def("parse", parse_config)
      .def("preview", preview_config)
      .def("resolve", resolve_for_training);
  py::class_<Resolution>(module, "Resolution")
      .def_readonly("json", &Resolution::resolved_json)
      .def_property_readonly("optimizer", [](const Resolution& r) { return r.config.optimizer; })
      .def_property_readonly("has_scheduler",
                             [](const Resolution& r) {
                               return r.config.scheduler.type || r.config.scheduler.trainer_type;
                             })
      .def("scheduled", scheduled);
}

}  // namespace deepshard::python

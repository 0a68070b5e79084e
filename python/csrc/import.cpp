#include <deepshard/checkpoints/import.h>
#include <deepshard/python/csrc/bindings.h>

namespace deepshard::python {
namespace {

/// `tensor` is a `deepshard._deepspeed_checkpoint.SavedTensor`.
checkpoints::ImportedTensor as_imported(py::handle tensor) {
  checkpoints::TensorRecord record;
  record.names = tensor.attr("names").cast<std::vector<std::string>>();
  record.buffer = tensor.attr("is_buffer").cast<bool>();
  record.shape = tensor.attr("shape").cast<std::vector<int64_t>>();
  record.steps = tensor.attr("steps").cast<int64_t>();
  record.moments = tensor.attr("moments").cast<std::vector<std::string>>();
  return {std::move(record), tensor.attr("dtype").cast<at::ScalarType>(),
          [read = Object(tensor.attr("read"))](const std::string& kind) {
            return call_application([&] { return read.get()(kind).cast<at::Tensor>(); });
          }};
}

}  // namespace

void bind_import(py::module_& module) {
  module.def("import_tensors",
             [](const std::string& folder, const py::list& tensors, const std::string& optimizer,
                const py::dict& counts, std::string text, std::map<std::string, at::Tensor> state) {
               checkpoints::Manifest manifest;
               manifest.optimizer = optimizer;
               const auto count = [&](const char* name) { return counts[name].cast<int64_t>(); };
               manifest.counters = {.run = {},
                                    .step = count("step"),
                                    .applied = count("applied"),
                                    .samples = count("samples"),
                                    .loss_scale = counts["loss_scale"].cast<double>(),
                                    .scale_patience = count("scale_patience"),
                                    .scale_clean_steps = count("scale_clean_steps")};
               std::vector<checkpoints::ImportedTensor> imported;
               for (const py::handle tensor : tensors) imported.push_back(as_imported(tensor));
               const ClientState client{std::move(text), std::move(state)};
               return py::bytes(without_gil([&] {
                 return checkpoints::import_tensors(folder, manifest, imported, client).string();
               }));
             });
}

}  // namespace deepshard::python

#include <ATen/SavedTensorHooks.h>
#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/python/csrc/bindings.h>
#include <deepshard/python/csrc/python_view.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace deepshard::python {
namespace {

/// Puts the engine's hooks on PyTorch's own stack, as `saved_tensors_hooks` does, so that they nest
/// with the application's. It lives as long as the process.
class PythonHooksBackend final : public torch_ext::SavedTensorBackend {
 public:
  void push(const torch_ext::PackHook& /*pack*/) override {
    with_gil([&] { push_(pack_, unpack_); });
  }

  void pop() noexcept override { at::SavedTensorDefaultHooks::pop_hooks(); }

  bool has_foreign_hooks(const torch::autograd::SavedVariable& saved) const override {
    if (!saved.has_hooks()) return false;
    const auto hook = saved.retrieve_unpack_hook_data();
    return !hook || hook->first.ptr(&hook->first.pyinterpreter()) != unpack_.ptr();
  }

  void unwind() const override {
    const py::gil_scoped_acquire gil;
    PyErr_SetNone(stop_.ptr());
    throw py::error_already_set();
  }

 private:
  /// Another thread, or a recomputation, may inherit PyTorch's stack without the engine's hook.
  static py::capsule pack(const at::Tensor& tensor) {
    Holder<torch_ext::UnpackHook> unpack(
        new torch_ext::UnpackHook(without_gil([&]() -> torch_ext::UnpackHook {
          if (const torch_ext::PackHook* hook = torch_ext::current_pass().pack_hook)
            return (*hook)(tensor);
          return [value = tensor.tensor_data()] { return at::Tensor(value); };
        })));
    return {unpack.release(),
            [](void* held) { DeleteWithoutGil()(static_cast<torch_ext::UnpackHook*>(held)); }};
  }

  static at::Tensor unpack(const py::capsule& packed) {
    return without_gil(*packed.get_pointer<torch_ext::UnpackHook>());
  }

  py::object push_ =
      py::module_::import("torch._C._autograd").attr("_push_saved_tensors_default_hooks");
  py::cpp_function pack_{pack};
  py::cpp_function unpack_{unpack};
  // It is no Exception, so that the model's handlers let it pass.
  py::handle stop_ =
      PyErr_NewException("deepshard.StopRecomputation", PyExc_BaseException, nullptr);
};

py::object checkpoint(const std::string& name, std::vector<at::Tensor> tensors,
                      const py::list& modules, const py::function& forward, py::object recompute) {
  if (!activation::should_recompute()) return forward();
  activation::CheckpointedCall call{
      .callable = &typeid(void),
      .tensors = std::move(tensors),
      .recompute =
          [function = Object(std::move(recompute))](std::span<const at::Tensor> values) {
            with_gil(
                [&] { function.get()(std::vector<at::Tensor>(values.begin(), values.end())); });
          },
      .other_modes = modules.empty() ? nullptr : python_modes_of(modules)};
  py::object result;
  without_gil([&] {
    activation::CheckpointForward pass({name}, std::move(call));
    with_gil([&] { result = forward(); });
    pass.finish();
  });
  return result;
}

}  // namespace

void bind_activation_checkpointing(py::module_& module) {
  static auto* const backend = new PythonHooksBackend;
  torch_ext::set_saved_tensor_backend(*backend);
  module.def("checkpoint", checkpoint);
}

}  // namespace deepshard::python

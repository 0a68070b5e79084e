#include <deepshard/common/error.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <atomic>
#include <mutex>

namespace deepshard::torch_ext {
namespace {

namespace ag = torch::autograd;

class PackedTensor final : public ag::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    unpack_ = (*current_pass().pack_hook)(tensor);
  }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  UnpackHook unpack_;
};

/// Without Python, only the autograd engine can supply default hooks. Outside a
/// SavedTensorHooksGuard, this engine behaves as LibTorch's does.
class PackingEngine final : public ag::Engine {
 public:
  static ag::Engine& instance() {
    static PackingEngine engine;
    return engine;
  }

  /// Only one engine of a process ever starts device threads, and the base engine may have.
  ag::variable_list execute(const ag::edge_list& roots, const ag::variable_list& inputs,
                            bool keep_graph, bool create_graph, bool accumulate,
                            const ag::edge_list& outputs) override {
    return get_base_engine().execute(roots, inputs, keep_graph, create_graph, accumulate, outputs);
  }

  std::unique_ptr<ag::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_pass().pack_hook == nullptr ? nullptr : std::make_unique<PackedTensor>();
  }
};

void install_engine() {
  if (&ag::Engine::get_default_engine() != &ag::Engine::get_base_engine()) {
    throw Error(
        "activation checkpointing needs to supply the autograd engine, but this process already "
        "has another (Python's, perhaps)");
  }
  ag::set_default_engine_stub(&PackingEngine::instance);
}

class AutogradEngineBackend final : public SavedTensorBackend {
 public:
  // The engine reads the innermost hook from the ExecutionContext.
  void push(const PackHook& /*pack*/) override { std::call_once(installed_, install_engine); }
  void pop() noexcept override {}

 private:
  std::once_flag installed_;
};

std::atomic<SavedTensorBackend*>& active_backend() {
  static std::atomic<SavedTensorBackend*> backend = &autograd_engine_backend();
  return backend;
}

}  // namespace

SavedTensorBackend& autograd_engine_backend() {
  static auto* const backend = new AutogradEngineBackend;
  return *backend;
}

SavedTensorBackend& saved_tensor_backend() { return *active_backend(); }

SavedTensorBackend& set_saved_tensor_backend(SavedTensorBackend& backend) {
  return *active_backend().exchange(&backend);
}

SavedTensorHooksGuard::SavedTensorHooksGuard(PackHook pack)
    : pack_(std::move(pack)),
      backend_(*active_backend()),
      context_([&](ExecutionContext& context) { context.pass.pack_hook = &pack_; }) {
  backend_.push(pack_);
}

BackwardState BackwardState::current() {
  const auto* wanted = ag::get_current_graph_task_exec_info();
  if (wanted == nullptr) return {-1, false, false, nullptr};
  return {ag::get_current_graph_task_id(), ag::get_current_graph_task_keep_graph(), wanted->empty(),
          ag::get_current_node().get()};
}

void after_backward(std::function<void()> callback) {
  ag::Engine::get_default_engine().queue_callback(std::move(callback));
}

}  // namespace deepshard::torch_ext

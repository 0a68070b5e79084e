#include <deepshard/config_schemas/error.h>
#include <deepshard/device/saved_tensor_hooks.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <mutex>

namespace deepshard::device {
namespace {

namespace ag = torch::autograd;

thread_local const SavedTensorHooksGuard::Pack* active_pack = nullptr;

class PackedTensor final : public ag::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = (*active_pack)(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorHooksGuard::Unpack unpack_;
};

/// Without Python, only the autograd engine can supply default hooks. Outside a scope this one
/// behaves as LibTorch's does.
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
    return active_pack == nullptr ? nullptr : std::make_unique<PackedTensor>();
  }
};

void install_engine() {
  if (&ag::Engine::get_default_engine() != &ag::Engine::get_base_engine()) {
    throw Error(
        "checkpoint needs to supply the autograd engine, but this process already has another "
        "(Python's, perhaps)");
  }
  ag::set_default_engine_stub(&PackingEngine::instance);
}

}  // namespace

SavedTensorHooksGuard::SavedTensorHooksGuard(Pack pack)
    : pack_(std::move(pack)), outer_(active_pack) {
  static std::once_flag once;
  std::call_once(once, install_engine);
  active_pack = &pack_;
}

SavedTensorHooksGuard::~SavedTensorHooksGuard() { active_pack = outer_; }

const SavedTensorHooksGuard::Pack* SavedTensorHooksGuard::active() { return active_pack; }

BackwardState BackwardState::current() {
  const auto* wanted = ag::get_current_graph_task_exec_info();
  if (wanted == nullptr) return {-1, false, false, nullptr};
  return {ag::get_current_graph_task_id(), ag::get_current_graph_task_keep_graph(), wanted->empty(),
          ag::get_current_node().get()};
}

}  // namespace deepshard::device

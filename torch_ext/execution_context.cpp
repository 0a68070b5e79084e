#include <deepshard/torch_ext/execution_context.h>

namespace deepshard::torch_ext {
namespace {

// LibTorch has no thread-local slot for extensions. It uses this one only in its tests.
c10::DebugInfoKind context_slot() { return c10::DebugInfoKind::TEST_INFO_2; }

struct StoredContext final : c10::DebugInfoBase {
  ExecutionContext context;
};

std::shared_ptr<StoredContext> changed_context(c10::function_ref<void(ExecutionContext&)> change) {
  auto stored = std::make_shared<StoredContext>();
  ExecutionContext& context = stored->context = ExecutionContext::current();
  context.owner = owner_thread();
  if (context.pass.thread != std::this_thread::get_id())
    context.pass = {std::this_thread::get_id()};
  change(context);
  return stored;
}

}  // namespace

const ExecutionContext& ExecutionContext::current() {
  static const auto* const outside = new ExecutionContext;  // engines may outlive static objects
  const auto* stored =
      dynamic_cast<const StoredContext*>(c10::ThreadLocalDebugInfo::get(context_slot()));
  return stored != nullptr ? stored->context : *outside;
}

const PassState& current_pass() {
  static const auto* const none = new PassState;
  const PassState& pass = ExecutionContext::current().pass;
  return pass.thread == std::this_thread::get_id() ? pass : *none;
}

std::thread::id owner_thread() {
  const std::thread::id owner = ExecutionContext::current().owner;
  return owner != std::thread::id() ? owner : std::this_thread::get_id();
}

ContextGuard::ContextGuard(c10::function_ref<void(ExecutionContext&)> change)
    : slot_(context_slot(), changed_context(change)) {}

}  // namespace deepshard::torch_ext

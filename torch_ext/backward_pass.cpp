#include <ATen/ops/ones_like.h>
#include <c10/core/AutogradState.h>
#include <deepshard/torch_ext/backward_pass.h>
#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/gradient_writer.h>
#include <deepshard/torch_ext/graph_collectives.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <unordered_map>
#include <unordered_set>

namespace deepshard::torch_ext {
namespace {

namespace ag = torch::autograd;
using at::Tensor;

bool has_hooks(ag::Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() != nullptr;
}

}  // namespace

size_t hook_count(const Tensor& tensor) {
  const ag::AutogradMeta* meta = tensor.defined() ? ag::impl::get_autograd_meta(tensor) : nullptr;
  return meta != nullptr && meta->cpp_hooks_list_ ? meta->cpp_hooks_list_->size() : 0;
}

BackwardThreadGuard::BackwardThreadGuard(bool allow_other_threads)
    : threaded_before_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(threaded_before_ &&
                                                                 allow_other_threads);
}

BackwardThreadGuard::~BackwardThreadGuard() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(threaded_before_);
}

class BackwardPass::Graph {
 public:
  Graph(Tensor loss, std::span<const Tensor> params, GradientSink& sink, NestedGradients* nested)
      : loss_(std::move(loss)),
        params_(params),
        sink_(sink),
        nested_(nested),
        progress_(params.size()) {
    writers_.reserve(params.size());
    for (size_t i = 0; i < params.size(); ++i) {
      index_[params[i].unsafeGetTensorImpl()] = i;
      writers_.emplace_back(sink, i);
    }
    if (loss_.defined() && loss_.requires_grad()) walk();
    if (nested_ != nullptr && loss_.defined() && (has_checkpoint_node_ || nested_->are_known))
      expect_nested_gradients();
  }

  ~Graph() {
    for (const auto& [node, key] : hooks_) node->del_post_hook(key);
    for (Cut& cut : cuts_) {
      if (cut.original.is_valid()) cut.node->next_edges()[cut.edge] = std::move(cut.original);
    }
  }

  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  std::optional<uint64_t> priority(size_t param) const {
    // The graph does not show when a nested pass reads a parameter. Later ones are usually read
    // later.
    return nests() ? param : progress_[param].priority;
  }

  void run(Factors factors, bool retain_graph) {
    scale_ = factors.delivered;
    collectives_left_ = collectives_.size();
    sink_.expect_collectives(collectives_left_);
    for (ag::Node* node : collectives_)
      after(*node, [this](const Tensor&) { sink_.expect_collectives(--collectives_left_); });
    for (Cut& cut : cuts_) {
      std::swap(cut.original, cut.node->next_edges()[cut.edge]);
      if (!cut.write) continue;
      after(*cut.node, [this, &cut](const Tensor& gradient) {
        if (gradient.defined() && scale_of(cut.param) != 0)
          cut.write(scaled(gradient, cut.param), writers_[cut.param],
                    progress_[cut.param].pending > 1);
        arrived(cut.param);
      });
    }
    for (const auto& [node, param] : accumulators_) {
      after(*node, [this, param](const Tensor&) {
        if (!nests() || BackwardState::current().id == id_) return arrived(param);
        ++progress_[param].nested;
        finish_if_complete(param);
      });
    }
    for (size_t param = 0; param < params_.size(); ++param) finish_if_complete(param);
    if (!loss_.defined()) return;
    const ContextGuard weighted(
        [&](ExecutionContext& context) { context.loss_weight = factors.delivered; });
    // A factor that the loss's type cannot hold becomes an overflow, rather than an error.
    const at::ScalarType wide = c10::promoteTypes(loss_.scalar_type(), at::kFloat);
    const Tensor start = at::ones_like(loss_, wide).mul_(factors.loss).to(loss_.dtype());
    if (!nests()) return loss_.backward(start, retain_graph);
    run_with_nested_passes(start, retain_graph);
  }

 private:
  struct Cut {
    ag::Node* node;
    size_t edge;
    size_t param;
    EdgeGradient write;  // empty if the gradient is not wanted
    ag::Edge original{};
  };

  struct Progress {
    int64_t pending = 0;
    std::optional<uint64_t> priority;
    int64_t nested = 0;  // the gradients that nested passes have delivered
    int64_t expected_nested = 0;
    bool is_finished = false;
  };

  std::optional<size_t> param_index_of(ag::Node* node) const {
    const auto* accumulator = dynamic_cast<ag::AccumulateGrad*>(node);
    if (accumulator == nullptr) return std::nullopt;
    const auto found = index_.find(accumulator->variable.unsafeGetTensorImpl());
    return found == index_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Autograd runs the nodes of one device from the highest sequence number down.
  void note_reader(size_t param, const ag::Node& reader) {
    auto& priority = progress_[param].priority;
    priority = std::min(priority.value_or(UINT64_MAX), reader.sequence_nr());
  }

  bool plan_cut(ag::Node& node, size_t edge) {
    ag::Node* target = node.next_edge(edge).function.get();
    const bool transposed = dynamic_cast<ag::generated::TBackward0*>(target) != nullptr;
    if (transposed && has_hooks(*target)) return false;
    if (transposed) target = target->next_edge(0).function.get();
    const std::optional<size_t> param = param_index_of(target);
    const auto* leaf = dynamic_cast<ag::AccumulateGrad*>(target);
    if (!param && leaf != nullptr && sink_.belongs_elsewhere(leaf->variable)) {
      cuts_.push_back({&node, edge, 0, {}});
      return true;
    }
    if (!param || has_hooks(*target) || !node.post_hooks().empty()) return false;
    const Tensor& tensor = params_[*param];
    if (!tensor.requires_grad() || !sink_.accepts_in_place(*param)) return false;
    EdgeGradient write = in_place_gradient(node, edge, transposed, tensor);
    if (!write) return false;
    cuts_.push_back({&node, edge, *param, std::move(write)});
    ++progress_[*param].pending;
    note_reader(*param, node);
    return true;
  }

  void walk() {
    root_ = ag::impl::gradient_edge(loss_);
    std::vector<ag::Node*> stack{root_.function.get()};
    std::unordered_set<ag::Node*> seen{stack.front()};
    while (!stack.empty()) {
      ag::Node* node = stack.back();
      stack.pop_back();
      if (const int ranks = collective_ranks(*node);
          ranks == sink_.ranks() || ranks == kAllDataRanks)
        collectives_.push_back(node);
      if (nested_ != nullptr && node->name().starts_with("CheckpointFunction"))
        has_checkpoint_node_ = true;
      if (const auto param = param_index_of(node)) {
        accumulators_.emplace_back(node, *param);
        ++progress_[*param].pending;
      }
      for (size_t edge = 0; edge < node->num_outputs(); ++edge) {
        ag::Node* next = node->next_edge(edge).function.get();
        if (next == nullptr || plan_cut(*node, edge)) continue;
        if (const auto param = param_index_of(next)) note_reader(*param, *node);
        if (seen.insert(next).second) stack.push_back(next);
      }
    }
  }

  bool nests() const { return !watched_.empty(); }

  /// Without an earlier pass to go by, a parameter that the graph does not show is expected once.
  void expect_nested_gradients() {
    nested_->counts.resize(params_.size());
    accumulators_.clear();
    for (size_t param = 0; param < params_.size(); ++param) {
      if (!params_[param].requires_grad()) continue;
      Progress& progress = progress_[param];
      progress.expected_nested = nested_->are_known      ? nested_->counts[param]
                                 : progress.pending == 0 ? 1
                                                         : 0;
      watched_.push_back(ag::impl::gradient_edge(params_[param]));
      accumulators_.emplace_back(watched_.back().function.get(), param);
    }
  }

  void run_with_nested_passes(const Tensor& start, bool retain_graph) {
    const Tensor root = [&] {
      const at::AutoGradMode with_gradients(true);
      return loss_.clone();
    }();
    root.register_hook([this](const Tensor&) { id_ = BackwardState::current().id; });
    root.backward(start, retain_graph);
    nested_->are_known = true;
    for (size_t param = 0; param < params_.size(); ++param) {
      nested_->counts[param] = progress_[param].expected_nested = progress_[param].nested;
      finish_if_complete(param);
    }
  }

  void after(ag::Node& node, std::function<void(const Tensor&)> action) {
    auto hook = std::make_unique<ag::utils::LambdaPostHook>(
        [action = std::move(action)](const ag::variable_list& results,
                                     const ag::variable_list& gradients) {
          action(gradients[0]);
          return results;
        });
    hooks_.emplace_back(&node, node.add_post_hook(std::move(hook)));
  }

  void arrived(size_t param) {
    --progress_[param].pending;
    finish_if_complete(param);
  }

  /// A nested pass may deliver more than was expected. That stays in `.grad`, where the caller can
  /// find it.
  void finish_if_complete(size_t param) {
    Progress& progress = progress_[param];
    if (progress.pending == 0 && progress.nested >= progress.expected_nested &&
        !std::exchange(progress.is_finished, true))
      finish(param);
  }

  double scale_of(size_t param) const { return sink_.is_weighted(param) ? 1 : scale_; }

  Tensor scaled(const Tensor& gradient, size_t param) const {
    return scale_of(param) == 1 ? gradient : gradient.mul(scale_);
  }

  void finish(size_t param) {
    Tensor& gradient = params_[param].mutable_grad();
    const Tensor taken = std::exchange(gradient, {});
    if (taken.defined() && scale_of(param) != 0) writers_[param].add(scaled(taken.detach(), param));
    writers_[param].flush();
    sink_.complete(param);
  }

  Tensor loss_;
  double scale_ = 1;
  ag::Edge root_;  // keeps every node alive
  std::span<const Tensor> params_;
  GradientSink& sink_;
  NestedGradients* nested_;
  bool has_checkpoint_node_ = false;
  std::vector<ag::Edge> watched_;  // keeps alive the accumulators that nested passes will use
  int id_ = -1;                    // of this pass, once it runs
  std::unordered_map<const c10::TensorImpl*, size_t> index_;
  std::vector<Progress> progress_;
  std::vector<GradientWriter> writers_;
  std::vector<Cut> cuts_;
  std::vector<ag::Node*> collectives_;
  size_t collectives_left_ = 0;
  std::vector<std::pair<ag::Node*, size_t>> accumulators_;
  std::vector<std::pair<ag::Node*, uintptr_t>> hooks_;
};

BackwardPass::BackwardPass(const Tensor& loss, std::span<const Tensor> params, GradientSink& sink,
                           NestedGradients* nested)
    : graph_(std::make_unique<Graph>(loss, params, sink, nested)) {}

BackwardPass::~BackwardPass() = default;

std::optional<uint64_t> BackwardPass::priority(size_t param) const {
  return graph_->priority(param);
}

void BackwardPass::run(Factors factors, bool retain_graph) { graph_->run(factors, retain_graph); }

}  // namespace deepshard::torch_ext

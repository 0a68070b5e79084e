#include <c10/util/ScopeExit.h>
#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/features/undivided_model.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/model_view/module_view.h>
#include <deepshard/precision/casts.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/storages.h>
#include <fmt/ranges.h>
#include <torch/autograd.h>

namespace deepshard::engine {
namespace {

constexpr double kUndividedTolerance = 2e-3;  // a fraction of a tensor's norm

std::vector<ModelView::Tensor> dense_tensors_of(const ModelView& view) {
  std::vector<ModelView::Tensor> all = view.parameters();
  std::ranges::move(view.buffers(), std::back_inserter(all));
  std::erase_if(all, [](const auto& item) { return !torch_ext::has_plain_storage(item.tensor); });
  return all;
}

/// Gives the model's 16-bit parameters fp32 copies of their values while it lives.
class WideParameters {
 public:
  explicit WideParameters(const ModelView& view) {
    for (const ModelView::Tensor& param : view.parameters()) {
      const at::Tensor& tensor = param.tensor;
      if (!tensor.is_floating_point() || tensor.element_size() != 2) continue;
      originals_.emplace_back(tensor, tensor.variable_data());
      tensor.set_data(originals_.back().second.to(at::kFloat));
      precision::mark_parameter(tensor);
    }
  }
  ~WideParameters() {
    for (const auto& [tensor, data] : originals_) tensor.set_data(data);
  }
  WideParameters(const WideParameters&) = delete;
  WideParameters& operator=(const WideParameters&) = delete;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> originals_;
};

/// Returns a gradient for each tensor, which is zeros if the loss does not reach it.
std::vector<at::Tensor> dense_gradients(const at::Tensor& loss, std::vector<at::Tensor> tensors,
                                        const at::Tensor& source) {
  std::vector<at::Tensor> leaves;
  std::ranges::copy_if(tensors, std::back_inserter(leaves), &at::Tensor::requires_grad);
  if (source.defined()) leaves.push_back(source);
  const auto found = loss.defined() && loss.requires_grad()
                         ? torch::autograd::grad({loss}, leaves, {}, false, false, true)
                         : std::vector<at::Tensor>(leaves.size());
  for (size_t next = 0; at::Tensor& tensor : tensors) {
    const at::Tensor gradient = tensor.requires_grad() ? found[next++] : at::Tensor();
    tensor = gradient.defined() ? gradient.to_dense().clone(at::MemoryFormat::Contiguous)
                                : at::zeros_like(tensor, at::MemoryFormat::Contiguous);
  }
  return tensors;
}

double norm_of(const at::Tensor& tensor) { return tensor.to(at::kDouble).norm().item<double>(); }

}  // namespace

UndividedModel::UndividedModel(ShardedModel& model, const Environment& environment, Modules modules)
    : model_(model), environment_(environment), modules_(std::move(modules)) {
  for (const auto& [path, module] : modules_) {
    module->to(model.device());
    module->eval();
    for (const ModelView::Tensor& item : dense_tensors_of(ModuleView(module, path))) {
      if (item.shard != nullptr || zero::FlatParams::is_owned(item.tensor))
        fail(
            "verify_undivided: {} is split, or an engine trains it; build a second model from "
            "mesh().undivided()",
            item.name);
      whole_[item.name] = item.tensor;
    }
  }
}

/// Collective. Each stage joins its shards, and sends them to the other stages.
void UndividedModel::copy_values() {
  const at::NoGradGuard no_grad;
  const Mesh& mesh = environment_.mesh;
  std::map<std::string, at::Tensor> joined;
  for (const ModelView::Module& module : model_.view().modules()) {
    for (const auto* list : {&module.parameters, &module.buffers}) {
      for (const auto& [name, tensor, shard] : *list) {
        if (!torch_ext::has_plain_storage(tensor)) continue;
        at::Tensor values = tensor.detach();
        if (shard != nullptr) {
          const at::Tensor parts = at::stack(std::vector(module.shard_group->size(), values));
          module.shard_group->all_gather(parts, {"verify: the shards of " + name});
          values = shard->join(parts.unbind());
        }
        joined[name] = values.set_requires_grad(tensor.requires_grad());
      }
    }
  }
  const auto keys = std::views::keys(joined);
  const std::vector<std::string> names =
      comm::gather_names(mesh.pipeline(), {keys.begin(), keys.end()}, "verify: the names");
  comm::fail_together(mesh.world(), [&] {
    for (const auto& [name, values] : joined) {
      if (!whole_.contains(name) || whole_[name].sizes() != values.sizes())
        fail("verify: the undivided model has no {} of the shape [{}]", name,
             fmt::join(values.sizes(), ", "));
    }
    for (const std::string& name : std::views::keys(whole_)) {
      if (std::ranges::count(names, name) == 0)
        fail("verify: only the undivided model has {}", name);
    }
  });
  for (const auto& [name, tensor] : whole_) {
    const bool is_here = joined.contains(name);
    const std::vector<int64_t> holders =
        comm::gather_numbers(mesh.pipeline(),
                             std::array<int64_t, 1>{!is_here                       ? 0
                                                    : joined[name].requires_grad() ? 2
                                                                                   : 1},
                             "verify: the stage of " + name);
    const auto holder = std::ranges::max_element(holders);
    const at::Tensor values = at::empty(
        tensor.sizes(), tensor.options().dtype(tensor.is_floating_point()
                                                   ? precision::master_type(tensor.scalar_type())
                                                   : tensor.scalar_type()));
    if (is_here) values.copy_(joined.extract(name).mapped());
    mesh.pipeline().broadcast(values, static_cast<int>(holder - holders.begin()),
                              {"verify: " + name});
    tensor.set_data(values);
    tensor.set_requires_grad(*holder == 2);
  }
  for (const auto& module : std::views::values(modules_))
    std::ranges::for_each(module->parameters(), precision::mark_parameter);
}

void UndividedModel::run_split(const std::function<void()>& forward) const {
  const torch_ext::ContextGuard divided(
      [&](torch_ext::ExecutionContext& context) { context.sequence = environment_.sequence; });
  forward();
}

void UndividedModel::add_split_gradients(const at::Tensor& loss, const at::Tensor& source) {
  split_gradients_ = dense_gradients(loss, model_.params().tensors(), source);
}

void UndividedModel::compare(const std::function<at::Tensor()>& whole_loss,
                             const std::function<at::Tensor()>& split_loss) {
  const at::Device where = model_.device();
  const torch_ext::GeneratorGuard generators(torch_ext::default_generators({&where, 1}));
  const auto restore = c10::make_scope_exit([modes = model_.view().modes()] { modes->restore(); });
  model_.view().torch_module()->eval();
  const torch_ext::BackwardThreadGuard thread(environment_.mesh.world().supports_async());
  std::string difference;
  model_.gatherer().with_full(model_.buckets_of({}), false, [&] {
    const kernels::CpuOptionsGuard libtorch_kernels({});
    const activation::NoCheckpointGuard direct;
    const zero::GatherGuard other_engines(model_.gatherer(), true);
    const WideParameters wide(model_.view());
    copy_values();
    const at::AutoGradMode with_gradients(true);
    const precision::MixedTypeGuard types(model_.batch_norm());
    const at::Tensor split = split_loss();
    difference = first_difference(whole_loss(), split);
  });
  comm::fail_together(environment_.mesh.world(), [&] {
    if (!difference.empty()) fail("verify: {}", difference);
  });
}

/// Collective. The gradients are compared as sums over the ranks, since only those are complete.
std::string UndividedModel::first_difference(const at::Tensor& whole_loss,
                                             const at::Tensor& split_loss) {
  const Mesh& mesh = environment_.mesh;
  const zero::FlatParams& flat = model_.params();
  // All of them are differentiated, so that every rank runs the same collectives of the model.
  const auto all = std::views::values(whole_);
  const std::vector<at::Tensor> gradients =
      dense_gradients(whole_loss, {all.begin(), all.end()}, {});
  const at::NoGradGuard no_grad;
  double squares = 0;
  for (const at::Tensor& gradient : gradients) {
    if (!gradient.is_floating_point()) continue;
    mesh.data_and_sequence().all_reduce(gradient, {"verify: an undivided gradient"});
    squares += std::pow(norm_of(gradient), 2);
  }
  for (size_t i = 0; i < split_gradients_.size(); ++i)
    flat.placement_of(i).zero_groups(mesh).all.all_reduce(split_gradients_[i],
                                                          {"verify: a split gradient"});
  for (const size_t i : flat.tied())
    flat.tied_group_of(i)->all_reduce(split_gradients_[i], {"verify: a tied gradient"});
  if (!std::isfinite(squares)) return {};

  const auto describe = [](const std::string& what, const at::Tensor& split,
                           const at::Tensor& whole, double least) {
    const double distance = norm_of(split.sub(whole));
    if (distance <= kUndividedTolerance * std::max(norm_of(whole), least)) return std::string();
    return fmt::format("{} differs from the undivided model's by {:.3g}, against a norm of {:.3g}",
                       what, distance, norm_of(whole));
  };
  std::string difference;
  if (split_loss.defined() && whole_loss.isfinite().all().item<bool>())
    difference = describe("the loss", split_loss, whole_loss, 1e-2);
  for (size_t i = 0; i < split_gradients_.size() && difference.empty(); ++i) {
    const zero::Param& param = flat.params()[i];
    const Group parts = flat.placement_of(i).shard_group(mesh);
    const at::Tensor& whole = gradients[std::distance(whole_.begin(), whole_.find(param.name()))];
    // A gradient may be all rounding error, as that of a bias before a normalisation is.
    difference =
        describe("the gradient of " + param.name(), split_gradients_[i],
                 parts.size() == 1 ? whole : param.shard.cut(whole, parts.rank(), parts.size()),
                 kUndividedTolerance * std::sqrt(squares));
  }
  return difference;
}

}  // namespace deepshard::engine

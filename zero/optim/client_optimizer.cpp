#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/optim/client_optimizer.h>
#include <torch/optim/optimizer.h>

#include <unordered_set>

namespace deepshard::zero {
namespace {

std::vector<int64_t> column_shape(int64_t elements, int64_t dimensions) {
  std::vector<int64_t> sizes(std::max<int64_t>(dimensions, elements == 1 ? 0 : 1), 1);
  if (!sizes.empty()) sizes.front() = elements;
  return sizes;
}

std::shared_ptr<torch::optim::Optimizer> make_client_optimizer(const OptimizerFactory& factory,
                                                               const NamedTensors& tensors) {
  std::shared_ptr<torch::optim::Optimizer> optimizer = factory(tensors);
  if (!optimizer || optimizer->param_groups().empty())
    fail("Options::optimizer returned no optimizer, or one without parameters");
  std::unordered_set<const void*> given;
  for (const auto& tensor : tensors) given.insert(torch_ext::tensor_id(*tensor));
  for (const auto& group : optimizer->param_groups()) {
    for (const at::Tensor& held : group.params()) {
      if (given.erase(torch_ext::tensor_id(held)) == 0)
        fail(
            "Options::optimizer must build its optimizer on the tensors that it is passed, each "
            "once, and not on the model's parameters");
    }
  }
  for (const auto& tensor : tensors) {
    if (given.contains(torch_ext::tensor_id(*tensor)))
      fail(
          "Options::optimizer left out parameter {}, which would never train; include it, or "
          "freeze it before creating the engine",
          tensor.key());
  }
  return optimizer;
}

enum class Trial { full, first_part, second_part };

/// Runs a few steps on small stand-ins for the parameters. Returns their changes, flattened.
std::vector<at::Tensor> run_trial(const OptimizerFactory& factory, const FlatParams& flat,
                                  Trial trial) {
  const auto values = [&](const at::Tensor& param, double frequency) {
    const int64_t elements = int64_t{1} << param.dim();
    const at::Tensor all =
        at::arange(1, elements + 1, at::device(param.device()).dtype(at::kDouble))
            .mul(frequency)
            .sin();
    if (trial == Trial::full) return all.view(std::vector<int64_t>(param.dim(), 2)).clone();
    const at::Tensor part = trial == Trial::first_part ? all.slice(0, 0, 1) : all.slice(0, 1);
    return part.view(column_shape(part.numel(), param.dim())).clone();
  };
  NamedTensors tensors;
  for (size_t i = 0; i < flat.params().size(); ++i) {
    if (flat.tensors()[i].requires_grad())
      tensors.insert(flat.params()[i].name(), values(flat.tensors()[i], 1).requires_grad_());
  }
  const auto optimizer = make_client_optimizer(factory, tensors);
  std::vector<at::Tensor> changes;
  for (int step = 0; step <= 3; ++step) {
    for (size_t i = 0; i < flat.params().size(); ++i) {
      const at::Tensor* tensor = tensors.find(flat.params()[i].name());
      if (tensor == nullptr) continue;
      tensor->mutable_grad() = values(flat.tensors()[i], 2 + step);
      if (step == 3)
        changes.push_back(tensor->detach().sub(values(flat.tensors()[i], 1)).flatten());
    }
    if (step < 3) optimizer->step();
  }
  return changes;
}

void require_elementwise(const OptimizerFactory& factory, const FlatParams& flat) {
  const at::Device where = flat.device();
  const torch_ext::GeneratorGuard draws(torch_ext::default_generators({&where, 1}));
  std::string cause = "it gives other results on parts of a parameter than on the full one";
  try {
    const auto full = run_trial(factory, flat, Trial::full);
    const auto first = run_trial(factory, flat, Trial::first_part);
    const auto second = run_trial(factory, flat, Trial::second_part);
    bool same = true;
    for (size_t i = 0; i < full.size(); ++i)
      same = same && at::cat({first[i], second[i]}).allclose(full[i], 1e-6, 1e-14);
    if (same) return;
  } catch (const c10::Error& fault) {
    cause = "a trial on parts of parameters failed: " + comm::message_of(fault);
  }
  fail(
      "the application's optimizer cannot be sharded, because {}; use ZeRO stage 0 without tensor "
      "parallelism, or an optimizer that treats each element alone",
      cause);
}

}  // namespace

ClientOptimizer::ClientOptimizer(const FlatParams& params, const OptimizerFactory& factory)
    : flat_(params), full_(!params.sharded()) {
  if (flat_.sharded() || flat_.mesh().tensor().size() > 1 || flat_.mesh().expert().size() > 1)
    require_elementwise(factory, flat_);
  NamedTensors tensors;
  for (size_t i = 0; i < flat_.params().size(); ++i) {
    const Param& param = flat_.params()[i];
    const Bucket& bucket = flat_.buckets()[param.bucket];
    if (bucket.frozen) continue;
    Part& part = parts_.emplace_back(Part{i, clip(param.range, bucket.owned), {}});
    part.parameter = shaped(part, (bucket.master.defined() ? bucket.master : bucket.shard).memory())
                         .variable_data()
                         .requires_grad_();
    tensors.insert(param.name(), part.parameter);
  }
  optimizer_ = make_client_optimizer(factory, tensors);
  record_lr_changes(*optimizer_);
  for (const auto& group : optimizer_->param_groups())
    initial_lrs_.push_back(group.options().get_lr());
}

void ClientOptimizer::set_lr(double lr) {
  for (size_t i = 0; i < initial_lrs_.size(); ++i) {
    const double ratio = initial_lrs_.front() == 0 ? 1 : initial_lrs_[i] / initial_lrs_.front();
    optimizer_->param_groups()[i].options().set_lr(lr * ratio);
  }
}

bool ClientOptimizer::undo_repeated_decay() {
  bool repeated = false;
  for (size_t i = 0; i < loaded_lrs_.size(); ++i) {
    if (loaded_lrs_[i].undo_repeated_decay(optimizer_->param_groups()[i].options()))
      repeated = true;
  }
  if (repeated) loaded_lrs_.clear();
  return repeated;
}

void ClientOptimizer::unfreeze(size_t bucket) {
  fail(
      "parameter {} was frozen when the engine was created, so the application's optimizer does "
      "not have it; create the engine with it trainable, and freeze it afterwards",
      flat_.params()[flat_.buckets()[bucket].layout.members.front().item].name());
}

void ClientOptimizer::step(const OptimizerStep& step) {
  const std::vector<bool>& used = step.used;
  loaded_lrs_.clear();
  const auto low_precision_copy = [&](const Part& part) {
    const Bucket& bucket = flat_.buckets()[flat_.params()[part.param].bucket];
    return bucket.master.defined() && used[part.param] ? shaped(part, bucket.shard.memory())
                                                       : at::Tensor();
  };
  for (const Part& part : parts_) {
    if (!used[part.param]) continue;
    const at::Tensor& master = part.parameter;
    const at::Tensor gradient =
        shaped(part, step.gradients.owned(flat_.params()[part.param].bucket).memory());
    master.mutable_grad() = gradient.to(master.dtype()).mul_(step.gradient_scale);
    // An element that no longer equals its rounded master has been edited.
    if (const at::Tensor copy = low_precision_copy(part); copy.defined()) {
      master.copy_(master.where(master.to(copy.dtype()).eq(copy), copy.to(master.dtype())));
    }
  }
  optimizer_->step();
  for (const Part& part : parts_) {
    part.parameter.mutable_grad().reset();
    if (const at::Tensor copy = low_precision_copy(part); copy.defined())
      copy.copy_(part.parameter);
  }
}

at::Tensor ClientOptimizer::shaped(const Part& part, const at::Tensor& owned) const {
  const Param& param = flat_.params()[part.param];
  if (full_) return param.view_of(owned);
  return owned.slice(0, part.range.begin, part.range.end)
      .view(column_shape(part.range.size(), param.place.dim()));
}

}  // namespace deepshard::zero

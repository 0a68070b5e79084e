// This file saves and loads the state of the application's optimizer. The state of LibTorch's
// built-in optimizers is known by element, and so fits any layout. For any other optimizer, there
// is only the archive that its `save` writes.
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/optim/client_optimizer.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <sstream>

namespace deepshard::zero {
namespace {

namespace optim = torch::optim;
using StatePointer = std::unique_ptr<optim::OptimizerParamState>;

/// Points to those members of a parameter's state that the optimizer's options require.
struct Members {
  int64_t* steps = nullptr;
  std::map<std::string, at::Tensor*> moments;
  double initial = 0;
};

template <class State>
State& made_as(StatePointer& state) {
  if (!state) state = std::make_unique<State>();
  return static_cast<State&>(*state);
}

template <class State>
Members adam_members(State& state, bool amsgrad) {
  Members members{&state.step(),
                  {{"exp_avg", &state.exp_avg()}, {"exp_avg_sq", &state.exp_avg_sq()}}};
  if (amsgrad) members.moments["max_exp_avg_sq"] = &state.max_exp_avg_sq();
  return members;
}

/// Returns the members of `state`, which it creates if there is none.
Members members_of(StatePointer& state, const optim::OptimizerOptions& options) {
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options))
    return adam_members(made_as<optim::AdamParamState>(state), adam->amsgrad());
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options))
    return adam_members(made_as<optim::AdamWParamState>(state), adamw->amsgrad());
  if (const auto* adagrad = dynamic_cast<const optim::AdagradOptions*>(&options)) {
    auto& sums = made_as<optim::AdagradParamState>(state);
    return {&sums.step(), {{"sum", &sums.sum()}}, adagrad->initial_accumulator_value()};
  }
  if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
    auto& means = made_as<optim::RMSpropParamState>(state);
    Members members{&means.step(), {{"square_avg", &means.square_avg()}}};
    if (rms->momentum() > 0) members.moments["momentum_buffer"] = &means.momentum_buffer();
    if (rms->centered()) members.moments["grad_avg"] = &means.grad_avg();
    return members;
  }
  return {nullptr, {{"momentum_buffer", &made_as<optim::SGDParamState>(state).momentum_buffer()}}};
}

/// The application may regroup the parameters at any time.
std::map<torch_ext::TensorId, size_t> groups_by_tensor(const optim::Optimizer& optimizer) {
  std::map<torch_ext::TensorId, size_t> groups;
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const at::Tensor& tensor : optimizer.param_groups()[group].params())
      groups[torch_ext::tensor_id(tensor)] = group;
  }
  return groups;
}

}  // namespace

std::string_view ClientOptimizer::family() const {
  if (external() != nullptr) return external()->family();
  const optim::Optimizer& optimizer = *optimizer_;
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::Adam) || type == typeid(optim::AdamW)) return "Adam";
  if (type == typeid(optim::SGD)) return "SGD";
  if (type == typeid(optim::Adagrad)) return "Adagrad";
  return type == typeid(optim::RMSprop) ? "RMSprop" : "";
}

std::string ClientOptimizer::archive_layout() const {
  uint64_t digest = full_ ? 1 : 0;
  for (const Part& part : parts_) {
    const Param& param = flat_.params()[part.param];
    const Range local = clip(flat_.buckets()[param.bucket].owned, param.range);
    digest = mix(mix(mix(digest, part.param), local.begin), local.end);
  }
  return std::to_string(digest);
}

OptimizerState ClientOptimizer::state() {
  OptimizerState state{std::vector<OptimizerState::OfParam>(flat_.params().size())};
  for (const auto& group : optimizer_->param_groups())
    state.learning_rates.push_back(group.options().get_lr());
  if (family().empty()) {
    state.archive = archive();
  } else {
    auto group_of = groups_by_tensor(*optimizer_);
    for (const Part& part : parts_)
      state.params[part.param] = state_of(part, group_of[torch_ext::tensor_id(part.parameter)]);
  }
  return state;
}

OptimizerState::OfParam ClientOptimizer::state_of(const Part& part, size_t group) const {
  const at::Tensor& parameter = part.parameter;
  ExternalOptimizer::ParamState held;
  if (external() != nullptr) {
    held = external()->state_of(parameter);
  } else if (const auto found = optimizer_->state().find(torch_ext::tensor_id(parameter));
             found != optimizer_->state().end()) {
    const Members members = members_of(found->second, optimizer_->param_groups()[group].options());
    held.steps = members.steps != nullptr ? *members.steps : 1;
    for (const auto& [name, values] : members.moments) held.moments[name] = *values;
  }
  const Param& param = flat_.params()[part.param];
  const int64_t start =
      std::min<int64_t>(0, param.range.begin - flat_.buckets()[param.bucket].owned.begin);
  OptimizerState::OfParam state{held.steps};
  for (const auto& [name, values] : held.moments) {
    if (!values.defined()) continue;
    at::Tensor dense = values.detach();
    if (dense.strides() != parameter.strides())
      dense = dense.new_empty_strided(parameter.sizes(), parameter.strides()).copy_(dense);
    state.moments.push_back(
        {name, storage::OffloadedTensor(dense.as_strided({dense.numel()}, {1})), start});
  }
  return state;
}

std::string ClientOptimizer::archive() const {
  if (external() != nullptr) return external()->archive();
  torch::serialize::OutputArchive out;
  optimizer_->save(out);
  std::stringstream bytes;
  out.save_to(bytes);
  torch::serialize::InputArchive check;
  check.load_from(bytes, at::Device(at::kCPU));
  if (check.keys().empty() && !optimizer_->state().empty())
    fail(
        "the application's optimizer has state, but its save() writes nothing; override save() and "
        "load()");
  return std::move(bytes).str();
}

void ClientOptimizer::load_state(const OptimizerStateReader& saved) {
  if (family().empty() && external() != nullptr) {
    external()->load_archive(saved.archive);
  } else if (family().empty()) {
    torch::serialize::InputArchive in;
    in.load_from(saved.archive.data(), saved.archive.size(), flat_.device());
    optimizer_->load(in);
  } else {
    auto group_of = groups_by_tensor(*optimizer_);
    for (const Part& part : parts_)
      load_param(part, group_of[torch_ext::tensor_id(part.parameter)], saved);
  }
  auto& groups = optimizer_->param_groups();
  // A binding restores the learning rates itself, with its scheduler.
  if (saved.learning_rates.size() != groups.size() || external() != nullptr) return;
  loaded_lrs_.clear();
  for (size_t i = 0; i < groups.size(); ++i)
    loaded_lrs_.emplace_back(groups[i].options(),
                             initial_lrs_[std::min(i, initial_lrs_.size() - 1)],
                             saved.learning_rates[i]);
}

void ClientOptimizer::load_param(const Part& part, size_t group,
                                 const OptimizerStateReader& saved) const {
  torch_ext::TensorId id = torch_ext::tensor_id(part.parameter);
  const int64_t steps = saved.steps(part.param);
  const std::vector<std::string> moments = saved.moments(part.param);
  const auto read = [&](const std::string& name, double initial) {
    at::Tensor values = at::full_like(part.parameter.detach(), initial);
    if (std::ranges::count(moments, name) > 0)
      values.as_strided({values.numel()}, {1}).copy_(saved.read(part.param, name));
    return values;
  };
  if (external() != nullptr) {
    ExternalOptimizer::ParamState state{steps};
    for (const std::string& name : moments) state.moments[name] = read(name, 0);
    return external()->load_state_of(part.parameter, state);
  }
  optimizer_->state().erase(id);
  // Only Adagrad has state before a parameter's first step.
  if ((steps == 0 || moments.empty()) && family() != "Adagrad") return;
  const Members members =
      members_of(optimizer_->state()[id], optimizer_->param_groups()[group].options());
  if (members.steps != nullptr) *members.steps = steps;
  for (const auto& [name, values] : members.moments) *values = read(name, members.initial);
}

}  // namespace deepshard::zero

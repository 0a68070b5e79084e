#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/zero/optim/client_state.h>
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

/// The members of a weight's state that its options call for.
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

/// Makes the state if there is none.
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

std::string_view family_of(const optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::Adam) || type == typeid(optim::AdamW)) return "Adam";
  if (type == typeid(optim::SGD)) return "SGD";
  if (type == typeid(optim::Adagrad)) return "Adagrad";
  return type == typeid(optim::RMSprop) ? "RMSprop" : "";
}

}  // namespace

ClientOptimizerState::ClientOptimizerState(ClientOptimizer& optimizer)
    : own_(optimizer), family_(family_of(optimizer.get())) {
  std::map<const void*, size_t> groups;
  for (size_t group = 0; group < own_.get().param_groups().size(); ++group) {
    for (const at::Tensor& tensor : own_.get().param_groups()[group].params())
      groups[torch_ext::tensor_id(tensor)] = group;
  }
  for (const auto& part : own_.parts_)
    places_[part.param] = {&part, groups[torch_ext::tensor_id(part.parameter)]};
}

ClientOptimizerState::OfWeight ClientOptimizerState::get(size_t param) const {
  const auto place = places_.find(param);
  if (family_.empty() || place == places_.end()) return {};
  const at::Tensor& parameter = place->second.part->parameter;
  const auto found = own_.get().state().find(torch_ext::tensor_id(parameter));
  if (found == own_.get().state().end()) return {};
  const Members members =
      members_of(found->second, own_.get().param_groups()[place->second.group].options());
  OfWeight state{members.steps != nullptr ? *members.steps : 1, {}};
  for (const auto& [name, values] : members.moments) {
    if (!values->defined()) continue;
    at::Tensor dense = values->detach();
    if (dense.strides() != parameter.strides())
      dense = dense.new_empty_strided(parameter.sizes(), parameter.strides()).copy_(dense);
    state.moments[name] = dense.as_strided({dense.numel()}, {1});
  }
  return state;
}

void ClientOptimizerState::set(size_t param, const OfWeight& state) const {
  const auto place = places_.find(param);
  if (family_.empty() || place == places_.end()) return;
  const at::Tensor& parameter = place->second.part->parameter;
  own_.get().state().erase(torch_ext::tensor_id(parameter));
  // Only Adagrad has state before a weight's first step.
  if ((state.steps == 0 || state.moments.empty()) && family_ != "Adagrad") return;
  const Members members = members_of(own_.get().state()[torch_ext::tensor_id(parameter)],
                                     own_.get().param_groups()[place->second.group].options());
  if (members.steps != nullptr) *members.steps = state.steps;
  for (const auto& [name, values] : members.moments) {
    *values = at::full_like(parameter.detach(), members.initial);
    if (state.moments.contains(name))
      values->as_strided({values->numel()}, {1}).copy_(state.moments.at(name));
  }
}

std::string ClientOptimizerState::archive() const {
  torch::serialize::OutputArchive out;
  own_.get().save(out);
  std::stringstream bytes;
  out.save_to(bytes);
  torch::serialize::InputArchive check;
  check.load_from(bytes, at::Device(at::kCPU));
  if (check.keys().empty() && !own_.get().state().empty())
    fail(
        "the program's optimizer has state, but its save() writes nothing; override save() and "
        "load()");
  return std::move(bytes).str();
}

void ClientOptimizerState::restore(const std::string& archive) const {
  torch::serialize::InputArchive in;
  in.load_from(archive.data(), archive.size(), own_.flat_.device());
  own_.get().load(in);
}

uint64_t ClientOptimizerState::layout() const {
  uint64_t digest = own_.full_ ? 1 : 0;
  for (const auto& part : own_.parts_) {
    const Param& param = own_.flat_.params()[part.param];
    const Range own = clip(own_.flat_.buckets()[param.bucket].owned, param.range);
    digest = mix(mix(mix(digest, part.param), own.begin), own.end);
  }
  return digest;
}

std::vector<double> ClientOptimizerState::rates() const {
  std::vector<double> rates;
  for (const auto& group : own_.get().param_groups()) rates.push_back(group.options().get_lr());
  return rates;
}

void ClientOptimizerState::set_rates(const std::vector<double>& rates) const {
  auto& groups = own_.get().param_groups();
  if (rates.size() != groups.size()) return;
  own_.loaded_rates_.clear();
  for (size_t i = 0; i < groups.size(); ++i)
    own_.loaded_rates_.emplace_back(groups[i].options(),
                                    own_.first_rates_[std::min(i, own_.first_rates_.size() - 1)],
                                    rates[i]);
}

}  // namespace deepshard::zero

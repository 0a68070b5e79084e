#include <deepshard/common/fail.h>
#include <deepshard/engine/binding.h>
#include <deepshard/engine/impl.h>

namespace deepshard::engine {

BoundEngine::BoundEngine(const ViewFactory& factory, const ConfigSource& config,
                         const Options& options, BindingOptions binding)
    : Engine(config, factory, options, std::move(binding)) {}

const checkpoints::Counters& BoundEngine::counters() const { return impl_->stepper.counters(); }
int64_t BoundEngine::micro_batches() const { return impl_->accumulator.micro_batches(); }
bool BoundEngine::has_open_micro_batch() const { return impl_->accumulator.has_open_micro_batch(); }
double BoundEngine::loss_scale() const { return impl_->loss_scaling->scale(); }
bool BoundEngine::has_failed() const { return impl_->guard.has_failed(); }

std::map<std::string, bool> BoundEngine::cleared_gradients() const {
  return impl_->model.grad_guard().cleared_by_name();
}

void BoundEngine::discard_gradients() {
  impl_->guard.check_not_failed();
  impl_->guard.run(Phase::update, [&] {
    mesh().world().barrier("dropping the gradients");
    impl_->verify->stop(true);
    impl_->accumulator = {};
    impl_->balance->clear();
    impl_->model.gradients().clear();
  });
}

void BoundEngine::recompute(const std::function<void()>& work) const {
  // The engine's own recomputations have restored the mode already.
  if (impl_->fp8 == nullptr || torch_ext::current_linear_mode() != nullptr) return work();
  ForwardOptions options{.trains = true};
  impl_->fp8->before_forward(options);
  const torch_ext::DispatchModeGuard linear(torch_ext::DispatchLevel::linear, options.linear_mode);
  work();
}

std::unique_ptr<zero::ParamGatherer::FullScope> BoundEngine::gather(
    const std::vector<at::Tensor>& params) {
  impl_->checkpoints->before_mutation();
  return std::make_unique<zero::ParamGatherer::FullScope>(impl_->model.gatherer(),
                                                          impl_->model.buckets_of(params), true);
}

at::Tensor BoundEngine::master_weight(const at::Tensor& param) {
  const zero::FlatParams& flat = impl_->model.params();
  const zero::Param& record = flat.params()[flat.index_of(param)];
  const zero::Bucket& bucket = flat.buckets()[record.bucket];
  const at::NoGradGuard no_grad;
  impl_->model.gatherer().finish_updates();
  if (!bucket.shard.defined()) return param.detach().clone();
  return record.view_of(flat.assemble(record.bucket, flat.master_weights(record.bucket),
                                      "the master weight of " + record.name()));
}

at::Tensor BoundEngine::optimizer_state(const at::Tensor& param, const std::string& name) {
  const zero::FlatParams& flat = impl_->model.params();
  const size_t index = flat.index_of(param);
  const zero::Param& record = flat.params()[index];
  const zero::Bucket& bucket = flat.buckets()[record.bucket];
  const auto moments = impl_->stepper.optimizer().state().params[index].moments;
  const auto moment = std::ranges::find(moments, name, &zero::OptimizerState::Moment::name);
  if (moment == moments.end())
    fail(R"(parameter {} has no optimizer state "{}")", record.name(), name);

  const at::NoGradGuard no_grad;
  const Range in_param = zero::clip(bucket.owned, record.range);
  const Range in_bucket = zero::clip(record.range, bucket.owned);
  const at::Tensor owned =
      at::zeros({bucket.owned.size()}, bucket.options.dtype(moment->values.type()));
  if (in_param.size() > 0) {
    const Range range{moment->start + in_param.begin, moment->start + in_param.end};
    owned.slice(0, in_bucket.begin, in_bucket.end)
        .copy_(moment->values.fetch(range, flat.device())->get());
  }
  return record.view_of(flat.assemble(record.bucket, storage::OffloadedTensor(owned),
                                      "the optimizer state of " + record.name()));
}

}  // namespace deepshard::engine

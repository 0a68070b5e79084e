#include <deepshard/comm/object_collectives.h>
#include <deepshard/engine/model/buffers.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/parallel/sync_batch_norm.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/leaf_modules.h>
#include <fmt/format.h>

#include <numeric>

namespace deepshard::engine {

ShardedModel::ShardedModel(const Engine::ViewFactory& factory, const Environment& environment,
                           bool verbose)
    : environment_(environment),
      built_(build_model(factory, environment)),
      gatherer_(params(), environment.config.zero, built_.allocators->tracker),
      changes_(params()),
      frozen_(params(), gatherer_, built_.narrowed),
      grad_guard_(params()) {
  const Mesh& mesh = environment.mesh;
  if (environment.config.sync_batch_norm && mesh.data_and_sequence().size() > 1)
    batch_norm_ = [data = mesh.data_and_sequence()](const auto& call) {
      return parallel::sync_batch_norm(call, data);
    };
  set_leaf_modules();
  comm::fail_together(mesh.world(), [&] {
    gradients_ = std::make_unique<zero::GradReducer>(params(), gatherer_, environment.config,
                                                     built_.allocators->optimizer);
  });
  if (environment.binding.nested_backward) gradients_->allow_nested_passes();
  report_model(built_, environment, verbose);
}

void ShardedModel::set_leaf_modules() {
  const Config& config = environment_.config;
  const LeafModuleConfig& wanted = config.zero.leaf_module;
  if (config.zero.stage != 3 || wanted == LeafModuleConfig()) return;
  const zero::LeafModules leaves(view(), wanted, params());
  gatherer_.set_leaf_modules(leaves.buckets);
  const std::vector<std::string> matched =
      comm::gather_names(params().mesh().pipeline(), leaves.matched, "the leaf modules");
  for (const auto* entries : {&wanted.classes, &wanted.names, &wanted.name_suffixes}) {
    for (const std::string& entry : *entries) {
      if (std::ranges::count(matched, entry) == 0)
        environment_.log(fmt::format(
            R"(warning: zero_optimization.leaf_module: "{}" matches no module)", entry));
    }
  }
}

std::vector<size_t> ShardedModel::unfreeze(const std::vector<bool>& also) {
  std::vector<size_t> buckets = built_.params->unfreeze(also);
  for (const size_t bucket : buckets) gradients_->unfreeze(bucket);
  return buckets;
}

void ShardedModel::synchronize(bool edited, const std::vector<bool>& used,
                               device::DeferredAsserts& asserts) {
  if (edited) changes_.accept();
  frozen_.check(used, asserts);
  synchronize_buffers(view(), environment_.config.local_buffers,
                      environment_.mesh.data_and_sequence());
}

void ShardedModel::all_gather_params(const std::vector<bool>& changed, bool may_overlap) {
  std::vector<size_t> buckets;
  for (size_t i = 0; i < params().buckets().size(); ++i) {
    const zero::Bucket& bucket = params().buckets()[i];
    bool any = false;
    for (const zero::Member& member : bucket.layout.members) {
      if (!changed[member.item]) continue;
      torch_ext::mark_written(params().tensors()[member.item]);
      any = true;
    }
    if (any && params().sharded() && !bucket.gathered && !bucket.frozen) buckets.push_back(i);
  }
  const ZeroConfig& config = environment_.config.zero;
  if (may_overlap && config.overlap_param_gather == true && config.stage < 3 &&
      !device().is_cpu()) {
    std::ranges::reverse(buckets);  // the last bucket has the first parameters
    return gatherer_.start_updates(buckets);
  }
  for (const size_t bucket : buckets) {
    const zero::Bucket& record = params().buckets()[bucket];
    record.ranks.shard.all_gather(record.full, {"step: updated parameters"});
  }
  if (params().shares_memory()) params().mesh().shard().barrier("step: updated parameters");
}

void ShardedModel::accept_loaded() {
  all_gather_params(std::vector<bool>(params().params().size(), true), false);
  changes_.forget();
  frozen_.forget();
  torch_ext::clear_autocast_cache();
}

std::vector<size_t> ShardedModel::buckets_of(const std::vector<at::Tensor>& tensors) const {
  std::vector<size_t> buckets(tensors.empty() ? params().buckets().size() : 0);
  std::iota(buckets.begin(), buckets.end(), 0);
  for (size_t i = 0; i < params().tensors().size(); ++i) {
    const auto is_this = [&](const at::Tensor& tensor) {
      return tensor.defined() && torch_ext::shares_storage(tensor, params().tensors()[i]);
    };
    if (std::ranges::any_of(tensors, is_this)) buckets.push_back(params().params()[i].bucket);
  }
  return buckets;
}

}  // namespace deepshard::engine

#include <ATen/autocast_mode.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>

#include <mutex>
#include <set>
#include <unordered_map>

namespace deepshard::precision {
namespace {

struct ParameterStorages {
  std::mutex mutex;
  std::unordered_map<torch_ext::StorageId, torch_ext::WeakStorage> all;
  size_t size_after_purge = 0;
};

ParameterStorages& parameter_storages() {
  static auto* const storages = new ParameterStorages;  // engines may outlive static objects
  return *storages;
}

enum class Family { layer, normalisation, other };

/// Returns nothing for an operator that promotes types by itself, or that takes a type as an
/// argument.
std::optional<Family> family_of(std::string_view name) {
  static const std::set<std::string_view> layers{"linear",
                                                 "bilinear",
                                                 "matmul",
                                                 "linalg_matmul",
                                                 "mm",
                                                 "bmm",
                                                 "mv",
                                                 "dot",
                                                 "vdot",
                                                 "inner",
                                                 "addmm",
                                                 "addbmm",
                                                 "baddbmm",
                                                 "addmv",
                                                 "einsum",
                                                 "tensordot",
                                                 "chain_matmul",
                                                 "linalg_multi_dot",
                                                 "_sparse_mm",
                                                 "_sparse_addmm",
                                                 "convolution",
                                                 "conv1d",
                                                 "conv2d",
                                                 "conv3d",
                                                 "conv_tbc",
                                                 "conv_transpose1d",
                                                 "conv_transpose2d",
                                                 "conv_transpose3d",
                                                 "layer_norm",
                                                 "native_layer_norm",
                                                 "native_group_norm",
                                                 "_convolution",
                                                 "group_norm",
                                                 "rms_norm",
                                                 "lstm",
                                                 "gru",
                                                 "rnn_tanh",
                                                 "rnn_relu",
                                                 "lstm_cell",
                                                 "gru_cell",
                                                 "rnn_tanh_cell",
                                                 "rnn_relu_cell",
                                                 "embedding_bag",
                                                 "prelu",
                                                 "scaled_dot_product_attention"};
  static const std::set<std::string_view> others{"binary_cross_entropy",
                                                 "binary_cross_entropy_with_logits",
                                                 "kl_div",
                                                 "nll_loss_nd",
                                                 "nll_loss2d",
                                                 "grid_sampler",
                                                 "lerp",
                                                 "_foreach_lerp",
                                                 "index_put",
                                                 "index_add",
                                                 "index_copy",
                                                 "index_reduce",
                                                 "put",
                                                 "scatter",
                                                 "scatter_add",
                                                 "scatter_reduce",
                                                 "masked_scatter",
                                                 "cdist",
                                                 "cross",
                                                 "linalg_cross",
                                                 "linalg_vecdot",
                                                 "linalg_solve",
                                                 "linalg_solve_triangular",
                                                 "linalg_lstsq",
                                                 "cholesky_solve",
                                                 "triangular_solve",
                                                 "quantile",
                                                 "nanquantile",
                                                 "histogram",
                                                 "heaviside",
                                                 "complex",
                                                 "polar",
                                                 "isclose",
                                                 "allclose",
                                                 "_weight_norm"};
  if (!name.starts_with("aten::")) return std::nullopt;
  name.remove_prefix(name.find(':') + 2);
  if (name.ends_with('_')) name.remove_suffix(1);
  if (name == "batch_norm" || name == "native_batch_norm" || name == "instance_norm")
    return Family::normalisation;
  if (layers.contains(name)) return Family::layer;
  if (others.contains(name) || (name.ends_with("_loss") && !name.starts_with('_')))
    return Family::other;
  return std::nullopt;
}

/// The floating-point tensors among the arguments of one call.
class Operands {
 public:
  Operands(const c10::FunctionSchema& schema, std::span<c10::IValue> values)
      : schema_(schema), values_(values) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (schema.arguments()[i].is_out()) continue;
      if (values[i].isTensor()) add(i, 0, values[i].toTensor());
      for (size_t k = 0; values[i].isTensorList() && k < values[i].toListRef().size(); ++k)
        add(i, k, values[i].toListRef()[k].toTensor());
    }
  }

  void cast_to_common_type() {
    const auto differs = [&](const Operand& o) {
      return o.tensor.dtype() != all_[0].tensor.dtype();
    };
    if (std::ranges::none_of(all_, differs)) return;
    const Family family = family_of(schema_.name()).value_or(Family::other);
    const at::ScalarType type = common_type(family);
    const bool takes_16_bits =
        type == at::kFloat && (family == Family::normalisation ||
                               (family == Family::layer &&
                                at::autocast::is_autocast_enabled(all_[0].tensor.device().type())));
    for (const Operand& operand : all_) {
      const at::Tensor& tensor = operand.tensor;
      const bool fits = tensor.scalar_type() == type ||
                        (takes_16_bits && tensor.element_size() == 2) ||
                        (is_mask(operand) && tensor.scalar_type() == at::kFloat);
      if (!fits && !is_edited(operand)) replace(operand, tensor.to(type));
    }
  }

 private:
  struct Operand {
    size_t argument;
    size_t element;
    at::Tensor tensor;
  };

  void add(size_t argument, size_t element, const at::Tensor& tensor) {
    if (tensor.defined() && tensor.is_floating_point() && tensor.element_size() > 1)
      all_.push_back({argument, element, tensor});
  }

  bool is_mask(const Operand& operand) const {
    return schema_.arguments()[operand.argument].name() == "attn_mask";
  }

  bool is_edited(const Operand& operand) const {
    const c10::Argument& argument = schema_.arguments()[operand.argument];
    return argument.alias_info() != nullptr ? argument.alias_info()->isWrite()
                                            : argument.name().starts_with("running_");
  }

  /// Returns the widest type among the operands that have the highest priority.
  at::ScalarType common_type(Family family) const {
    const auto priority_of = [&](const Operand& operand) {
      const at::Tensor& tensor = operand.tensor;
      if (is_edited(operand)) return 3;
      const bool is_target = schema_.arguments()[operand.argument].name() == "target";
      if ((tensor.dim() == 0 && !is_target) || is_mask(operand)) return 0;
      return family != Family::other && is_parameter(torch_ext::storage_id(tensor)) ? 2 : 1;
    };
    int highest = -1;
    at::ScalarType type = at::kFloat;
    for (const Operand& operand : all_) {
      const int priority = priority_of(operand);
      if (priority > highest) type = operand.tensor.scalar_type();
      if (priority == highest) type = c10::promoteTypes(type, operand.tensor.scalar_type());
      highest = std::max(highest, priority);
    }
    return type;
  }

  void replace(const Operand& operand, const at::Tensor& tensor) {
    c10::IValue& value = values_[operand.argument];
    if (value.isTensor()) {
      value = tensor;
      return;
    }
    const c10::List<at::Tensor> list = value.toTensorList().copy();  // the caller may share it
    list.set(operand.element, tensor);
    value = list;
  }

  const c10::FunctionSchema& schema_;
  std::span<c10::IValue> values_;
  c10::SmallVector<Operand, 6> all_;
};

class MixedTypeMode final : public torch_ext::DispatchMode {
 public:
  explicit MixedTypeMode(BatchNormFunction batch_norm) : batch_norm_(std::move(batch_norm)) {
    static std::once_flag once;
    std::call_once(once, [] {
      torch_ext::intercept_dtypes([](const c10::OperatorName& op) {
        // Overloads with a result type of their own mix types on purpose.
        return family_of(op.name) && !op.overload_name.starts_with("dtype");
      });
    });
  }

  void dispatch(torch_ext::OperatorCall& call) override {
    const std::span<c10::IValue> values = call.values();
    Operands(*call.op(), values).cast_to_common_type();
    if (!batch_norm_ || call.op()->name() != "aten::batch_norm" || call.number("training") != 1)
      return call.run();
    const auto tensor = [&](size_t i) {
      return values[i].isTensor() ? values[i].toTensor() : at::Tensor();
    };
    at::Tensor result = batch_norm_({tensor(0), tensor(1), tensor(2), tensor(3), tensor(4),
                                     values[6].toDouble(), values[7].toDouble()});
    if (!result.defined()) return call.run();
    call.set_result(std::move(result));
  }

 private:
  BatchNormFunction batch_norm_;
};

}  // namespace

void mark_parameter(const at::Tensor& tensor) {
  if (!torch_ext::has_plain_storage(tensor)) return;
  auto& [mutex, all, size_after_purge] = parameter_storages();
  const std::scoped_lock lock(mutex);
  all.try_emplace(torch_ext::storage_id(tensor), torch_ext::weak_storage(tensor));
  if (all.size() < 2 * size_after_purge) return;
  std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
  size_after_purge = all.size();
}

bool is_parameter(torch_ext::StorageId storage) {
  const std::scoped_lock lock(parameter_storages().mutex);
  return parameter_storages().all.contains(storage);
}

MixedTypeGuard::MixedTypeGuard(BatchNormFunction batch_norm)
    : mode_(torch_ext::DispatchLevel::dtype,
            std::make_shared<MixedTypeMode>(std::move(batch_norm))) {}

}  // namespace deepshard::precision

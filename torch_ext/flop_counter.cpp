#include <ATen/record_function.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/flop_counter.h>

#include <mutex>
#include <set>
#include <thread>

namespace deepshard::torch_ext {
namespace {
namespace counting {

using Values = c10::ArrayRef<const c10::IValue>;

std::mutex mutex;
const FlopCounter::Callbacks* callbacks = nullptr;
std::set<std::thread::id> inside_counted;  // such an operator may be made of others

double real(int64_t count) { return static_cast<double>(count); }

double matmul_flops(const c10::IValue& left, const c10::IValue& right) {
  const at::Tensor& b = right.toTensor();
  return 2 * real(left.toTensor().numel()) * real(b.dim() > 1 ? b.size(-1) : 1);
}

/// Each element of the output, or of a transposed one's input, is multiplied by one slice of the
/// weight.
double convolution(const at::Tensor& outer, const at::Tensor& weight) {
  return 2 * real(outer.numel()) * real(weight.numel() / std::max<int64_t>(1, weight.size(0)));
}

double convolution_forward(Values in) {
  const at::Tensor& x = in[0].toTensor();
  const at::Tensor& weight = in[1].toTensor();
  if (in[6].toBool()) return convolution(x, weight);
  const auto along = [&](size_t argument, int64_t axis) {
    const auto list = in[argument].toDimVector();
    return list[list.size() == 1 ? 0 : axis - 2];
  };
  double flops = 2 * real(x.size(0)) * real(weight.numel());
  for (int64_t axis = 2; axis < x.dim(); ++axis)
    flops *=
        real((x.size(axis) + 2 * along(4, axis) - along(5, axis) * (weight.size(axis) - 1) - 1) /
                 along(3, axis) +
             1);
  return flops;
}

double attention(Values qkv) {
  const at::Tensor& query = qkv[0].toTensor();
  const at::Tensor& value = qkv[2].toTensor();
  return 2 * real(query.numel() / std::max<int64_t>(1, query.size(-1))) * real(value.size(-2)) *
         real(query.size(-1) + value.size(-1));
}

/// Packed examples do not attend to each other.
double packed_attention(Values qkv, const c10::IValue& lengths) {
  double pairs = 0;
  for (const int64_t length : lengths.toDimVector()) pairs += real(length * length);
  const double tokens = real(qkv[0].toTensor().size(2));
  return attention(qkv) * (pairs > 0 ? pairs / (tokens * tokens) : 1);
}

/// The examples' lengths are on the device, so each counts as the longest.
double varlen_attention(const c10::IValue& queries, const c10::IValue& longest) {
  return 4 * real(queries.toTensor().numel()) * real(longest.toInt());
}

double recurrent(Values in) {
  const at::Tensor& x = in[0].toTensor();
  return 2 * real(x.size(0) * x.size(1)) *
         real(in[1].toTensor().numel() + in[2].toTensor().numel());
}

double flops_of(std::string_view name, Values in) {
  if (name == "deepshard::attention") return packed_attention(in, in[4]);
  if (name == "deepshard::attention_backward") return 2 * packed_attention(in.slice(1), in[5]);
  if (!name.starts_with("aten::")) return 0;
  name.remove_prefix(6);
  if (name.ends_with('_')) name.remove_suffix(1);
  if (name == "mm" || name == "bmm" || name == "mv" || name == "dot")
    return matmul_flops(in[0], in[1]);
  if (name == "addmm" || name == "baddbmm" || name == "addbmm" || name == "addmv")
    return matmul_flops(in[1], in[2]);
  if (name == "convolution") return convolution_forward(in);
  if (name == "convolution_backward") {
    const auto wanted = in[10].toBoolList();
    return convolution(in[in[7].toBool() ? 1 : 0].toTensor(), in[2].toTensor()) *
           ((wanted[0] ? 1 : 0) + (wanted[1] ? 1 : 0));
  }
  if (name == "mkldnn_rnn_layer") return recurrent(in);
  if (name == "mkldnn_rnn_layer_backward") return 2 * recurrent(in);
  if (name == "_flash_attention_forward") return varlen_attention(in[0], in[5]);
  if (name == "_flash_attention_backward") return 2 * varlen_attention(in[1], in[8]);
  if (name == "_efficient_attention_forward") return varlen_attention(in[0], in[6]);
  if (name == "_efficient_attention_backward") return 2 * varlen_attention(in[1], in[8]);
  if (!name.starts_with("_scaled_dot_product_") || name.find("math") != std::string_view::npos)
    return 0;
  return name.ends_with("backward") ? 2 * attention(in.slice(1)) : attention(in);
}

/// Whether a recomputation takes the operator's result from the forward pass.
bool is_reused(std::string_view name) {
  const DispatchMode* mode = current_pass().matmul_mode;
  return mode != nullptr && mode->has_next_result() &&
         (name.ends_with("mm") || name.ends_with("convolution") || name.ends_with("attention") ||
          name.ends_with("attention_for_cpu"));
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  const std::scoped_lock lock(mutex);
  if (callbacks == nullptr || inside_counted.contains(std::this_thread::get_id())) return nullptr;
  for (const c10::IValue& input : call.inputs()) {
    if (input.isTensor()) callbacks->input(input.toTensor());
  }
  double flops = 0;
  try {
    flops = flops_of(call.name(), call.inputs());
  } catch (const c10::Error&) {
    return nullptr;  // the operator itself will refuse such inputs
  }
  if (flops <= 0) return nullptr;
  if (!is_reused(call.name())) callbacks->flops(flops);
  inside_counted.insert(std::this_thread::get_id());
  struct Counted : at::ObserverContext {};
  return std::make_unique<Counted>();
}

void leave(const at::RecordFunction& /*call*/, at::ObserverContext* counted) {
  if (counted == nullptr) return;
  const std::scoped_lock lock(mutex);
  inside_counted.erase(std::this_thread::get_id());
}

}  // namespace counting
}  // namespace

FlopCounter::FlopCounter(Callbacks callbacks) : callbacks_(std::move(callbacks)) {
  const std::scoped_lock lock(counting::mutex);
  if (counting::callbacks != nullptr) return;
  counting::callbacks = &callbacks_;
  handle_ = at::addThreadLocalCallback(at::RecordFunctionCallback(counting::enter, counting::leave)
                                           .needsInputs(true)
                                           .scopes({at::RecordScope::FUNCTION}));
}

FlopCounter::~FlopCounter() {
  const std::scoped_lock lock(counting::mutex);
  if (counting::callbacks != &callbacks_) return;
  counting::callbacks = nullptr;
  at::removeCallback(handle_);
}

}  // namespace deepshard::torch_ext

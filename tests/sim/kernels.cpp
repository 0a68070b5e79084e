// The device's operators are the CPU's, run on aliases of its memory.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <deepshard/tests/sim/backend.h>
#include <deepshard/tests/sim/timeline.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/storages.h>
#include <torch/library.h>

#include <cstring>

namespace deepshard::testing::sim {
namespace {

using at::Tensor;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor shaped_like(const Tensor& model, c10::Storage storage) {
  const bool host = storage.device().is_cpu();
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), host ? c10::DispatchKeySet(c10::DispatchKey::CPU) : kKeys, model.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  return result;
}

/// A view has its base's keys, so that it is no inference tensor unless its base is one.
Tensor view_like(const Tensor& model, const Tensor& base) {
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), model.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  return result;
}

/// Resizing it leaves the device's memory alone.
c10::Storage host_alias(const c10::Storage& storage, bool with_data = true) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(with_data ? storage.mutable_data() : nullptr, c10::kCPU),
          c10::GetCPUAllocator(), true};
}

c10::Storage upload(const c10::Storage& host) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), device_allocator(), true);
  if (host.nbytes() > 0) std::memcpy(storage.mutable_data(), host.data(), host.nbytes());
  return storage;
}

void block_host() {
  Timeline::instance().synchronize(Timeline::instance().record(Timeline::current_stream()));
}

Tensor copy_between(const Tensor& from, const Tensor& to, bool non_blocking) {
  std::vector<Access> accesses;
  bool pageable = false;
  for (const Tensor* side : {&from, &to}) {
    if (side->is_cpu() && !Timeline::instance().is_pinned(side->const_data_ptr())) {
      pageable = true;
    } else {
      accesses.push_back(access_to(*side, side == &to));
    }
  }
  const auto alias = [](const Tensor& t) {
    Tensor result = shaped_like(t, host_alias(t.storage()));
    result._set_conj(t.is_conj());
    result._set_neg(t.is_neg());
    return result;
  };
  Timeline::instance().issue("a copy", accesses, [source = alias(from), target = alias(to)] {
    const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                                 c10::default_excluded_set);
    target.copy_(source);
  });
  if (pageable || (!non_blocking && from.is_cpu() != to.is_cpu())) block_host();
  return to;
}

/// One operator call, moved to the host and back.
class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    bool takes_generator = false;
    for (size_t i = 0; i < op_.schema().arguments().size(); ++i) {
      const c10::Argument& argument = op_.schema().arguments()[i];
      c10::IValue& value = stack_[first_ + i];
      if (argument.name() == "generator") {
        value = host_generator(value.isGenerator() ? value.toGenerator() : default_generator());
        takes_generator = true;
      }
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      map_tensors(value, [&](const Tensor& tensor) { return to_host(tensor, argument); });
    }
    Timeline::instance().issue(op_.schema().name(), accesses_);
    const bool borrows_generator = !takes_generator && op_.hasTag(at::Tag::nondeterministic_seeded);
    if (borrows_generator) swap_generators();
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    if (borrows_generator) swap_generators();
    follow_resizes();
    for (c10::IValue& result : std::span(stack_).subspan(first_)) {
      if (result.isScalar()) block_host();
      map_tensors(result, [&](const Tensor& tensor) { return to_device(tensor); });
    }
  }

 private:
  struct Pair {
    Tensor device;
    Tensor host;
    bool written;
  };

  static at::Generator default_generator() {
    return at::globalContext().defaultGenerator(device());
  }

  static void swap_generators() {
    const at::Generator& cpu = at::detail::getDefaultCPUGenerator();
    const Tensor state = torch_ext::state_of(cpu);
    torch_ext::set_state(cpu, torch_ext::state_of(default_generator()));
    torch_ext::set_state(default_generator(), state);
  }

  static void map_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& map) {
    if (value.isTensor() && value.toTensor().defined()) value = map(value.toTensor());
    if (!value.isTensorList() && !value.isOptionalTensorList()) return;
    const c10::List<c10::IValue> list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue element = list.get(i);
      map_tensors(element, map);
      list.set(i, element);
    }
    value = list;
  }

  Tensor to_host(const Tensor& tensor, const c10::Argument& argument) {
    if (tensor.is_cpu()) {
      TORCH_CHECK(tensor.dim() == 0 || argument.name() == "indices", op_.schema().name(),
                  ": host and device tensors are mixed");
      return tensor;
    }
    const c10::AliasInfo* alias = argument.alias_info();
    const bool written =
        alias != nullptr ? alias->isWrite() : argument.name().starts_with("running_");
    const bool is_view = alias != nullptr && !written;
    if (!is_view) accesses_.push_back(access_to(tensor, written));
    const auto same = std::ranges::find_if(
        pairs_, [&](const Pair& pair) { return torch_ext::shares_storage(pair.device, tensor); });
    pairs_.push_back(
        {tensor,
         shaped_like(tensor, same != pairs_.end() ? same->host.storage()
                                                  : host_alias(tensor.storage(), !is_view)),
         written});
    return pairs_.back().host;
  }

  void follow_resizes() const {
    for (const auto& [tensor, host, written] : pairs_) {
      if (!written) continue;
      if (host.storage().data() != tensor.storage().data()) {
        const c10::Storage grown = upload(host.storage());
        tensor.storage().set_data_ptr_noswap(grown.set_data_ptr(c10::DataPtr(nullptr, device())));
        tensor.storage().set_nbytes(grown.nbytes());
      }
      if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                            host.storage_offset());
      }
    }
  }

  Tensor to_device(const Tensor& result) const {
    for (const Pair& pair : pairs_) {
      if (pair.written && pair.host.is_same(result)) return pair.device;
    }
    for (const Pair& pair : pairs_) {
      if (torch_ext::shares_storage(pair.host, result)) return view_like(result, pair.device);
    }
    return shaped_like(result, upload(result.storage()));
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  size_t first_;
  std::vector<Pair> pairs_;
  std::vector<Access> accesses_;
};

/// cuBLAS's rules, which the CPU's kernel does not have.
void require_fit_for_fp8(std::span<const c10::IValue> arguments) {
  const Tensor& a = arguments[0].toTensor();
  const Tensor& b = arguments[1].toTensor();
  TORCH_CHECK(a.is_contiguous() && b.t().is_contiguous(), "FP8 needs rows times columns");
  TORCH_CHECK(b.size(0) % 16 == 0 && b.size(1) % 16 == 0, "FP8 needs multiples of 16");
  TORCH_CHECK(a.dtype() != at::kFloat8_e5m2 || b.dtype() != at::kFloat8_e5m2, "one must be E4M3");
  for (const c10::IValue& scale : arguments.subspan(2, 2))
    TORCH_CHECK(scale.toTensor().numel() == 1 && scale.toTensor().dtype() == at::kFloat,
                "a scale is one float");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (op.schema().name() == "aten::_scaled_mm")
    require_fit_for_fp8(std::span(*stack).last(op.schema().arguments().size()));
  HostCall(op, *stack).run();
}

using Bias = const std::optional<Tensor>&;

std::vector<Tensor> gates(const Tensor& sums, Bias bias, int64_t count) {
  return (bias && bias->defined() ? sums + *bias : sums).chunk(count, 1);
}

// The CPU has no fused cells. These are made of differentiable operators, so they need no
// workspace.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cell, Bias input_bias,
                                             Bias hidden_bias) {
  const auto x = gates(input, input_bias, 4);
  const auto h = gates(hidden, hidden_bias, 4);
  const Tensor next =
      (x[1] + h[1]).sigmoid() * cell + (x[0] + h[0]).sigmoid() * (x[2] + h[2]).tanh();
  return {(x[3] + h[3]).sigmoid() * next.tanh(), next, input.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    Bias input_bias, Bias hidden_bias) {
  const auto x = gates(input, input_bias, 3);
  const auto h = gates(hidden, hidden_bias, 3);
  const Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {(state - candidate) * (x[1] + h[1]).sigmoid() + candidate, input.new_empty({0})};
}

torch::Library& library(const char* space, c10::DispatchKey key) {
  static auto* const all = new std::deque<torch::Library>;
  return all->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void install_autocast() {
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(
          c10::DispatchKey::AutocastPrivateUse1)) {
    library("_", c10::DispatchKey::AutocastPrivateUse1)
        .fallback(torch::CppFunction::makeFallthrough());
  }
  torch::Library& m = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}

}  // namespace

Access access_to(const Tensor& tensor, bool write) {
  const auto* begin = static_cast<const std::byte*>(tensor.const_data_ptr());
  if (tensor.numel() == 0) return {begin, begin, write};
  return {begin,
          begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.element_size()),
          write};
}

void install_kernels() {
  using Type = std::optional<at::ScalarType>;
  using Layout = std::optional<at::Layout>;
  using Where = std::optional<at::Device>;
  const auto on_host = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  library("_", c10::DispatchKey::PrivateUse1).fallback(on_host());
  torch::Library& m = library("aten", c10::DispatchKey::PrivateUse1);
  m.impl("empty.memory_format", [](at::IntArrayRef sizes, Type type, Layout, Where,
                                   std::optional<bool>, std::optional<at::MemoryFormat> format) {
    return Tensor(at::detail::empty_generic(sizes, device_allocator(), kKeys,
                                            c10::dtype_or_default(type), format));
  });
  m.impl("empty_strided", [](at::IntArrayRef sizes, at::IntArrayRef strides, Type type, Layout,
                             Where, std::optional<bool>) {
    return Tensor(at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys,
                                                    c10::dtype_or_default(type)));
  });
  m.impl("set_.source_Storage_storage_offset",
         [](Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
            at::IntArrayRef strides) -> Tensor& {
           self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
           self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
           return self;
         });
  m.impl("_copy_from", TORCH_FN(copy_between));
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
  // LibTorch's defaults for these either refuse a new device, or round unlike the CPU.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    m.impl(name, on_host());
  for (torch::Library* level : {&m, &library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    level->impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    level->impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  }
  install_attention(m);
  install_autocast();
}

}  // namespace deepshard::testing::sim

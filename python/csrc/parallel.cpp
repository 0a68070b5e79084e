#include <deepshard/parallel/expert/experts.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/sequence/attention.h>
#include <deepshard/parallel/tensor/replication_check.h>
#include <deepshard/python/csrc/bindings.h>
#include <deepshard/python/csrc/parallel.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/reference_pass.h>

namespace deepshard::python {
namespace {

using at::Tensor;

void bind_experts(py::module_& module) {
  py::class_<Experts, Holder<Experts>>(module, "Experts")
      .def(py::init([](int64_t count, int64_t top_k, bool normalize, double aux_loss_coef) {
        return Holder<Experts>(new Experts{std::make_shared<parallel::Router>(
            count, parallel::MixtureOptions{top_k, normalize, aux_loss_coef})});
      }))
      .def_property_readonly(
          "group",
          [](const Experts& experts) { return Holder<Group>(new Group(experts.router->group)); })
      .def("run", [](const Experts& experts, const Tensor& tokens, const Tensor& logits,
                     const std::optional<Tensor>& mask, const Tensor& gate_up, const Tensor& down) {
        return without_gil([&] {
          const torch_ext::DispatchModeGuard no_fp8(torch_ext::DispatchLevel::linear, nullptr);
          return parallel::run_experts(
              tokens, parallel::route(experts.router, logits, mask.value_or(Tensor()), 1), gate_up,
              down, experts.router->group);
        });
      });
}

}  // namespace

Experts* experts_of(py::handle module) {
  const py::object routing = module.attr("__dict__").attr("get")("_routing_of_deepshard");
  return routing.is_none() ? nullptr : routing.attr("native").cast<Experts*>();
}

void bind_parallel(py::module_& module) {
  bind_experts(module);
  module.def("in_reference_pass", torch_ext::in_reference_forward);
  module.def("sum", [](const Tensor& local, const Group& group) {
    return without_gil([&] { return parallel::sum(local, group); });
  });
  module.def("gather", [](const Tensor& local, const Group& group, int64_t dim) {
    return without_gil([&] { return parallel::gather(local, group, dim); });
  });
  module.def("scatter", [](const Tensor& replicated, const Group& group, int64_t dim) {
    return without_gil([&] { return parallel::scatter(replicated, group, dim); });
  });
  module.def("require_equal",
             [](const Tensor& values, const Group& group, const std::string& what) {
               without_gil([&] { parallel::require_equal_across_ranks(values, group, what); });
             });
  module.def(
      "ulysses_attention", [](const Tensor& queries, const Tensor& keys, const Tensor& values,
                              const Group& group, const py::function& attend) {
        return without_gil([&] {
          return parallel::ulysses_attention(
              queries, keys, values, group, [&](const Tensor& q, const Tensor& k, const Tensor& v) {
                return call_application([&] { return attend(q, k, v).cast<Tensor>(); });
              });
        });
      });
}

}  // namespace deepshard::python

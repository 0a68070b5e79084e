#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/comm/failure.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/engine/engine.h>
#include <deepshard/python/csrc/bindings.h>
#include <deepshard/python/csrc/gloo.h>

namespace deepshard::python {
namespace {

template <class T>
c10::intrusive_ptr<T> shared_from_python(const py::object& object) {
  return c10::intrusive_ptr<T>::reclaim_copy(object.cast<T*>());
}

Holder<Group> connect_gloo(const py::object& store, py::object make_backend, int rank, int size) {
  const auto make = [function = Object(std::move(make_backend))](const std::string& prefix,
                                                                 int member, int members) {
    return with_gil(
        [&] { return shared_from_python<c10d::Backend>(function.get()(prefix, member, members)); });
  };
  GlooRendezvous rendezvous(shared_from_python<c10d::Store>(store), make, rank, size);
  return without_gil([&] { return Holder<Group>(new Group(Group::connect(rendezvous))); });
}

}  // namespace

void bind_groups(py::module_& module) {
  comm::set_long_wait_listener([](const std::string& text) { log_to_stderr("warning: " + text); });
  py::class_<Group, Holder<Group>>(module, "Group")
      .def(py::init())
      .def_static(
          "connect_mpi",
          [] { return without_gil([] { return Holder<Group>(new Group(Group::world())); }); })
      .def_static("connect_gloo", connect_gloo)
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("transport", [](const Group& group) { return group.transport(); })
      .def("split",
           [](const Group& group, int color) {
             return without_gil([&] { return Holder<Group>(new Group(group.split(color, {}))); });
           })
      .def("gather_text",
           [](const Group& group, const std::string& text, const std::string& label) {
             return without_gil([&] { return comm::gather_text(group, text, label); });
           })
      .def("broadcast",
           [](const Group& group, const at::Tensor& tensor, int root, const std::string& label) {
             without_gil([&] { group.broadcast(tensor, root, {label}); });
           });
  module.def("mpi_version", comm::mpi_version);
}

}  // namespace deepshard::python

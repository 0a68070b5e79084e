#include <deepshard/python/csrc/parallel.h>
#include <deepshard/python/csrc/python_view.h>

namespace deepshard::python {
namespace {

class PythonModes final : public TrainModes, public std::enable_shared_from_this<PythonModes> {
 public:
  /// It needs the GIL.
  explicit PythonModes(Object modules) : modules_(std::move(modules)), training_(read()) {}

  std::shared_ptr<const TrainModes> present() const override {
    return with_gil([&]() -> std::shared_ptr<const TrainModes> {
      if (read() == training_) return shared_from_this();
      return std::make_shared<PythonModes>(modules_);
    });
  }

  void restore() const override {
    with_gil([&] {
      const std::vector<bool> now = read();
      for (size_t i = 0; const py::handle module : modules_.get()) {
        const bool training = training_[i];
        if (now[i++] != training) module.attr("training") = training;
      }
    });
  }

 private:
  std::vector<bool> read() const {
    const py::str name("training");
    std::vector<bool> training;
    for (const py::handle module : modules_.get()) training.push_back(py::bool_(module.attr(name)));
    return training;
  }

  Object modules_;  // a list
  std::vector<bool> training_;
};

/// Calls `visit(name, value)` for each entry of one of a module's dictionaries that is not None.
template <class Visit>
void for_each_entry(py::handle module, const char* dictionary, const Visit& visit) {
  for (const py::handle item : module.attr(dictionary).attr("items")()) {
    const auto pair = py::reinterpret_borrow<py::tuple>(item);
    if (!pair[1].is_none()) visit(pair[0].cast<std::string>(), py::object(pair[1]));
  }
}

void describe_experts(Experts& experts, ModelView::Module& entry) {
  entry.router = experts.router;
  if (experts.router->group.size() == 1) return;
  entry.shard_group = &experts.router->group;
  for (ModelView::Tensor& param : entry.parameters) {
    ShardSpec& shard = experts.shards[param.name];
    shard.sizes = param.tensor.sizes().vec();
    shard.sizes.front() = experts.router->experts;
    param.shard = &shard;
  }
}

class ModuleLister {
 public:
  void add(py::handle module, const std::string& path, size_t parent) {
    // A module may refer back to one that contains it.
    if (std::ranges::count(ancestors_, module.ptr()) > 0) return;
    const std::string prefix = path.empty() ? "" : path + ".";
    const size_t index = list_.size();
    ModelView::Module& entry =
        list_.emplace_back(ModelView::Module{path, Py_TYPE(module.ptr())->tp_name, parent});
    for_each_entry(module, "_parameters", [&](const std::string& name, const py::object& tensor) {
      entry.parameters.push_back({prefix + name, tensor.cast<at::Tensor>()});
    });
    if (Experts* const experts = experts_of(module)) describe_experts(*experts, entry);
    for_each_entry(module, "_buffers", [&](const std::string& name, const py::object& tensor) {
      entry.buffers.push_back({prefix + name, tensor.cast<at::Tensor>()});
      if (module.attr("_non_persistent_buffers_set").contains(name))
        entry.non_persistent.push_back(prefix + name);
    });
    ancestors_.push_back(module.ptr());
    for_each_entry(module, "_modules", [&](const std::string& name, const py::object& child) {
      add(child, prefix + name, index);
    });
    ancestors_.pop_back();
  }

  std::vector<ModelView::Module> take() { return std::move(list_); }

 private:
  std::vector<ModelView::Module> list_;
  std::vector<PyObject*> ancestors_;
};

}  // namespace

std::vector<ModelView::Module> PythonView::modules() const {
  return with_gil([&] {
    ModuleLister lister;
    lister.add(root_.get()(), "", 0);
    return lister.take();
  });
}

std::shared_ptr<const TrainModes> PythonView::modes() const {
  return with_gil([&] { return python_modes_of(py::make_tuple(root_.get()())); });
}

std::shared_ptr<const TrainModes> python_modes_of(const py::iterable& roots) {
  py::list modules;
  for (const py::handle root : roots) modules.attr("extend")(root.attr("modules")());
  return std::make_shared<PythonModes>(Object(std::move(modules)));
}

}  // namespace deepshard::python

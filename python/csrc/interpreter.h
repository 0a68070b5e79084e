#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>

// The engine's threads may need the GIL to drop a tensor, and autograd refuses to start under it.
// So every call from Python runs in `without_gil`, and every call back runs in `with_gil`.
namespace deepshard::python {

namespace py = pybind11;

/// Holds a Python object. Any thread may copy or destroy it, with the GIL or without.
class Object {
 public:
  explicit Object(py::object object);

  /// The caller must hold the GIL.
  py::handle get() const { return object_.get(); }

 private:
  std::shared_ptr<PyObject> object_;
};

/// Notes an exception of the application's code. If the engine turns it into an Error, to tell the
/// other ranks, this rank still raises the original.
void remember(const py::error_already_set& error);

/// Raises the exception of a signal handler that ran during a wait, such as KeyboardInterrupt.
void raise_if_interrupted();

/// Rethrows the current exception, or the Python exception that has caused it.
[[noreturn]] void raise_cause();

template <class Function>
auto with_gil(const Function& function) {
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_current_error;
  return function();
}

/// Does `with_gil` for the application's code, and remembers its exception.
template <class Function>
auto call_application(const Function& function) {
  return with_gil([&] {
    try {
      return function();
    } catch (const py::error_already_set& error) {
      remember(error);
      throw;
    }
  });
}

template <class Function>
auto without_gil(const Function& function) {
  const auto released = [&] {
    try {
      const py::gil_scoped_release release;
      return function();
    } catch (...) {
      raise_cause();
    }
  };
  if constexpr (std::is_void_v<decltype(function())>) {
    released();
    raise_if_interrupted();
  } else {
    auto result = released();
    raise_if_interrupted();
    return result;
  }
}

/// Destroys an object of the engine's, whose destructor may wait for other threads.
struct DeleteWithoutGil {
  template <class T>
  void operator()(T* object) const {
    const py::gil_scoped_release release;
    delete object;
  }
};

template <class T>
using Holder = std::unique_ptr<T, DeleteWithoutGil>;

/// Adds the class `Error`, translates exceptions, and makes waits answer signals.
void bind_errors(py::module_& module);

}  // namespace deepshard::python

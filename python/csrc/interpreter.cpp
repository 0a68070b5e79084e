#include <deepshard/common/error.h>
#include <deepshard/common/host_language.h>
#include <deepshard/python/csrc/interpreter.h>
#include <torch/csrc/Exceptions.h>

#include <atomic>
#include <thread>

namespace deepshard::python {
namespace {

/// The GIL guards these. They are never destroyed, because the interpreter ends first.
struct PendingErrors {
  std::optional<py::error_already_set> of_application;
  std::optional<py::error_already_set> of_signal;
};

PendingErrors& pending_errors() {
  static auto* const errors = new PendingErrors;
  return *errors;
}

std::atomic<bool> has_signal_error = false;
uint64_t main_thread = 0;
PyObject* error_class = nullptr;

/// Python runs signal handlers on its main thread only. Other threads see that thread's answer.
bool check_signals() {
  if (!has_signal_error && PyThread_get_thread_ident() == main_thread && Py_IsInitialized() != 0) {
    with_gil([] {
      if (PyErr_CheckSignals() == 0) return;
      pending_errors().of_signal.emplace();
      has_signal_error = true;
    });
  }
  return has_signal_error;
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // Names and paths need not be UTF-8.
    const py::object message =
        py::bytes(with_api_names(error.what())).attr("decode")("utf-8", "replace");
    PyErr_SetObject(error_class, message.ptr());
  } catch (python_error& error) {
    error.restore();
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  }
}

}  // namespace

Object::Object(py::object object)
    : object_(object.release().ptr(), [](PyObject* held) {
        if (Py_IsInitialized() != 0) with_gil([held] { Py_XDECREF(held); });
      }) {}

void remember(const py::error_already_set& error) { pending_errors().of_application = error; }

void raise_if_interrupted() {
  std::optional<py::error_already_set> error = std::exchange(pending_errors().of_signal, {});
  if (!error) return;
  {
    // The engine's other threads need time to see the interruption, and end their waits too.
    const py::gil_scoped_release release;
    std::this_thread::sleep_for(std::chrono::milliseconds(150));
  }
  has_signal_error = false;
  throw std::move(*error);
}

void raise_cause() {
  raise_if_interrupted();
  std::optional<py::error_already_set> cause = std::exchange(pending_errors().of_application, {});
  try {
    throw;
  } catch (const Error& error) {
    if (cause && std::string_view(error.what()).find(with_api_names(cause->what())) !=
                     std::string_view::npos)
      throw std::move(*cause);
    throw;
  }
}

void bind_errors(py::module_& module) {
  error_class = PyErr_NewExceptionWithDoc(
      "deepshard.Error", "The message names the cause and, if there is one, the way out.",
      PyExc_RuntimeError, nullptr);
  module.attr("Error") = py::handle(error_class);
  py::register_local_exception_translator(translate);
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<uint64_t>();
  set_interrupt_check(check_signals);
}

}  // namespace deepshard::python

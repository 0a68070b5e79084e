# Finds the PyTorch of Python_EXECUTABLE, without importing it, and sets DEEPSHARD_TORCH_FOLDER and
# DEEPSHARD_TORCH_VERSION. pip hides the installed packages from a build through two variables. Other installers
# build in an environment of their own, so the active environment is asked next.
set(query [[
import importlib.util, pathlib, runpy, sys
folder = pathlib.Path(importlib.util.find_spec("torch").origin).parent
print(folder, runpy.run_path(str(folder / "version.py"))["__version__"], sys.base_prefix, sep=";", end="")
]])
foreach(python "${Python_EXECUTABLE}" "$ENV{VIRTUAL_ENV}/bin/python" "$ENV{CONDA_PREFIX}/bin/python")
  if(NOT python STREQUAL /bin/python)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE ${python} -c "${query}"
                    OUTPUT_VARIABLE answer RESULT_VARIABLE status ERROR_QUIET)
  endif()
  if(status EQUAL 0)
    break()
  endif()
endforeach()
if(NOT status EQUAL 0)
  message(FATAL_ERROR "deepshard is compiled against the PyTorch that is installed, but ${Python_EXECUTABLE} has none. "
                      "Install torch first, and activate its environment.")
endif()
list(POP_FRONT answer DEEPSHARD_TORCH_FOLDER DEEPSHARD_TORCH_VERSION python_prefix)
if(DEEPSHARD_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "deepshard needs PyTorch 2.11 or later, but ${DEEPSHARD_TORCH_VERSION} is installed.")
endif()

# A wheel has LibTorch's headers inside the package, and conda has them in the environment.
if(SKBUILD)
  find_path(LIBTORCH_INCLUDE_DIR ATen/core/Tensor.h NO_DEFAULT_PATH REQUIRED
            PATHS ${DEEPSHARD_TORCH_FOLDER}/include ${python_prefix}/include)
  find_library(LIBTORCH_CPU_LIBRARY torch_cpu NO_DEFAULT_PATH REQUIRED PATHS ${LIBTORCH_INCLUDE_DIR}/../lib)
  find_library(LIBTORCH_C10_LIBRARY c10 NO_DEFAULT_PATH REQUIRED PATHS ${LIBTORCH_INCLUDE_DIR}/../lib)
endif()

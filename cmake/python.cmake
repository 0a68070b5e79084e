# The package `deepshard` for Python. In the build tree it is ${PROJECT_BINARY_DIR}/python/deepshard.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(TORCH_PYTHON_LIBRARY torch_python PATHS ${DEEPSHARD_TORCH_FOLDER}/lib NO_DEFAULT_PATH REQUIRED)
# It must be the pybind11 that PyTorch was built with, which a wheel includes and conda installs beside it.
find_path(PYBIND11_INCLUDE_DIR pybind11/pybind11.h NO_DEFAULT_PATH REQUIRED
          PATHS ${DEEPSHARD_TORCH_FOLDER}/include ${DEEPSHARD_TORCH_FOLDER}/../pybind11/include)

deepshard_link_headers(python)
add_library(deepshard_python MODULE)
deepshard_add_folders(deepshard_python python/csrc)
deepshard_own_target(deepshard_python)
target_include_directories(deepshard_python SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})
target_link_libraries(deepshard_python PRIVATE deepshard_core Python::Module ${TORCH_PYTHON_LIBRARY} OpenMP::OpenMP_CXX)
target_link_options(deepshard_python PRIVATE LINKER:--exclude-libs,ALL)

set(package ${PROJECT_BINARY_DIR}/python/deepshard)
set_target_properties(deepshard_python PROPERTIES OUTPUT_NAME _C PREFIX "" SUFFIX .${Python_SOABI}.so
                                                  LIBRARY_OUTPUT_DIRECTORY ${package})
file(CONFIGURE OUTPUT ${package}/torch_version.txt CONTENT "${DEEPSHARD_TORCH_VERSION}\n")

if(NOT SKBUILD)
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/deepshard python/deepshard/*)
  list(REMOVE_ITEM entries __pycache__)
  foreach(entry ${entries})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/deepshard/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/deepshard_cli ${package}_cli SYMBOLIC)
  return()
endif()

# A wheel cannot hold links, so the library has one name. PyTorch's libraries come from the environment that
# runs it: `import torch` has loaded them for the module, and deepshard_cli puts them on the command's path.
set_property(TARGET deepshard PROPERTY VERSION)
set_property(TARGET deepshard PROPERTY SOVERSION)
set_target_properties(deepshard_python deepshard deepshard_command
                      PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;${CMAKE_BUILD_RPATH}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS deepshard_python LIBRARY DESTINATION deepshard)
install(TARGETS deepshard deepshard_command LIBRARY DESTINATION deepshard/lib RUNTIME DESTINATION deepshard/bin)
install(FILES ${package}/torch_version.txt DESTINATION deepshard)
install(DIRECTORY prepare DESTINATION deepshard/share/deepshard PATTERN __pycache__ EXCLUDE)

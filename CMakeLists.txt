cmake_minimum_required(VERSION 3.22)
file(STRINGS common/api.h version REGEX "define DEEPSHARD_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(deepshard VERSION ${version} LANGUAGES CXX)

option(DEEPSHARD_MPI "Use MPI if it is found; without it, there is one process" ON)
set(DEEPSHARD_CUDA AUTO CACHE STRING "Build for GPUs: ON, OFF, or AUTO for whenever LibTorch has CUDA")
option(DEEPSHARD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(DEEPSHARD_INSTALL "Add the rules for cmake --install and CPack" ${PROJECT_IS_TOP_LEVEL})
option(DEEPSHARD_CONFIG_ONLY "Build only deepshard-config, which needs neither LibTorch nor MPI" OFF)
option(DEEPSHARD_PYTHON_PACKAGE "Build the Python package too, for the PyTorch of Python_EXECUTABLE" OFF)
option(DEEPSHARD_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# The hot loops ask for -O3 themselves; elsewhere it only slows the build.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

if(DEEPSHARD_PYTHON_PACKAGE)
  include(cmake/python_torch.cmake)
endif()
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

# A folder includes only those before it in this list, which scripts/lint.sh checks.
set(DEEPSHARD_FOLDERS common config_schemas torch_ext device kernels storage comm model_view precision activation zero parallel
                      checkpoints monitors engine models data launcher)
deepshard_link_headers(${DEEPSHARD_FOLDERS} examples tests)

add_library(deepshard_config STATIC)
deepshard_add_folders(deepshard_config common config_schemas)
deepshard_own_target(deepshard_config)
target_include_directories(deepshard_config SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})

add_library(deepshard_config_commands STATIC)
deepshard_add_folders(deepshard_config_commands launcher/config EXCEPT main)
deepshard_own_target(deepshard_config_commands)
target_link_libraries(deepshard_config_commands PUBLIC deepshard_config CLI11::CLI11)

add_executable(deepshard-config launcher/config/main.cpp)
deepshard_own_target(deepshard-config)
target_link_libraries(deepshard-config PRIVATE deepshard_config_commands)
if(DEEPSHARD_CONFIG_ONLY)
  return()
endif()

include(cmake/cuda.cmake)

# These three are static, so that the tests can reach inside. Programs get them as one shared library.
add_library(deepshard_core STATIC)
deepshard_add_folders(deepshard_core torch_ext device kernels storage comm model_view precision activation zero parallel
                      checkpoints monitors engine EXCEPT "kernels|gemm|rows|mpi|no_mpi|cuda/backend|no_cuda")
deepshard_torch_target(deepshard_core)
deepshard_add_cpu_kernels(deepshard_core)
deepshard_add_accelerator(deepshard_core)
target_link_libraries(deepshard_core PUBLIC deepshard_config PRIVATE ${CMAKE_DL_LIBS})

add_library(deepshard_bootstrap OBJECT comm/bootstrap/$<IF:$<BOOL:${MPI_CXX_FOUND}>,mpi,no_mpi>.cpp)
deepshard_own_target(deepshard_bootstrap)
target_sources(deepshard_core PRIVATE $<TARGET_OBJECTS:deepshard_bootstrap>)
if(MPI_CXX_FOUND)
  target_link_libraries(deepshard_bootstrap PRIVATE MPI::MPI_CXX)
  target_compile_definitions(deepshard_bootstrap PRIVATE DEEPSHARD_MPIEXEC="${MPIEXEC_EXECUTABLE}")
  target_link_libraries(deepshard_core INTERFACE $<LINK_ONLY:MPI::MPI_CXX>)
endif()

add_library(deepshard_families STATIC)
deepshard_add_folders(deepshard_families models)
deepshard_torch_target(deepshard_families)
target_link_libraries(deepshard_families PUBLIC deepshard_core)

add_library(deepshard_launcher STATIC)
deepshard_add_folders(deepshard_launcher data launcher EXCEPT "main|config/[a-z_]+")
deepshard_torch_target(deepshard_launcher)
target_include_directories(deepshard_launcher SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR})
target_link_libraries(deepshard_launcher PUBLIC deepshard_families deepshard_config_commands
                                         PRIVATE ${PCRE2_LIBRARY} ${CMAKE_DL_LIBS})
# The command looks for `deepshard prepare` in ../share/deepshard, in the build tree as in an installed copy.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/deepshard)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/prepare ${PROJECT_BINARY_DIR}/share/deepshard/prepare SYMBOLIC)

include(cmake/library.cmake)

add_executable(deepshard_command launcher/main.cpp)
set_target_properties(deepshard_command PROPERTIES OUTPUT_NAME deepshard)
deepshard_own_target(deepshard_command)
target_link_libraries(deepshard_command PRIVATE deepshard)
add_dependencies(deepshard_command deepshard-config)

if(DEEPSHARD_PYTHON_PACKAGE)
  include(cmake/python.cmake)
endif()
if(DEEPSHARD_INSTALL)
  include(cmake/install.cmake)
endif()
if(DEEPSHARD_TESTS)
  include(cmake/tests.cmake)
endif()

find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
add_library(deepshard_fmt INTERFACE)
if(DEEPSHARD_CONFIG_ONLY)
  find_package(fmt 9 REQUIRED)
  target_link_libraries(deepshard_fmt INTERFACE fmt::fmt)
  return()
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# LibTorch's own CMake package demands a CUDA toolkit whenever LibTorch was built with one, so its
# CPU libraries are found directly.
find_path(LIBTORCH_INCLUDE_DIR ATen/core/Tensor.h)
find_library(LIBTORCH_CPU_LIBRARY torch_cpu)
find_library(LIBTORCH_C10_LIBRARY c10)
if(NOT LIBTORCH_INCLUDE_DIR OR NOT LIBTORCH_CPU_LIBRARY OR NOT LIBTORCH_C10_LIBRARY)
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or use ./run build.")
endif()
add_library(deepshard_libtorch INTERFACE)
target_include_directories(deepshard_libtorch SYSTEM INTERFACE
                           ${LIBTORCH_INCLUDE_DIR} ${LIBTORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(deepshard_libtorch INTERFACE ${LIBTORCH_CPU_LIBRARY} ${LIBTORCH_C10_LIBRARY})

# LibTorch's headers may come with a copy of fmt, and one program must not mix two versions.
find_library(FMT_BESIDE_LIBTORCH fmt PATHS ${LIBTORCH_INCLUDE_DIR}/../lib NO_DEFAULT_PATH)
if(EXISTS ${LIBTORCH_INCLUDE_DIR}/fmt/format.h AND NOT FMT_BESIDE_LIBTORCH)
  target_include_directories(deepshard_fmt SYSTEM INTERFACE ${LIBTORCH_INCLUDE_DIR})
  target_compile_definitions(deepshard_fmt INTERFACE FMT_HEADER_ONLY)
else()
  find_package(fmt 9 REQUIRED)
  target_link_libraries(deepshard_fmt INTERFACE fmt::fmt)
endif()

if(DEEPSHARD_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
else()
  set(MPI_CXX_FOUND OFF)
endif()

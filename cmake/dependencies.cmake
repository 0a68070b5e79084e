find_package(nlohmann_json 3.11 QUIET)
find_package(CLI11 2.1 QUIET)
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h)  # for its Unicode encodings
if(NOT nlohmann_json_FOUND OR NOT CLI11_FOUND OR NOT RAPIDJSON_INCLUDE_DIR)
  message(FATAL_ERROR "deepshard needs nlohmann_json 3.11, CLI11 2.1, RapidJSON and PCRE2. Install them with one of:\n"
                      "  apt-get install nlohmann-json3-dev libcli11-dev rapidjson-dev libpcre2-dev\n"
                      "  conda install -c conda-forge nlohmann_json cli11 rapidjson pcre2")
endif()
add_library(deepshard_fmt INTERFACE)
if(DEEPSHARD_CONFIG_ONLY)
  find_package(fmt 9 REQUIRED)
  target_link_libraries(deepshard_fmt INTERFACE fmt::fmt)
  return()
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

include(${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake)
if(NOT TARGET deepshard_libtorch)
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or use ./run build.")
endif()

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
